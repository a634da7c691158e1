"""Asking agents for their state, many at once, over keep-alive connections with mutual TLS.

`ask`, `PendingPolls` and `call` are the ways in. The HTTP client is our own because a
connection then takes 30 kB. With asyncio's TLS, which aiohttp uses, it would take ten times that.
"""

import asyncio
import errno
import os
import random
import re
import resource
import socket
import ssl
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import cache
from http import HTTPStatus
from typing import NamedTuple, Self, TypeVar

from aiohappyeyeballs import AddrInfoType, start_connection

from gpuledger_agent.news import HEARD_HINT
from gpuledger_agent.poll_server import IDLE_SECONDS
from gpuledger_agent.wire import KNOWN_HINT, MAINTENANCE_HINT, ORDERS_HINT, POLL_PATH
from inventory.enrolment.authority import authority
from inventory.models import Agent

T = TypeVar("T")

TIMEOUT_SECONDS = 6  # longer than the agent waits for NVML, so that its own error gets through
CONNECT_SECONDS = 3  # for `call`, whose thread has other nodes to see to
BATCH_SECONDS = 0.25
BATCH_SIZE = 50  # Small enough that applying a batch never holds the write lock for long.
STALL_SECONDS = 2.0  # After a longer stall of the server, a failure is not the agent's fault.
MAX_POOL_SIZE = 12_000
# A connection is closed after 50 to 100% of this time, so that the certificate is checked and the
# name is looked up again.
LIFE_SECONDS = 3600.0
MAX_HEAD_BYTES = 2**13
MAX_REPLY_BYTES = 4 * 2**20
_RECORD_BYTES = 2**14  # the most that one read of TLS gives
_STATUS = re.compile(rb"HTTP/1\.[01] (\d{3})\b")
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d{1,18}) *(\r\n|$)", re.IGNORECASE)
_FILES_WANTED = 2**16
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_CLOCK_ALERTS = ("SSLV3_ALERT_BAD_CERTIFICATE", "SSLV3_ALERT_CERTIFICATE_EXPIRED")
_NOT_YET_VALID = 9  # OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID


class BadReply(Exception):
    """The message completes a sentence that begins "The agent ..."."""


class CallError(Exception):
    """The message is a sentence."""


# UnicodeError comes from a name that DNS cannot hold.
_FAILURES = (OSError, BadReply, UnicodeError)


class Poll(NamedTuple):
    """A request to one agent. The server numbers and dates a poll before sending it."""

    node: str
    identity: str
    address: str
    port: int
    number: int
    sent_at: datetime
    in_maintenance: bool = False
    known: str = ""  # the digest of the parts that the agent may leave out
    renewed_at: datetime | None = None
    heard: str | None = None  # the cursor of the agent's last news; None asks for no news
    orders: int = 0  # it changes when the agent has work to start, stop or check


class Answer(NamedTuple):
    poll: Poll
    body: bytes = b""
    error: str = ""
    is_brief: bool = False  # The reply leaves out the known parts, which have not changed.
    is_our_failure: bool = False  # The server stalled or ran out of resources.


def ask(polls: Sequence[Poll]) -> Iterator[list[Answer]]:
    """Polls over new connections, which shows that each agent can be reached now."""
    pending = PendingPolls(keep_alive=False)
    pending.send(polls)
    while pending.size:
        if batch := pending.take(BATCH_SECONDS):
            yield batch


def call(agent: Agent, method: str, target: str, *, seconds: int) -> bytes:
    """Sends one request that is not a poll, and waits for its body. Raises CallError."""
    context, was_reached = authority().polling_context(), False

    async def send() -> bytes:
        nonlocal was_reached
        async with asyncio.timeout(CONNECT_SECONDS):
            connection = await Connection.open(agent.address, agent.port, agent.identity, context)
        was_reached = True
        with closing(connection):
            async with asyncio.timeout(seconds):
                return (await connection.request(method, target))[1]

    try:
        return asyncio.run(send())
    except _FAILURES as error:
        cause = _cause(error, was_reached, seconds if was_reached else CONNECT_SECONDS)
        raise CallError(f"The agent at {agent.address}:{agent.port} {cause}.") from error


class PendingPolls:
    """Polls that have been sent. Answers are taken as they come, so no agent delays another."""

    def __init__(self, *, keep_alive: bool) -> None:
        self.size = 0  # sent and not yet taken
        self._keep_alive = keep_alive
        self._answers: list[Answer] = []
        self._arrival = threading.Condition()

    @property
    def has_full_batch(self) -> bool:
        return len(self._answers) >= BATCH_SIZE

    def send(self, polls: Sequence[Poll]) -> None:
        """Returns once the polls have started, so that callers cannot outrun the network thread."""
        if polls:
            self.size += len(polls)
            _network(os.getpid()).start(polls, self._keep_alive, self._receive)

    def take(self, seconds: float) -> list[Answer]:
        """Waits up to `seconds` for a full batch, and returns the answers that have arrived."""
        with self._arrival:
            self._arrival.wait_for(self._is_worth_taking, seconds)
            batch, self._answers = self._answers[:BATCH_SIZE], self._answers[BATCH_SIZE:]
            self.size -= len(batch)
        return batch

    def _is_worth_taking(self) -> bool:
        return self.has_full_batch or len(self._answers) == self.size

    def _receive(self, answer: Answer) -> None:
        with self._arrival:
            self._answers.append(answer)
            if self._is_worth_taking():
                self._arrival.notify()


class Connection:
    """An HTTP connection for use on one event loop. After any error it can only be closed."""

    def __init__(self, tls: ssl.SSLSocket) -> None:
        self._tls = tls

    @classmethod
    async def open(cls, address: str, port: int, identity: str, context: ssl.SSLContext) -> Self:
        """Connects over TCP. The TLS handshake happens with the first request."""
        with await start_connection(
            await _resolve(address, port), happy_eyeballs_delay=0.25
        ) as tcp:
            tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            return cls(
                context.wrap_socket(tcp, server_hostname=identity, do_handshake_on_connect=False)
            )

    def close(self) -> None:
        self._tls.close()

    async def get(self, target: str) -> tuple[int, bytes]:
        return await self.request("GET", target)

    async def request(self, method: str, target: str) -> tuple[int, bytes]:
        """Returns the reply's status and body."""
        head = f"{method} {target} HTTP/1.1\r\nHost: {self._tls.server_hostname}\r\n\r\n"
        await self._when_able(lambda: self._tls.send(head.encode()))
        await self._until_ready()
        received = bytearray()
        while (end := received.find(b"\r\n\r\n")) < 0 and len(received) < MAX_HEAD_BYTES:
            received += await self._read()
        status, length = _read_head(bytes(received[: max(0, end)]))
        del received[: end + 4]
        while len(received) < length:
            received += await self._read()
        if len(received) > length:
            raise BadReply("sent more than it announced")
        return status, bytes(received)

    async def _read(self) -> bytes:
        if data := await self._when_able(lambda: self._tls.recv(_RECORD_BYTES)):
            return data
        raise ssl.SSLEOFError

    async def _when_able(self, step: Callable[[], T]) -> T:
        while True:
            try:
                return step()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                to_write = isinstance(want, ssl.SSLWantWriteError)
            await self._until_ready(to_write=to_write)

    async def _until_ready(self, *, to_write: bool = False) -> None:
        loop, ready, number = asyncio.get_running_loop(), asyncio.Event(), self._tls.fileno()
        (loop.add_writer if to_write else loop.add_reader)(number, ready.set)
        try:
            await ready.wait()
        finally:
            (loop.remove_writer if to_write else loop.remove_reader)(number)


async def _resolve(address: str, port: int) -> Sequence[AddrInfoType]:
    try:
        # An IP address skips the resolver's few threads, where it could wait behind a name that
        # hangs.
        return socket.getaddrinfo(address, port, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        return await asyncio.get_running_loop().getaddrinfo(address, port, type=socket.SOCK_STREAM)


def _read_head(head: bytes) -> tuple[int, int]:
    status, length = _STATUS.match(head), _LENGTH.search(head)
    if status and not status[1].startswith(b"2"):
        raise BadReply(f"answered with HTTP status {int(status[1])}")
    if not (status and length):
        raise BadReply("did not answer as an agent does")
    if int(length[1]) > MAX_REPLY_BYTES:
        raise BadReply(f"sent more than {MAX_REPLY_BYTES // 2**20} MiB")
    return int(status[1]), int(length[1])


@cache
def open_files() -> int:
    """Raises this process's limit on open files from the usual 1,024, and returns the limit."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if not 0 <= allowed < _FILES_WANTED:
        return _FILES_WANTED
    wanted = most if 0 <= most < _FILES_WANTED else _FILES_WANTED
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


class PooledConnection(NamedTuple):
    connection: Connection
    key: Hashable  # the agent's identity and address, and the certificates in use
    until: float


class Pool:
    """Keeps one idle connection for each node, on one event loop.

    A full pool keeps no new connection. Nodes are polled in rotation, so an evicted connection
    would be needed again before the new one.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._size = min(MAX_POOL_SIZE, open_files() // 2)
        self._kept: dict[str, tuple[PooledConnection, asyncio.TimerHandle]] = {}

    def wrap(self, connection: Connection, key: Hashable) -> PooledConnection:
        return PooledConnection(
            connection, key, self._loop.time() + LIFE_SECONDS * random.uniform(0.5, 1)
        )

    def take(self, node: str, key: Hashable) -> PooledConnection | None:
        if node in self._kept and self._kept[node][0].key == key:
            return self._remove(node)
        self._close(node)
        return None

    def keep(self, node: str, pooled: PooledConnection) -> None:
        self._close(node)
        if len(self._kept) < self._size:
            end = min(pooled.until, self._loop.time() + 0.9 * IDLE_SECONDS)
            self._kept[node] = pooled, self._loop.call_at(end, self._close, node)
        else:
            pooled.connection.close()

    def _remove(self, node: str) -> PooledConnection:
        pooled, timer = self._kept.pop(node)
        timer.cancel()
        return pooled

    def _close(self, node: str) -> None:
        if node in self._kept:
            self._remove(node).connection.close()


class _Network:
    """Runs the polls on its own thread, which carries on while callers wait for the database."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pool = Pool(self._loop)
        self._tasks: set[asyncio.Task[None]] = set()
        self._stall_timer: asyncio.TimerHandle | None = None
        self._stalled_for = 0.0
        threading.Thread(target=self._loop.run_forever, name="polls", daemon=True).start()

    def start(
        self, polls: Iterable[Poll], keep_alive: bool, receive: Callable[[Answer], None]
    ) -> None:
        context = authority().polling_context()

        async def deliver(poll: Poll) -> None:
            answer = Answer(poll, error="The server failed to poll it.", is_our_failure=True)
            try:
                answer = await self._ask(poll, context, keep_alive)
            finally:
                receive(answer)

        async def start_all() -> None:
            for task in (self._loop.create_task(deliver(poll)) for poll in polls):
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            self._measure_stall()

        asyncio.run_coroutine_threadsafe(start_all(), self._loop).result()

    def _measure_stall(self) -> None:
        """While polls are under way, adds up how long this thread is kept from running."""
        if self._stall_timer:
            self._stall_timer.cancel()
            self._stalled_for += max(0, self._loop.time() - self._stall_timer.when())
        self._stall_timer = (
            self._loop.call_later(BATCH_SECONDS, self._measure_stall) if self._tasks else None
        )

    async def _ask(self, poll: Poll, context: ssl.SSLContext, keep_alive: bool) -> Answer:
        key = (poll.identity, poll.address, poll.port, poll.renewed_at, context)
        if keep_alive and (kept := self._pool.take(poll.node, key)):
            # The agent may have restarted, or a firewall have forgotten the connection.
            with suppress(*_FAILURES):
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    return await self._fetch(poll, kept, keep_alive)
        answer = await self._ask_on_new_connection(poll, context, key, keep_alive)
        return (
            await self._ask_on_new_connection(poll, context, key, keep_alive)
            if answer.is_our_failure
            else answer
        )

    async def _ask_on_new_connection(
        self, poll: Poll, context: ssl.SSLContext, key: tuple[object, ...], keep_alive: bool
    ) -> Answer:
        excused_from, connection = self._stalled_for + STALL_SECONDS, None
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                connection = await Connection.open(poll.address, poll.port, poll.identity, context)
                return await self._fetch(poll, self._pool.wrap(connection, key), keep_alive)
        except _FAILURES as error:
            if getattr(error, "verify_code", 0) == _NOT_YET_VALID:
                undated = authority().undated_polling_context()
                return await self._ask_on_new_connection(poll, undated, key, keep_alive)
            self._measure_stall()
            is_ours = self._stalled_for > excused_from or getattr(error, "errno", 0) in _SHORTAGES
            text = f"The agent at {poll.address}:{poll.port} {_cause(error, bool(connection))}."
            return Answer(poll, error=text, is_our_failure=is_ours)

    async def _fetch(self, poll: Poll, pooled: PooledConnection, keep_alive: bool) -> Answer:
        try:
            status, body = await pooled.connection.get(_target(poll))
        except BaseException:
            pooled.connection.close()
            raise
        if keep_alive:
            self._pool.keep(poll.node, pooled)
        else:
            pooled.connection.close()
        return Answer(poll, body, is_brief=status == HTTPStatus.IM_USED)


@cache
def _network(pid: int) -> _Network:
    return _Network()


def _target(poll: Poll) -> str:
    if poll.in_maintenance:
        hints = [MAINTENANCE_HINT]
    else:
        hints = [f"{KNOWN_HINT}{poll.known}"] if poll.known else []
        hints += [] if poll.heard is None else [f"{HEARD_HINT}{poll.heard}"]
    hints += [f"{ORDERS_HINT}{poll.orders}"] if poll.orders else []
    return f"{POLL_PATH}?{'&'.join(hints)}" if hints else POLL_PATH


def _cause(error: Exception, was_reached: bool, seconds: int = TIMEOUT_SECONDS) -> str:
    if isinstance(error, BadReply):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"did not answer within {seconds} seconds"
    if not was_reached:
        return f"could not be reached ({_plain(error)})"
    if getattr(error, "reason", "") in _CLOCK_ALERTS:
        return "refused the server's certificate as not yet valid or expired. Check its clock"
    if type(error) in (ssl.SSLError, ssl.SSLCertVerificationError):
        return "did not show this node's certificate"
    return "broke off the poll. If that goes on, check its clock and its log"


def _plain(error: Exception) -> str:
    number = getattr(error, "errno", None) or 0
    return os.strerror(number) if number > 0 else str(getattr(error, "strerror", "") or "no route")

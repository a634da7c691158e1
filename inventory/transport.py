"""Asking agents for their state, many at once, over mutual TLS."""

import asyncio
import errno
import os
import ssl
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cache
from http import HTTPStatus
from typing import NamedTuple

from gpuledger_agent.wire import KNOWN_HINT, MAINTENANCE_HINT, POLL_PATH
from inventory.authority import authority
from inventory.connections import BadReply, Connection
from inventory.pool import Lease, Pool

TIMEOUT_SECONDS = 6  # longer than the agent waits for NVML, so that its own error gets through
WAVE_SECONDS = 0.25
WAVE_SIZE = 50  # so that applying one never holds the write lock for long
STALL_SECONDS = 2.0  # what the timeout has to spare
_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS)
_CLOCK_ALERTS = ("SSLV3_ALERT_BAD_CERTIFICATE", "SSLV3_ALERT_CERTIFICATE_EXPIRED")
_NOT_YET_VALID = 9  # OpenSSL's X509_V_ERR_CERT_NOT_YET_VALID
_FAILURES = (OSError, BadReply, UnicodeError)  # the last, of a name that DNS cannot hold


class Poll(NamedTuple):
    """Numbered and timed by the server before it is sent."""

    node: str
    identity: str
    address: str
    port: int
    number: int
    sent_at: datetime
    in_maintenance: bool = False
    known: str = ""  # the digest of the parts that the agent may leave out
    renewed_at: datetime | None = None


class Answer(NamedTuple):
    poll: Poll
    body: bytes = b""
    error: str = ""
    is_brief: bool = False  # it leaves out the known parts, which have not changed
    is_our_failure: bool = False  # the server stalled or ran short, so the agent may be sound


def ask(polls: Sequence[Poll]) -> Iterator[list[Answer]]:
    """Over new connections, which show that each agent can be reached now."""
    flight = Flight(keeps_connections=False)
    flight.send(polls)
    while flight.size:
        if wave := flight.take(WAVE_SECONDS):
            yield wave


class Flight:
    """Polls under way. Answers are taken as they come, so a hanging agent delays no other."""

    def __init__(self, *, keeps_connections: bool) -> None:
        self.size = 0  # sent and not yet taken
        self._keeps = keeps_connections
        self._answers: list[Answer] = []
        self._arrival = threading.Condition()

    @property
    def has_full_wave(self) -> bool:
        return len(self._answers) >= WAVE_SIZE

    def send(self, polls: Sequence[Poll]) -> None:
        """Returns once they have started, so that no caller can outrun the network's thread."""
        if polls:
            self.size += len(polls)
            _network(os.getpid()).start(polls, self._keeps, self._receive)

    def take(self, seconds: float) -> list[Answer]:
        """Waits up to that long for a whole wave."""
        with self._arrival:
            self._arrival.wait_for(self._is_worth_taking, seconds)
            wave, self._answers = self._answers[:WAVE_SIZE], self._answers[WAVE_SIZE:]
            self.size -= len(wave)
        return wave

    def _is_worth_taking(self) -> bool:
        return self.has_full_wave or len(self._answers) == self.size

    def _receive(self, answer: Answer) -> None:
        with self._arrival:
            self._answers.append(answer)
            if self._is_worth_taking():
                self._arrival.notify()


class _Network:
    """On its own thread, it runs on while callers wait for the database."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._pool = Pool(self._loop)
        self._tasks: set[asyncio.Task[None]] = set()
        self._pulse: asyncio.TimerHandle | None = None
        self._stalled_for = 0.0
        threading.Thread(target=self._loop.run_forever, name="polls", daemon=True).start()

    def start(self, polls: Iterable[Poll], keeps: bool, receive: Callable[[Answer], None]) -> None:
        context = authority().polling_context()

        async def deliver(poll: Poll) -> None:
            answer = Answer(poll, error="The server failed to poll it.", is_our_failure=True)
            try:
                answer = await self._ask(poll, context, keeps)
            finally:
                receive(answer)

        async def start_all() -> None:
            for task in (self._loop.create_task(deliver(poll)) for poll in polls):
                self._tasks.add(task)
                task.add_done_callback(self._tasks.discard)
            self._take_pulse()

        asyncio.run_coroutine_threadsafe(start_all(), self._loop).result()

    def _take_pulse(self) -> None:
        """While polls are under way, adds up how long this thread is kept from running."""
        if self._pulse:
            self._pulse.cancel()
            self._stalled_for += max(0, self._loop.time() - self._pulse.when())
        self._pulse = self._loop.call_later(WAVE_SECONDS, self._take_pulse) if self._tasks else None

    async def _ask(self, poll: Poll, context: ssl.SSLContext, keeps: bool) -> Answer:
        terms = (poll.identity, poll.address, poll.port, poll.renewed_at, context)
        if keeps and (kept := self._pool.take(poll.node, terms)):
            # The agent may have restarted, or a firewall have forgotten the connection.
            with suppress(*_FAILURES):
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    return await self._fetch(poll, kept, keeps)
        answer = await self._ask_anew(poll, context, terms, keeps)
        return (
            await self._ask_anew(poll, context, terms, keeps) if answer.is_our_failure else answer
        )

    async def _ask_anew(
        self, poll: Poll, context: ssl.SSLContext, terms: tuple[object, ...], keeps: bool
    ) -> Answer:
        excused_from, connection = self._stalled_for + STALL_SECONDS, None
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                connection = await Connection.open(poll.address, poll.port, poll.identity, context)
                return await self._fetch(poll, self._pool.lease(connection, terms), keeps)
        except _FAILURES as error:
            if getattr(error, "verify_code", 0) == _NOT_YET_VALID:
                undated = authority().undated_polling_context()
                return await self._ask_anew(poll, undated, terms, keeps)
            self._take_pulse()
            is_ours = self._stalled_for > excused_from or getattr(error, "errno", 0) in _SHORTAGES
            text = f"The agent at {poll.address}:{poll.port} {_cause(error, bool(connection))}."
            return Answer(poll, error=text, is_our_failure=is_ours)

    async def _fetch(self, poll: Poll, lease: Lease, keeps: bool) -> Answer:
        try:
            status, body = await lease.connection.get(_target(poll))
        except BaseException:
            lease.connection.close()
            raise
        if keeps:
            self._pool.keep(poll.node, lease)
        else:
            lease.connection.close()
        return Answer(poll, body, is_brief=status == HTTPStatus.IM_USED)


@cache
def _network(pid: int) -> _Network:
    return _Network()


def _target(poll: Poll) -> str:
    if poll.in_maintenance:
        return f"{POLL_PATH}?{MAINTENANCE_HINT}"
    return f"{POLL_PATH}?{KNOWN_HINT}{poll.known}" if poll.known else POLL_PATH


def _cause(error: Exception, was_reached: bool) -> str:
    if isinstance(error, BadReply):
        return str(error)
    if isinstance(error, TimeoutError):
        return f"did not answer within {TIMEOUT_SECONDS} seconds"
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

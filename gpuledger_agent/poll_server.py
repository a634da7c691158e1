"""Answers polls over mutual TLS, and only from the gpuledger server."""

from __future__ import annotations

import json
import logging
import socket
import ssl
import tempfile
import threading
from contextlib import suppress
from dataclasses import replace
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Callable, Protocol
from urllib.parse import parse_qsl

from gpuledger_agent import __version__
from gpuledger_agent.digests import digest_of
from gpuledger_agent.maintenance import IN_MAINTENANCE
from gpuledger_agent.news import HEARD_HINT, Cursor, News
from gpuledger_agent.schedulers import slurm_drain
from gpuledger_agent.starts.outbox import Outbox
from gpuledger_agent.wire import (
    DRAIN_PATH,
    KNOWN_HINT,
    LOOK,
    MAINTENANCE_HINT,
    ORDERS_HINT,
    POLL_PATH,
    SERVER_IDENTITY,
    Credentials,
    DrainReply,
    PollReply,
)

MAX_CONNECTIONS = 32
HANDSHAKE_SECONDS = 5.0
IDLE_SECONDS = 300.0

Reply = Callable[[], PollReply]
Drain = Callable[[str, str], DrainReply]  # takes the request's method and reason

log = logging.getLogger(__name__)


class Listener(Protocol):
    """The part of the agent that starts jobs. A poll only tells it when to ask for its orders."""

    starts_jobs: bool

    def hear(self, orders: str) -> None: ...


def listen(address: str, port: int) -> socket.socket:
    """An empty address is every interface, and port 0 is any free port."""
    if not address and socket.has_dualstack_ipv6():
        return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family)


def serving_context(credentials: Credentials, private_folder: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.verify_mode = ssl.CERT_REQUIRED
    context.num_tickets = 0  # the server keeps connections, and resumes no session
    context.load_verify_locations(cadata=credentials.ca_certificate)
    # The ssl module reads keys from files only.
    with tempfile.NamedTemporaryFile("w", dir=private_folder, encoding="ascii") as file:
        file.write(f"{credentials.certificate}\n{credentials.private_key}")
        file.flush()
        context.load_cert_chain(file.name)
    return context


class PollServer:
    """Serves in threads of its own, from construction until `close`."""

    def __init__(
        self,
        listener: socket.socket,
        context: ssl.SSLContext,
        reply: Reply,
        outbox: Outbox | None = None,
        starter: Listener | None = None,
        drain: Drain | None = None,
    ) -> None:
        self.port: int = listener.getsockname()[1]
        self._listener, self._context, self._reply = listener, context, reply
        self._outbox, self._starter, self._drain = outbox, starter, drain
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._trusted: dict[ssl.SSLSocket, bool] = {}  # every connection, oldest first
        threading.Thread(target=self._accept_all, name="agent-accept", daemon=True).start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for each in (self._listener, *self._trusted):
                _interrupt(each)
        self._listener.close()

    def _accept_all(self) -> None:
        while not self._closed.is_set():
            try:
                self._accept()
            except (OSError, RuntimeError) as error:  # out of files or threads, or a peer left
                log.debug("A connection was not accepted: %s", error)
                self._closed.wait(0.01)

    def _accept(self) -> None:
        plain, _ = self._listener.accept()
        with plain:
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            connection = self._context.wrap_socket(
                plain, server_side=True, do_handshake_on_connect=False
            )
        with self._lock:
            if self._closed.is_set():
                connection.close()
                return
            self._make_room()
            self._trusted[connection] = False
        threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _make_room(self) -> None:
        """Drops the oldest connection, an unauthenticated one if there is any.

        If new connections were refused instead, stalled ones could block polls.
        """
        if len(self._trusted) >= MAX_CONNECTIONS:
            oldest = min(self._trusted, key=self._trusted.__getitem__)
            del self._trusted[oldest]
            _interrupt(oldest)

    def _serve(self, connection: ssl.SSLSocket) -> None:
        try:
            connection.settimeout(HANDSHAKE_SECONDS)
            connection.do_handshake()
            if _is_the_server(connection):
                self._trust(connection)
                _Handler(self._reply, self._outbox, self._starter, self._drain, connection)
        except OSError as error:
            log.debug("A connection ended: %s", error)
        finally:
            with self._lock:
                self._trusted.pop(connection, None)
                connection.close()

    def _trust(self, connection: ssl.SSLSocket) -> None:
        with self._lock:
            if connection in self._trusted:
                self._trusted[connection] = True


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    server_version = f"gpuledger-agent/{__version__}"
    timeout = IDLE_SECONDS

    def __init__(
        self,
        reply: Reply,
        outbox: Outbox | None,
        starter: Listener | None,
        drain: Drain | None,
        connection: ssl.SSLSocket,
    ) -> None:
        self._reply, self._outbox, self._starter, self._drain = reply, outbox, starter, drain
        super().__init__(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path != POLL_PATH:
            self._answer_drain()
            return
        hints = query.split("&")
        IN_MAINTENANCE.set(MAINTENANCE_HINT in hints)
        # The news is taken first, so a container that is in it and not observed has surely ended.
        news = self._news(hints)
        if self._starter:
            self._starter.hear("".join(each for each in hints if each.startswith(ORDERS_HINT)))
        reply, status = self._safe_reply(), HTTPStatus.OK
        if self._starter and self._starter.starts_jobs:
            reply = replace(reply, starts_jobs=True)
        if self._drain:
            reply = replace(reply, drains_slurm=True)
        if KNOWN_HINT in query and not reply.error and KNOWN_HINT + _digest(reply) in hints:
            reply = replace(reply, fingerprint=None, observation=None, health=())
            status = HTTPStatus.IM_USED
        self._send(status, _json({**vars(reply), "news": news} if news else reply))

    def _answer_drain(self) -> None:
        path, _, query = self.path.partition("?")
        if path == DRAIN_PATH and self.command == LOOK:
            self._send(HTTPStatus.OK, _json(slurm_drain.look()))
        elif path == DRAIN_PATH and self._drain:
            reason = dict(parse_qsl(query)).get("reason", "")
            self._send(HTTPStatus.OK, _json(self._drain(self.command, reason)))
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    do_PUT = do_DELETE = _answer_drain

    def _send(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        log.debug(format, *args)

    def _news(self, hints: list[str]) -> News | None:
        """A poll with no cursor gets no news, since it would not be stored."""
        heard = [each.removeprefix(HEARD_HINT) for each in hints if each.startswith(HEARD_HINT)]
        return self._outbox.news_after(Cursor.parse(heard[0])) if self._outbox and heard else None

    def _safe_reply(self) -> PollReply:
        try:
            return self._reply()
        except Exception as error:
            log.exception("A poll could not be answered")
            return PollReply(__version__, error=f"The agent failed with {error!r}. See its log.")


def _json(value: object) -> bytes:
    return json.dumps(value, default=vars, separators=(",", ":")).encode()


def _digest(reply: PollReply) -> str:
    return digest_of(*map(_json, (reply.fingerprint, reply.observation, reply.health)))


def _is_the_server(connection: ssl.SSLSocket) -> bool:
    certificate = connection.getpeercert() or {}
    return ("DNS", SERVER_IDENTITY) in certificate.get("subjectAltName", ())


def _interrupt(connection: socket.socket) -> None:
    """Wakes the thread that is blocked on the socket. SSLSocket.shutdown is not thread-safe."""
    with suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)

"""Passes requests from granian's event loop to the threads that run Django.

A request gets a thread only once its body has arrived and its caller has a turn. Only an export
keeps its thread while the client reads. granian's own WSGI mode has no timeout for a slow
client, and Django's ASGI mode starts a thread and a database connection for every request.
"""

import asyncio
import io
import logging
import re
import socket
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from typing import Any, TypeVar

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.db import close_old_connections, connection
from django.http import FileResponse, HttpResponse, HttpResponseBase
from granian.rsgi import RSGIProtocolClosed, Scope

from audit.trail import OUTAGES
from gpuledger.api.http import Error, reply
from gpuledger.caller_limits import Crowded, Turns
from gpuledger.outages import RETRY_SECONDS
from gpuledger.up import callers, transfers
from gpuledger.up.callers import Environ
from gpuledger.up.transfers import Protocol
from scheduling.lifecycle import leases

T = TypeVar("T")
# Submissions that wait together are committed together. Each thread has a database connection,
# and PostgreSQL allows 100 by default.
THREADS = {"sqlite": 32, "postgresql": 16}
RENEWAL_THREADS = 4
CHECK_THREADS = 2  # for /healthz, and for finding out who a caller is
READS_EACH = 2  # under the GIL, more would finish no sooner and would slow everyone else
LARGE_REPLY = 2**18
UNREAD_BYTES = 2**27
MAX_NAMES = 10_000
_RENEWAL = re.compile(r"/api/v1/(jobs|allocations)/[^/]+/renew")
_PREVIEW = "/api/v1/jobs/plan"

log = logging.getLogger(__name__)


class Gateway:
    """An RSGI application, for one event loop."""

    def __init__(self, django: WSGIHandler) -> None:
        self._django, threads = django, THREADS[connection.vendor]
        self._pool = ThreadPoolExecutor(threads + RENEWAL_THREADS + CHECK_THREADS, "web")
        self._threads = Turns(threads)
        self._renewals, self._checks = Turns(RENEWAL_THREADS), Turns(CHECK_THREADS)
        self._reads = Turns(sys.maxsize, each=READS_EACH)
        self._writes = Turns(sys.maxsize, each=threads // 2)
        self._bodies, self._unread = transfers.Bodies(), Turns(UNREAD_BYTES)
        self._names: dict[int | None, str] = {}  # by credentials
        self._renewals_waiting: dict[object, float] = {}  # arrival times, oldest first

    def __rsgi_init__(self) -> None:
        self._loop = asyncio.get_event_loop()
        self._counting = self._loop.create_task(self._count_leases())

    def __rsgi_del__(self) -> None:
        self._counting.cancel()
        self._loop.run_until_complete(asyncio.wait(asyncio.all_tasks(self._loop)))
        self._pool.shutdown(wait=False)

    async def __rsgi__(self, scope: Scope, protocol: Protocol) -> None:
        try:
            await self._serve(_environ(scope), protocol)
        except transfers.Unfinished:
            _refuse(protocol, 408, "The body stopped arriving. Nothing was done: send it again.")
        except Crowded:
            _refuse(protocol, 503, "Too many requests are waiting. Nothing was done: try again.")

    async def _serve(self, environ: Environ, protocol: Protocol) -> None:
        credentials = None if environ["PATH_INFO"] == "/healthz" else callers.credentials(environ)
        name = self._names.get(credentials)
        if credentials and not name:
            found = await self._identify(environ, credentials)
            if found.status_code != 200:
                _write(protocol, found)
                return
            name = found.text or None
        caller = name or callers.stranger(environ)

        is_chunked = "HTTP_TRANSFER_ENCODING" in environ
        length = None if is_chunked else int(environ.get("CONTENT_LENGTH", 0))
        if length == 0:
            response = await self._respond(environ, protocol, caller, bool(name))
        else:
            async with self._bodies.received(protocol, length, name) as body:
                with closing(body):  # frees the memory before a long reply is sent
                    environ["wsgi.input"] = body
                    response = await self._respond(environ, protocol, caller, bool(name))
        if response.status_code == 401:
            self._names.pop(credentials, None)
        if _is_lengthy(response):
            await self._send_at_length(response, protocol, caller)

    async def _identify(self, environ: Environ, credentials: int) -> HttpResponse:
        async with self._checks.turn(f"{callers.stranger(environ)} identifying"):
            if name := self._names.get(credentials):  # found while this request waited
                return HttpResponse(name)
            found = await self._in_thread(callers.identify, environ)
            if found.status_code == 200 and found.text:
                if len(self._names) >= MAX_NAMES:
                    self._names.clear()
                self._names[credentials] = found.text
            return found

    async def _respond(
        self, environ: Environ, protocol: Protocol, caller: str, is_known: bool
    ) -> HttpResponseBase:
        path = environ["PATH_INFO"]
        if path == "/healthz":
            async with self._checks.turn(caller):
                return await self._in_thread(self._call_django, environ, protocol)
        if is_known and _RENEWAL.fullmatch(path):
            # A renewal that asks for a poll may wait long for an agent, so it takes a usual thread.
            threads = self._threads if environ["QUERY_STRING"] else self._renewals
            with self._waiting_to_renew():
                await threads.acquire(renewer := f"{caller} renewing")
            try:
                return await self._in_thread(self._call_django, environ, protocol)
            finally:
                threads.give_back(renewer)
        is_read = environ["REQUEST_METHOD"] in ("GET", "HEAD") or path == _PREVIEW
        async with (self._reads if is_read else self._writes).turn(caller):
            await self._unread.acquire(caller, 0)  # waits while earlier replies lie unread
            async with self._threads.turn(caller):
                return await self._in_thread(self._call_django, environ, protocol)

    def _in_thread(self, work: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        return self._loop.run_in_executor(self._pool, work, *arguments)

    def _call_django(self, environ: Environ, protocol: Protocol) -> HttpResponseBase:
        """Also sends the response, unless that could mean waiting for the client."""
        response = self._django(environ, lambda *_: None)  # type: ignore[arg-type]
        if not _is_lengthy(response):
            _write(protocol, response)
        if not _is_export(response):
            response.close()
        return response

    async def _send_at_length(self, response: Any, protocol: Protocol, caller: str) -> None:
        size = 0 if response.streaming else len(response.content)
        self._unread.take(caller, size)
        writer = protocol.writer(response.status_code, transfers.headers_of(response))
        try:
            if response.streaming:
                async with self._threads.turn(f"{caller} exporting"):
                    await self._in_thread(self._stream, response, writer)
            else:
                await transfers.send(writer, response.content)
        except Exception as error:
            writer.abort()  # so that the client can tell that the reply is incomplete
            if not isinstance(error, RSGIProtocolClosed | TimeoutError | Crowded):
                log.exception("A download failed partway.")
        finally:
            self._unread.give_back(caller, size)
            if not response.closed:
                response.close()

    def _stream(self, response: Any, writer: Any) -> None:
        """Runs on one thread, because its database connection holds the export's transaction."""
        close_old_connections()
        with closing(response):
            transfers.send_from_thread(writer, response, self._loop)

    @contextmanager
    def _waiting_to_renew(self) -> Iterator[None]:
        self._renewals_waiting[mark := object()] = time.monotonic()
        try:
            yield
        finally:
            del self._renewals_waiting[mark]

    async def _count_leases(self) -> None:
        """Counts time against leases on the renewals' threads, so it stops when renewals stop."""
        while True:
            await asyncio.sleep(settings.TICK_SECONDS)
            try:
                with suppress(Crowded, *OUTAGES):  # requests and tasks report an outage
                    async with self._renewals.turn("leases"):
                        if self._takes_renewals():
                            await self._in_thread(_count_a_tick)
            except Exception:
                log.exception("Leases could not be counted.")

    def _takes_renewals(self) -> bool:
        try:
            socket.socket().close()
        except OSError:  # out of file descriptors, so no connection is accepted
            return False
        now = time.monotonic()
        return now - next(iter(self._renewals_waiting.values()), now) < settings.TICK_SECONDS


def _count_a_tick() -> None:
    close_old_connections()
    leases.count_a_tick()


def _environ(scope: Scope) -> Environ:
    host, _, port = scope.server.rpartition(":")
    environ = {
        "REQUEST_METHOD": scope.method,
        "PATH_INFO": scope.path.encode().decode("latin-1"),
        "QUERY_STRING": scope.query_string.encode().decode("latin-1"),
        "SERVER_NAME": host,
        "SERVER_PORT": port,
        "REMOTE_ADDR": scope.client.rpartition(":")[0].strip("[]"),
        "wsgi.url_scheme": scope.scheme,
        "wsgi.input": io.BytesIO(),
    }
    for name, value in scope.headers.items():
        # X_Forwarded_For would pass for a proxy's header, and `_write` sends only whole files.
        if "_" in name or name == "range":
            continue
        key = name.upper().replace("-", "_")
        if key in ("CONTENT_TYPE", "CONTENT_LENGTH"):
            environ[key] = value
        elif (key := f"HTTP_{key}") in environ:
            environ[key] = f"{environ[key]}{';' if name == 'cookie' else ','}{value}"
        else:
            environ[key] = value
    return environ


def _is_export(response: HttpResponseBase) -> bool:
    return response.streaming and not isinstance(response, FileResponse)


def _is_lengthy(response: HttpResponseBase) -> bool:
    if isinstance(response, HttpResponse):
        return len(response.content) > LARGE_REPLY
    return _is_export(response)


def _write(protocol: Protocol, response: HttpResponseBase) -> None:
    status, headers = response.status_code, transfers.headers_of(response)
    if file := getattr(response, "file_to_stream", None):
        protocol.write_file(status, headers, file.name)
    else:
        protocol.write_bytes(status, headers, getattr(response, "content", b""))


def _refuse(protocol: Protocol, status: int, detail: str) -> None:
    response = reply(Error(detail), status)
    response["Retry-After"], response["Connection"] = str(RETRY_SECONDS), "close"
    _write(protocol, response)

"""Receiving bodies and sending replies on the event loop, where a slow client costs no thread."""

import asyncio
import io
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig
from django.http import HttpResponseBase
from granian.rsgi import RSGIReadError

from gpuledger.caller_limits import Turns
from gpuledger_common.errors import Invalid
from inventory.readers.fleet import MAX_FLEET_BYTES
from inventory.readers.report import MAX_REPORT_BYTES

SMALL_BODY = 2**16  # the largest body that is kept from an unknown caller
MAX_BODY = MAX_FLEET_BYTES  # no route takes more
MAX_ARRIVING = 1000
CROWDED_SECONDS = 3.0  # how long the stalest of more than MAX_ARRIVING bodies may still take
LAST_LOOK_SECONDS = 1.0
PART = 2**16
Protocol = Any  # granian does not export the type that it passes
Headers = list[tuple[str, str]]


class Unfinished(Exception):
    """The body stopped arriving, or its client left."""


class TooLarge(Invalid, RequestDataTooBig):
    """The API reports this as an invalid request, and Django has its own error page for it."""


class Discarded(io.BytesIO):
    """An oversized body. It fails only when read, so a wrong token or path is reported first."""

    def read(self, size: int | None = -1) -> bytes:
        raise TooLarge(
            f"The body is too large. No request may have over {MAX_BODY:,} bytes, most have a "
            f"lower limit, and one with no token or sign-in may have {SMALL_BODY:,}."
        )


class Bodies:
    def __init__(self) -> None:
        self._memory = Turns(4 * MAX_BODY)
        self._arriving: dict[asyncio.Timeout, None] = {}  # the stalest first

    @asynccontextmanager
    async def received(
        self, protocol: Protocol, length: int | None, caller: str | None
    ) -> AsyncIterator[io.BytesIO]:
        """`length` is None for a chunked body. A large body is not read until memory is free."""
        reader, body = protocol.reader(), io.BytesIO()
        if length and length > MAX_BODY:
            yield Discarded()
        elif await self._read(reader, length, SMALL_BODY, body):
            yield body
        elif caller is None:
            # A client whose token has expired reads the refusal only after sending its whole body.
            await self._read(reader, None, MAX_REPORT_BYTES, None)
            yield Discarded()
        else:
            async with self._memory.turn(caller, length or MAX_BODY):
                is_whole = await self._read(reader, length, MAX_BODY, body)
                yield body if is_whole else Discarded()

    async def _read(
        self, reader: Any, length: int | None, limit: int, body: io.BytesIO | None
    ) -> bool:
        """Whether the body ended within about `limit` bytes. If so, `body` is rewound."""
        size, is_over = body.tell() if body else 0, False
        while not is_over and size <= limit:
            part, is_over = await self._next_part(reader)
            size += body.write(part) if body else len(part)
            is_over = is_over or size == length
        if is_over and body:
            body.seek(0)
        return is_over

    async def _next_part(self, reader: Any) -> tuple[bytes, bool]:
        if len(self._arriving) >= MAX_ARRIVING:
            del self._arriving[stalest := next(iter(self._arriving))]
            _expire(stalest, CROWDED_SECONDS)
        # The timeout has two stages, so that a server that was frozen first reads what has arrived.
        deadline, loop = asyncio.timeout(None), asyncio.get_running_loop()
        timer = loop.call_later(settings.STALL_SECONDS, _expire, deadline, LAST_LOOK_SECONDS)
        try:
            async with deadline:
                self._arriving[deadline] = None
                part: tuple[bytes, bool] = await reader.read()
                return part
        except (TimeoutError, RSGIReadError):
            raise Unfinished from None
        finally:
            timer.cancel()
            self._arriving.pop(deadline, None)


def _expire(deadline: asyncio.Timeout, seconds: float) -> None:
    if not deadline.expired():
        deadline.reschedule(asyncio.get_running_loop().time() + seconds)


def headers_of(response: HttpResponseBase) -> Headers:
    cookies = (("Set-Cookie", each.OutputString()) for each in response.cookies.values())
    return [*response.items(), *cookies]


async def send(writer: Any, content: bytes) -> None:
    """The kernel drops a client that reads nothing. This timeout drops a very slow client."""
    for start in range(0, len(content), PART):
        async with asyncio.timeout(2 * settings.STALL_SECONDS):
            await writer.write_bytes(content[start : start + PART])


def send_from_thread(writer: Any, parts: Iterable[bytes], loop: asyncio.AbstractEventLoop) -> None:
    for part in parts:
        asyncio.run_coroutine_threadsafe(send(writer, part), loop).result()

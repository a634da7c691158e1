"""Runs granian, with its one worker as a thread of this process."""

import gc
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.urls import get_resolver
from granian.constants import HTTPModes, Interfaces, SSLProtocols
from granian.http import HTTP1Settings
from granian.log import LogLevels
from granian.net import SocketSpec  # type: ignore[attr-defined]
from granian.server import MTServer

from gpuledger import outages
from gpuledger.up.address import Address
from gpuledger.up.gateway import Gateway
from inventory.polling.transport import open_files

GRACE_SECONDS = 3.0
BUFFER_BYTES = 2**16  # for each connection, in each direction; a request's headers must fit


class WebServer(MTServer):
    """granian's usual supervisor is a second process, whose worker outlives it if it is killed.

    Its threaded supervisor is meant for free-threaded Python, but a single worker runs just as well
    with the GIL. This class overrides private parts of it, so pyproject.toml bounds the version.
    """

    _shd: Any  # the socket that granian hands to its workers

    def __init__(self, address: Address, certificate: tuple[Path, Path] | None) -> None:
        chain, key = certificate or (None, None)
        super().__init__(
            "gpuledger",
            address=str(address.ip),
            port=address.port,
            interface=Interfaces.RSGI,
            http=HTTPModes.http1,
            http1_settings=HTTP1Settings(max_buffer_size=BUFFER_BYTES),
            # granian's limit on requests is first come, first served. The gateway's is by caller.
            backpressure=open_files(),
            websockets=False,
            ssl_cert=chain,
            ssl_key=key,
            ssl_protocol_min=SSLProtocols.tls12,
            log_level=LogLevels.error,
            log_dictconfig=settings.LOGGING,
        )

    def start(self, holder: socket.socket) -> None:
        """Takes the port over from its holder, and returns once connections are accepted."""
        self._holder = holder
        self.serve(target_loader=_django, wrap_loader=False)

    def _serve(self, spawn_target: Callable[..., None], target_loader: Callable[[], Any]) -> None:
        self._spawn, self._django = spawn_target, target_loader()
        self._holder.close()
        self._shd = listener = SocketSpec(self.bind_addr, self.bind_port, self.backlog).build()
        with socket.fromfd(listener.get_fd(), self._holder.family, socket.SOCK_STREAM) as copy:
            _drop_stalled_readers(copy)
            copy.listen(self.backlog)
        self._spawn_workers(self._spawn, Gateway(self._django))

    def wait(self, seconds: float | None = None) -> bool:
        """Whether the worker has died."""
        return self.main_loop_interrupt.wait(seconds)

    def reload(self) -> None:
        """A new worker reads the certificate again, and the old one finishes its requests."""
        # A worker closes its descriptor when it ends, so the new worker gets a copy.
        self._shd = type(self._shd)(os.dup(self._shd.get_fd()), False, self.backlog)
        self._respawn_workers([0], self._spawn, Gateway(self._django))

    def stop(self) -> None:
        """Accepts nothing more, and gives requests under way a moment to finish."""
        for worker in self.wrks:
            worker.terminate()
            worker.join(GRACE_SECONDS)


def _drop_stalled_readers(listener: socket.socket) -> None:
    """granian has no write timeout. Linux has one, which connections inherit from the listener."""
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        milliseconds = min(int(settings.STALL_SECONDS * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, milliseconds)
        # Otherwise the kernel buffers megabytes per connection, and hides a slow reader's progress.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, BUFFER_BYTES)


def _django() -> WSGIHandler:
    django = WSGIHandler()
    get_resolver().check()  # imports every view now, so that the first request is not slow
    outages.bound_waits()
    # Nearly all garbage is freed at once by reference counts. At the default threshold, a large
    # reply sets off full collections, and each walks the whole snapshot of the fleet.
    gc.set_threshold(20_000)
    gc.freeze()  # the imported modules live until the end, so no collection need walk them
    # A write gives up the GIL at every query and row. While another thread computes, it waits
    # this long each time to get it back, and all other writers wait with it.
    sys.setswitchinterval(0.0002)
    return django

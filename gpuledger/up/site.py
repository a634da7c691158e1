"""Starting and stopping everything that `up` and `demo` have in common."""

import fcntl
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from django.conf import settings

from gpuledger import database
from gpuledger.up import background
from gpuledger.up.address import Address, bracketed
from gpuledger.up.web import WebServer


@contextmanager
def serving(
    address: Address, holder: socket.socket, certificate: tuple[Path, Path] | None = None
) -> Iterator[WebServer]:
    with ExitStack() as cleanup:
        cleanup.callback(database.checkpoint)
        settings.ALLOWED_HOSTS += [bracketed(address.host), bracketed(str(address.ip))]
        server = WebServer(address, certificate)
        cleanup.callback(server.stop)
        server.start(holder)
        yield server


@contextmanager
def prepared() -> Iterator[None]:
    """Migrates the database. An embedded server also locks others out of its data folder."""
    with (settings.DATA_DIR / "up.lock").open("a") as lock:
        try:
            fcntl.flock(
                lock, (fcntl.LOCK_EX if settings.EMBEDDED else fcntl.LOCK_SH) | fcntl.LOCK_NB
            )
        except BlockingIOError:
            raise SystemExit(
                f"Another `gpuledger up` is using the data folder {settings.DATA_DIR}. "
                "Stop it, or set GPULEDGER_DATA_DIR to another folder."
            ) from None
        if not settings.EMBEDDED and (error := background.broker_error()):
            raise SystemExit(f"{error} {background.BROKER_FIX}")
        database.make_ready()
        yield

"""An installation in either mode, with its database on a disk that can be filled."""

from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

from tests.faults import daemons
from tests.faults.daemons import Daemon
from tests.faults.disks import Disk, small_disk
from tests.faults.server_clock import ServerClock
from tests.story.installation import Installation

EMBEDDED, SCALED_OUT = MODES = ("embedded", "scaled_out")
DISK_MEGABYTES = 256
ADMIN = ("--username", "admin", "--email", "admin@example.com")
UNHURRIED = {"GPULEDGER_STALL_SECONDS": "90"}


@dataclass
class Deployment:
    site: Installation
    disk: Disk
    clock: ServerClock
    daemons: dict[str, Daemon]  # in the order that they must start


@contextmanager
def deployed(mode, folder, settings):
    with ExitStack() as cleanup:
        disk = cleanup.enter_context(small_disk(folder / "disk", DISK_MEGABYTES))
        parts, port = {}, daemons.lasting_port()
        if mode == EMBEDDED:
            where = {"GPULEDGER_DATA_DIR": str(disk.folder / "data")}
        else:
            parts["postgresql"], database = daemons.postgresql(disk.folder / "postgresql", folder)
            parts["redis"], broker = daemons.redis(folder)
            where = {"GPULEDGER_DATABASE_URL": database, "GPULEDGER_BROKER_URL": broker}
        clock = ServerClock(folder / "clock")
        where |= clock.environment
        site = cleanup.enter_context(closing(Installation(folder / "site", **settings, **where)))
        parts["web"] = Daemon(lambda: site.up(port=port))
        if mode == SCALED_OUT:
            parts["worker"] = Daemon(lambda: site.celery("worker"))
            parts["second worker"] = Daemon(lambda: site.celery("worker"))
            parts["beat"] = Daemon(lambda: site.celery("beat"))
        for name, daemon in parts.items():
            cleanup.callback(daemon.kill)
            if name == "web":
                # Or `up` would hash a password, for longer than a busy machine's writes may take.
                site.run("createsuperuser", "--noinput", *ADMIN, **UNHURRIED)
            daemon.start()
        yield Deployment(site, disk, clock, parts)

"""A running gpuledger that holds the fleet."""

import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import django

from tests.story import services
from tests.story.installation import Installation
from tests.story.processes import free_port

FEWEST_NODES = 50


@contextmanager
def serving(size, *, postgresql, kept):
    """Yields its installation, with Django set up in this process."""
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        installation = Installation(folder, GPULEDGER_POLL_SECONDS="")
        if postgresql:
            server = cleanup.enter_context(services.postgresql())
            installation.environment |= {
                "GPULEDGER_DATABASE_URL": services.new_database(server),
                "GPULEDGER_BROKER_URL": cleanup.enter_context(services.redis(folder, free_port())),
            }
        _prepare(installation, size, kept)
        cleanup.callback(installation.up().kill)
        for role in ("worker", "beat") if postgresql else ():
            cleanup.callback((process := installation.celery(role)).kill)
            process.wait_for("redis://")  # in its banner
        yield installation


def _prepare(installation, size, kept):
    """This process shares the server's database, to fill it and to know the right answers."""
    kept = kept and kept / f"{size}-nodes"
    if is_built := kept and kept.exists():
        shutil.copytree(kept, installation.data)
    os.environ.clear()
    os.environ.update(installation.environment, DJANGO_SETTINGS_MODULE="gpuledger.settings")
    django.setup()
    from benchmarks.showing import fleet
    from gpuledger import database
    from gpuledger.usage import rollup

    if is_built:
        rollup.roll_up()  # as beat would have, while the fleet was kept
    else:
        print(f"Building {size:,} nodes and their year...", file=sys.stderr)
        database.make_ready()
        fleet.build(size)
        database.checkpoint()
        if kept:
            shutil.copytree(installation.data, kept)

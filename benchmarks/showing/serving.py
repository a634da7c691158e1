"""A running gpuledger that holds the fleet."""

import argparse
import os
import shutil
import sys
from contextlib import ExitStack, contextmanager

import django
from django.db import connections

from benchmarks import installing

FEWEST_NODES = 50


def fleet_size(text):
    """The argparse type of --nodes."""
    if int(text) < FEWEST_NODES:
        raise argparse.ArgumentTypeError(f"must be at least {FEWEST_NODES}")
    return int(text)


@contextmanager
def serving(size, *, postgresql, kept):
    """Yields the running installation, with Django set up in this process."""
    with ExitStack() as cleanup:
        installation = installing.install(cleanup, postgresql=postgresql)
        _prepare(installation, size, kept)
        installing.start(cleanup, installation)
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
            # Closing any copy of SQLite's files would drop the locks of an open connection.
            connections.close_all()
            shutil.copytree(installation.data, kept)

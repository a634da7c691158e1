"""A throwaway gpuledger with default settings: `up` alone, or scaled out."""

import tempfile
from pathlib import Path

from tests.story import services
from tests.story.installation import Installation
from tests.story.processes import free_port


def install(cleanup, *, postgresql):
    folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    installation = Installation(folder, GPULEDGER_POLL_SECONDS="")
    if postgresql:
        scale_out(cleanup, installation, start_redis(cleanup, folder))
    return installation


def start_redis(cleanup, folder):
    """Returns the broker's URL."""
    return cleanup.enter_context(services.redis(folder, free_port()))


def scale_out(cleanup, installation, broker):
    """Gives the installation that broker and a new PostgreSQL database, whose URL is returned."""
    url = services.new_database(cleanup.enter_context(services.postgresql(durable=True)))
    installation.environment |= {"GPULEDGER_DATABASE_URL": url, "GPULEDGER_BROKER_URL": broker}
    return url


def start(cleanup, installation, *, workers=1):
    """Returns its processes: `up`, and if it is scaled out, the workers and then beat."""
    cleanup.callback(installation.up().kill)
    celery = []
    if "GPULEDGER_BROKER_URL" in installation.environment:
        for role in ["worker"] * workers + ["beat"]:
            celery.append(installation.celery(role))
            cleanup.callback(celery[-1].kill)
    for process in celery:
        process.wait_for("redis://")  # in its banner
    return [installation.server, *celery]

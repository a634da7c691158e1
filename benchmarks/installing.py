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
        server = cleanup.enter_context(services.postgresql(durable=True))
        installation.environment |= {
            "GPULEDGER_DATABASE_URL": services.new_database(server),
            "GPULEDGER_BROKER_URL": cleanup.enter_context(services.redis(folder, free_port())),
        }
    return installation


def start(cleanup, installation):
    """Returns its processes."""
    cleanup.callback(installation.up().kill)
    processes = [installation.server]
    for role in ("worker", "beat") if "GPULEDGER_BROKER_URL" in installation.environment else ():
        cleanup.callback((process := installation.celery(role)).kill)
        process.wait_for("redis://")  # in its banner
        processes.append(process)
    return processes

"""Runs Celery's worker and beat as threads of the web process, or checks an outside broker."""

import logging
import threading
import time
from collections.abc import Callable

from celery import beat
from celery.worker import WorkController
from kombu.exceptions import OperationalError
from redis import RedisError

from gpuledger.celery import app

RESTART_SECONDS = 1.0
BROKER_FIX = (
    "Check GPULEDGER_BROKER_URL, and that Redis is running. If its certificate is from a private "
    "authority, add ?ssl_ca_certs=FILE."
)

log = logging.getLogger(__name__)


def start_threads() -> None:
    app.loader.import_default_modules()
    for name, run in (("worker", _run_worker), ("beat", _run_beat)):
        threading.Thread(target=supervise, args=(name, run), name=name, daemon=True).start()


def supervise(name: str, run: Callable[[], None]) -> None:
    while True:
        try:
            run()
            log.error("Celery's %s stopped, and will be started again.", name)
        except Exception:
            log.exception("Celery's %s failed, and will be started again.", name)
        time.sleep(RESTART_SECONDS)


def _run_worker() -> None:
    WorkController(app, without_heartbeat=True, without_mingle=True, without_gossip=True).start()


def _run_beat() -> None:
    beat.Service(app, scheduler_cls=app.conf.beat_scheduler).start()


def broker_error() -> str:
    """Why the broker cannot be reached. Empty if it answers."""
    try:
        with app.connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
    except (OperationalError, RedisError, ValueError) as error:
        return f"The broker cannot be used: {str(error).rstrip('.')}."
    return ""

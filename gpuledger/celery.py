"""The Celery app: `celery -A gpuledger worker` and `celery -A gpuledger beat`.

Pending work lives in the database and every task is idempotent, so a lost message only delays.
"""

import os
import sys
from pathlib import Path
from typing import Any

from celery import Celery, signals
from django.conf import settings
from django.db import close_old_connections

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "gpuledger.settings")


def _every(seconds: float, task: str) -> dict[str, object]:
    # Ticks expire, so that workers which were away do not come back to a backlog.
    return {"task": task, "schedule": seconds, "options": {"expires": max(5.0, seconds)}}


# Celery puts the working folder first on the path, where any token.py would shadow Python's.
# All that it needs from there is our own packages, when run from a checkout.
_path = [*sys.path, str(Path(__file__).parents[1])]
app = Celery("gpuledger", task_cls="gpuledger.base_task:Task")
sys.path[:] = _path

app.conf.update(
    broker_url=settings.BROKER_URL,
    broker_connection_retry_on_startup=True,
    broker_connection_max_retries=None,
    task_ignore_result=True,
    task_publish_retry=False,
    # Tasks mostly wait, for agents or the database, and threads share one snapshot of the fleet.
    worker_pool="threads",
    worker_concurrency=12,
    CELERY_DB_REUSE_MAX=sys.maxsize,  # or each task would connect to the database anew
    beat_scheduler="gpuledger.beat:Scheduler",  # keeps no file: nothing depends on past ticks
    beat_schedule={
        "polls": _every(settings.TICK_SECONDS, "inventory.tasks.dispatch_polls"),
        "history": _every(300, "inventory.tasks.thin_history"),
        "mirrors": _every(1, "gpuledger.integrations.mirrors.tasks.dispatch_mirrors"),
        "handovers": _every(
            settings.TICK_SECONDS, "gpuledger.integrations.nomad.handover.tasks.dispatch_handovers"
        ),
        "alerts": _every(
            settings.TICK_SECONDS, "gpuledger.integrations.alerts.tasks.dispatch_alerts"
        ),
        "outbox": _every(300, "gpuledger.integrations.alerts.tasks.prune_alerts"),
        "deadlines": _every(settings.TICK_SECONDS, "scheduling.tasks.enforce_deadlines"),
        "usage": _every(300, "gpuledger.usage.tasks.roll_up"),
        "census": _every(5, "gpuledger.usage.tasks.take_census"),
        "queue": _every(settings.TICK_SECONDS, "scheduling.tasks.serve_queue"),
        "deferred": _every(settings.TICK_SECONDS, "scheduling.tasks.serve_deferred"),
        "turns": _every(settings.TICK_SECONDS, "scheduling.tasks.keep_turns"),
        "bookings": _every(settings.POLL_SECONDS, "scheduling.tasks.review_turns"),
        "starting": _every(60, "scheduling.starting.tasks.sweep"),
        "actions": _every(settings.TICK_SECONDS, "scheduling.acting.tasks.dispatch_actions"),
        "removals": _every(60, "scheduling.acting.tasks.sweep_removals"),
        "departures": _every(
            settings.POLL_SECONDS, "gpuledger.integrations.kubernetes.tasks.retire_departed_nodes"
        ),
        "verdicts": _every(settings.POLL_SECONDS, "scheduling.tasks.review_verdicts"),
        "pulse": _every(settings.PULSE_SECONDS, "gpuledger.operations.tasks.pulse"),
        "sign-ins": _every(300, "gpuledger.operations.tasks.prune_sign_ins"),
    },
)
if settings.SENDS_MAIL:
    app.conf.beat_schedule["mail"] = _every(
        settings.TICK_SECONDS, "gpuledger.integrations.mail.tasks.send_mail"
    )
if settings.EMBEDDED:
    # With a prefetch limit, a worker on memory:// takes nothing more for two seconds at a time.
    app.conf.update(
        broker_url="memory://localhost",  # kombu warns of a URL with no host
        broker_transport_options={"polling_interval": 0.05},
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
    )
else:
    app.conf.broker_transport_options = {
        "socket_connect_timeout": 2,
        "socket_timeout": 2,
        "max_retries": 0,
        # Messages are disposable, and putting them back in a Redis that has died ends the worker.
        "ack_emulation": False,
    }
app.set_default()
app.autodiscover_tasks(
    [
        "inventory",
        "scheduling",
        "scheduling.acting",
        "scheduling.starting",
        "gpuledger.usage",
        "gpuledger.operations",
        "gpuledger.integrations.mirrors",
        "gpuledger.integrations.kubernetes",
        "gpuledger.integrations.nomad.handover",
        "gpuledger.integrations.alerts",
        "gpuledger.integrations.mail",
    ]
)


@signals.celeryd_init.connect
def refuse_a_worker_with_no_broker(**signal: Any) -> None:
    if settings.EMBEDDED:
        raise SystemExit(
            "A separate worker needs GPULEDGER_BROKER_URL, such as redis://HOST:6379/0. "
            "Without it, `gpuledger up` runs the tasks itself."
        )


@signals.celeryd_init.connect
def wait_for_the_broker(conf: Any, **signal: Any) -> None:
    """Makes a worker wait for the broker, or it would exit if Redis were away as it started.

    The web process never waits, since that would hold up requests.
    """
    conf.broker_transport_options.pop("max_retries", None)


@signals.worker_ready.connect
def prepare_for_outages(**signal: Any) -> None:
    from gpuledger import outages

    outages.bound_waits()


@signals.task_prerun.connect
def drop_a_broken_connection(sender: Any, **signal: Any) -> None:
    """Closes an unusable database connection before a task, as Django does before a request."""
    if not sender.request.is_eager:  # An eager task runs inside its caller's transaction.
        close_old_connections()

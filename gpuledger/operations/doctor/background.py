"""Checks of the broker, beat and the workers."""

import time
from collections.abc import Iterator
from datetime import datetime, timedelta

from django.conf import settings

from gpuledger.celery import app
from gpuledger.operations.doctor.problems import Problem
from gpuledger.operations.doctor.storage import skew
from gpuledger.operations.models import Installation
from gpuledger.up.background import BROKER_FIX, broker_error
from gpuledger_common import ledger_time

PULSES_AWAITED = 3
PING_SECONDS = 2.0
COMMIT_ALLOWANCE = timedelta(seconds=5)
START_BEAT = "Start one `celery -A gpuledger beat`, with the same GPULEDGER_BROKER_URL."


def broker() -> Iterator[Problem]:
    if error := broker_error():
        yield Problem(error, BROKER_FIX)


def tasks() -> Iterator[Problem]:
    """Waits for a new pulse, because judging an old pulse would mean comparing two clocks."""
    last, waiting = _pulse(), _queue_length()
    deadline = time.monotonic() + PULSES_AWAITED * settings.PULSE_SECONDS
    since = ledger_time.now()
    while time.monotonic() < deadline:
        if (latest := _pulse()) and latest != last:
            # A pulse is dated before its commit, which a slow disk can delay.
            yield from skew("A worker's", latest, since - COMMIT_ALLOWANCE)
            return
        time.sleep(0.1)
    yield from _why_no_pulse(beat_has_sent=_queue_length() > waiting)


def _why_no_pulse(*, beat_has_sent: bool) -> Iterator[Problem]:
    if settings.EMBEDDED:
        yield Problem(
            "No background task is running, so nothing is polled.",
            "Start `gpuledger up`, or read its log. With Redis, set GPULEDGER_BROKER_URL here too.",
        )
    elif not app.control.ping(timeout=PING_SECONDS, limit=1):
        yield Problem(
            "No worker answers, so nothing is polled.",
            "Start `celery -A gpuledger worker`, with the same GPULEDGER_BROKER_URL.",
        )
        if not beat_has_sent:
            yield Problem("Beat is sending no tasks.", START_BEAT)
    else:
        yield Problem(
            "A worker answers but finishes no task, so nothing is polled. Beat may have stopped.",
            f"{START_BEAT} If it runs, read the workers' logs: they may be overloaded, or use "
            "another database.",
        )


def _pulse() -> datetime | None:
    return Installation.objects.values_list("pulse_at", flat=True).first()


def _queue_length() -> int:
    if settings.EMBEDDED:
        return 0
    with app.connection_for_read() as redis:
        return int(redis.default_channel.client.llen(app.conf.task_default_queue))  # type: ignore[attr-defined]

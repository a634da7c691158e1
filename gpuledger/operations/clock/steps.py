"""Noticing that the clock was stepped, before any write acts on it.

A clock's "zero" is its time minus the machine's uptime. Uptime is never stepped, so a change in
the zero shows a step, and its exact size, to every process of one boot. Across boots only a step
back can be detected, because a step forward looks the same as an outage.
"""

import hashlib
import logging
import secrets
import time
from datetime import datetime, timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from django.conf import settings
from django.db import transaction
from django.db.models import F

from audit import trail
from audit.events import ClockEvent
from audit.models import Event
from gpuledger.operations.clock import times
from gpuledger.operations.models import Clock, ClockStep
from gpuledger_common import ledger_time

LEAST_STEP = 0.9  # seconds; a leap second counts
LEAST_SKEW = 5.0  # seconds by which the clocks of two machines may differ
REMEMBERED_FOR = timedelta(days=1)
BOOTS_KEPT_FOR = timedelta(days=30)
_UPTIME = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)  # BOOTTIME counts suspension

log = logging.getLogger(__name__)


class _Zeros(NamedTuple):
    """The time less the uptime. The ledger's time differs from the system's during a replay."""

    system: float
    ledger: float


_followed = _Zeros(0, 0)  # the zeros when this process last found the ledger in step


def on_write_begun(**signal: Any) -> None:
    """Makes no query unless the clock has moved."""
    if _has_moved(_read_zeros()):
        follow()


@trail.requires_write
def follow() -> None:
    """Brings the ledger in step with this machine's clock."""
    if ledger_time.is_replaying():  # the clock itself has not moved
        return
    zeros, now = _read_zeros(), trail.now()
    known = Clock.objects.filter(boot=_boot()).first()
    clock = known or Clock(_boot(), zeros.system, zeros.system)
    if _agrees_with_another_machine(now):
        seconds, clock.ledger_zero = 0.0, zeros.system
    elif known:
        seconds = _step_of(clock, zeros.system, now)
    else:
        seconds = _step_across_boots(now)
    if seconds:
        _take_step(seconds, now)
        Clock.objects.update(ledger_zero=F("ledger_zero") + seconds)
        clock.zero = clock.ledger_zero = zeros.system
        transaction.on_commit(partial(_remember, zeros))  # the write may yet be refused
    else:
        clock.zero = zeros.system
        _remember(zeros)
    clock.read_at = now
    clock.save()
    if not known:
        Clock.objects.filter(read_at__lt=now - BOOTS_KEPT_FOR).delete()


def recent_steps() -> list[ClockStep]:
    since = ledger_time.now() - REMEMBERED_FOR
    return list(ClockStep.objects.filter(noticed_at__gt=since).defer("notes").order_by("number"))


def _agrees_with_another_machine(now: datetime) -> bool:
    """Whether another machine has just read about the same time, so that nothing needs moving.

    This machine's clock may well have jumped, as when a paused virtual machine catches up.
    """
    latest = max(Clock.objects.all(), key=_reading_of, default=None)
    if latest is None or latest.boot == _boot():
        return False
    age = (now - _reading_of(latest)).total_seconds()
    return bool(-LEAST_SKEW <= age <= LEAST_SKEW + settings.PULSE_SECONDS)


def _reading_of(clock: Clock) -> datetime:
    """When that clock was last read, in the time that the ledger now follows."""
    return clock.read_at + timedelta(seconds=clock.ledger_zero - clock.zero)


def _step_of(clock: Clock, zero: float, now: datetime) -> float:
    own, against_ledger = zero - clock.zero, zero - clock.ledger_zero
    if abs(against_ledger) > (LEAST_STEP if abs(own) > LEAST_STEP else LEAST_SKEW):
        return against_ledger
    elapsed = (now - clock.read_at).total_seconds() - own
    return elapsed if elapsed < -LEAST_STEP else 0


def _step_across_boots(now: datetime) -> float:
    readings = [
        *Event.objects.order_by("-number").values_list("at", flat=True)[:1],
        *map(_reading_of, Clock.objects.all()),
    ]
    gap = (now - max(readings, default=now)).total_seconds()
    # A gap is downtime, unless it is as long as the last step back: then the boot has undone that.
    last = _last_step()
    if last and gap > 0 and _undoes(gap, last) and now < last.left_at + REMEMBERED_FOR:
        return -last.seconds
    return gap if gap < -LEAST_SKEW else 0


def _undoes(seconds: float, step: ClockStep) -> bool:
    """A clock that is set by hand comes only near to where it was."""
    return abs(step.seconds + seconds) <= abs(seconds) / 10


def _take_step(seconds: float, now: datetime) -> None:
    step = ClockStep(seconds=seconds, landed_at=now, noticed_at=now)
    ClockStep.objects.filter(noticed_at__lte=step.left_at - REMEMBERED_FOR).delete()
    last = _last_step()
    undone = last if last and _undoes(seconds, last) else None
    step.number = trail.record(
        ClockEvent.STEPPED,
        f"{step}, which undoes event {undone.number}" if undone else str(step),
        actor=trail.SYSTEM,
        before={"time": step.left_at},
        after={"time": now, "seconds": round(seconds, 3)},
    )
    if undone:
        times.undo(undone, step)
        ClockStep.objects.filter(number=undone.number).update(notes=None)
    else:
        step.notes = times.take_notes(step)
    times.move(step)
    step.save()
    transaction.on_commit(lambda: log.warning("%s.", step))


def _last_step() -> ClockStep | None:
    """The latest step that neither undid another nor was undone."""
    return ClockStep.objects.filter(notes__isnull=False).order_by("-number").first()


def _read_zeros() -> _Zeros:
    while True:  # a pause between the readings would pass for a step
        uptime = time.clock_gettime(_UPTIME)
        zeros = _Zeros(time.time() - uptime, ledger_time.now().timestamp() - uptime)
        if time.clock_gettime(_UPTIME) - uptime < LEAST_STEP / 20:
            return zeros


def _has_moved(zeros: _Zeros) -> bool:
    moves = (zeros.system - _followed.system, zeros.ledger - _followed.ledger)
    return max(map(abs, moves)) > LEAST_STEP


def _remember(zeros: _Zeros) -> None:
    global _followed
    _followed = zeros


@cache
def _boot() -> str:
    """An ID for the processes that share an uptime. Outside Linux, each process has its own."""
    paths = map(Path, ("/proc/sys/kernel/random/boot_id", "/proc/self/timens_offsets"))
    found = b"".join(path.read_bytes() for path in paths if path.exists())
    return hashlib.sha256(found).hexdigest() if found else secrets.token_hex()

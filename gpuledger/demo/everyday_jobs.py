"""Everyday work: services that stay, and jobs that come and go, mostly by day."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import count
from random import Random
from typing import NamedTuple

from gpuledger.demo.hardware import A40, A100, H100, L4, L40S, MIG, T4
from gpuledger.demo.load import EXPLORING, HOUR, SERVING, TRAINING, TUNING, Load, daylight
from gpuledger.demo.world import Script, World, member
from gpuledger_common import ledger_time
from gpuledger_common.errors import Refusal
from scheduling.lifecycle.stopping import finish_allocation, stop_job
from scheduling.models import Job


class RecurringJob(NamedTuple):
    team: str
    name: str
    gpus: int
    model: str
    load: Load
    hours: float  # the usual length of a run; 0 for a service


# Each node of a kind brings this much work to the fleet.
RECURRING_JOBS = {
    MIG: (
        RecurringJob("teaching", "notebook", 1, "MIG 1g.5gb", EXPLORING, 6),
        RecurringJob("language", "embed", 1, "MIG 3g.20gb", SERVING, 0),
        RecurringJob("speech", "keywords", 1, "MIG 2g.10gb", SERVING, 0),
    ),
    H100: (
        RecurringJob("language", "pretrain", 4, "H100", TRAINING, 60),
        RecurringJob("speech", "distil", 2, "H100", TUNING, 11),
    ),
    A100: (
        RecurringJob("vision", "segment", 4, "A100-SXM4", TRAINING, 30),
        RecurringJob("research", "fold", 2, "A100-SXM4", TUNING, 9),
    ),
    A40: (RecurringJob("research", "simulate", 2, "A40", TUNING, 14),),
    L40S: (RecurringJob("vision", "render", 2, "L40S", SERVING, 0),),
    L4: (RecurringJob("speech", "transcribe", 2, "L4", SERVING, 0),),
    T4: (RecurringJob("language", "rerank", 1, "T4", SERVING, 0),),
}
# So that something happens while a visitor watches.
FREQUENT = RecurringJob("vision", "evaluate", 1, "H100", TUNING, 0.03)
FAILED_SHARE, STOPPED_SHARE = 0.08, 0.05


def repeat(
    world: World, recurring: RecurringJob, number: int, until: datetime | None = None
) -> Script:
    """Submits the job again and again. Its first run lasts until `until` at least."""
    random = Random(f"{recurring.name} {number}")
    for run in count(1):
        name = f"{recurring.name}-{number}{f'-{run}' * bool(recurring.hours)}"
        job = world.submit(
            recurring.team, name, recurring.load, gpus=recurring.gpus, model=recurring.model
        )
        if not recurring.hours:
            return
        length = timedelta(hours=recurring.hours * random.uniform(0.4, 1.6))
        start = ledger_time.now()
        yield _wake_time(world, max(start, until or start) + length)
        with suppress(Refusal):  # a visitor has ended it
            _end(job, random.random())
        yield _wake_time(world, _next_start(recurring, random))


def _end(job: Job, draw: float) -> None:
    actor, allocation = member(job.team), job.allocations.first()
    if allocation and draw > STOPPED_SHARE:
        finish_allocation(id=allocation.id, exit_code=int(draw > 1 - FAILED_SHARE), actor=actor)
    else:
        stop_job(id=job.id, reason="Its settings were wrong.", actor=actor)


def _next_start(recurring: RecurringJob, random: Random) -> datetime:
    step = timedelta(hours=min(1, recurring.hours))
    at = ledger_time.now() + step
    while recurring is not FREQUENT and random.random() > daylight(at.timestamp()) ** 2:
        at += step
    return at


def _wake_time(world: World, at: datetime) -> datetime:
    """Rounds a past time to a step of about two hours, since each step slows the replay."""
    if at >= world.starts_at:
        return at
    step = at.timestamp() // (2 * HOUR)
    stepped = datetime.fromtimestamp((step + Random(step).random()) * 2 * HOUR, UTC)
    return max(stepped, ledger_time.now() + timedelta(minutes=5))

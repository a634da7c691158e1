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
from scheduling.lifecycle.jobs import finish_allocation, stop_job
from scheduling.models import Job


class Habit(NamedTuple):
    team: str
    name: str
    gpus: int
    model: str
    load: Load
    hours: float  # that a run usually takes; 0 for a service


# Each node of a kind brings this much work to the fleet.
HABITS = {
    MIG: (
        Habit("teaching", "notebook", 1, "MIG 1g.5gb", EXPLORING, 6),
        Habit("language", "embed", 1, "MIG 3g.20gb", SERVING, 0),
        Habit("speech", "keywords", 1, "MIG 2g.10gb", SERVING, 0),
    ),
    H100: (
        Habit("language", "pretrain", 4, "H100", TRAINING, 60),
        Habit("speech", "distil", 2, "H100", TUNING, 11),
    ),
    A100: (
        Habit("vision", "segment", 4, "A100-SXM4", TRAINING, 30),
        Habit("research", "fold", 2, "A100-SXM4", TUNING, 9),
    ),
    A40: (Habit("research", "simulate", 2, "A40", TUNING, 14),),
    L40S: (Habit("vision", "render", 2, "L40S", SERVING, 0),),
    L4: (Habit("speech", "transcribe", 2, "L4", SERVING, 0),),
    T4: (Habit("language", "rerank", 1, "T4", SERVING, 0),),
}
# So that something happens while a visitor watches.
BRISK = Habit("vision", "evaluate", 1, "H100", TUNING, 0.03)
FAILURES, STOPS = 0.08, 0.05


def repeat(world: World, habit: Habit, number: int, until: datetime | None = None) -> Script:
    """Submits it again and again. The first run lasts at least `until`."""
    chance = Random(f"{habit.name} {number}")
    for run in count(1):
        name = f"{habit.name}-{number}{f'-{run}' * bool(habit.hours)}"
        job = world.submit(habit.team, name, habit.load, gpus=habit.gpus, model=habit.model)
        if not habit.hours:
            return
        length = timedelta(hours=habit.hours * chance.uniform(0.4, 1.6))
        start = ledger_time.now()
        yield _cue(world, max(start, until or start) + length)
        with suppress(Refusal):  # a visitor has ended it
            _end(job, chance.random())
        yield _cue(world, _next_start(habit, chance))


def _end(job: Job, luck: float) -> None:
    actor, allocation = member(job.team), job.allocations.first()
    if allocation and luck > STOPS:
        finish_allocation(id=allocation.id, exit_code=int(luck > 1 - FAILURES), actor=actor)
    else:
        stop_job(id=job.id, reason="Its settings were wrong.", actor=actor)


def _next_start(habit: Habit, chance: Random) -> datetime:
    step = timedelta(hours=min(1, habit.hours))
    at = ledger_time.now() + step
    while habit is not BRISK and chance.random() > daylight(at.timestamp()) ** 2:
        at += step
    return at


def _cue(world: World, at: datetime) -> datetime:
    """The past moves in steps of about two hours, since a replay costs by the step."""
    if at >= world.opens_at:
        return at
    step = at.timestamp() // (2 * HOUR)
    stepped = datetime.fromtimestamp((step + Random(step).random()) * 2 * HOUR, UTC)
    return max(stepped, ledger_time.now() + timedelta(minutes=5))

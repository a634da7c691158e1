"""Which faults a run has, in which order and for how long. The seed decides."""

import random
from dataclasses import dataclass
from typing import NamedTuple

from tests.faults.deployment import EMBEDDED, SCALED_OUT

FILL_DISK = "fill disk"
SERVER_FAULTS = {
    EMBEDDED: ("kill web", "freeze web", FILL_DISK),
    SCALED_OUT: (
        *(f"kill {name}" for name in ("web", "worker", "beat", "redis", "postgresql")),
        *(f"freeze {name}" for name in ("web", "worker", "beat", "redis", "postgresql")),
        FILL_DISK,
    ),
}
STALL_SECONDS = {EMBEDDED: 15, SCALED_OUT: 4}  # so that a short freeze of PostgreSQL outlasts it
POLL_SECONDS = 2
AGENT_FAULTS = ("hang", "rubbish", "late", "out of order", "wrong clock")
TIME_LIMIT_SECONDS = 3  # of the job that runs across each step of the clock
HOUR, DAY = 3600, 86400


class Step(NamedTuple):
    server_faults: tuple[str, ...]
    seconds: float


@dataclass
class Plan:
    mode: str
    seed: int
    steps: list[Step]
    nodes: int
    users: int
    lease_seconds: float
    slowest_answer: float
    slowest_errand: float
    # Each is put right by the next, so that the ledger's times can be checked against true ones.
    clock_steps: tuple[int, ...]
    restarts_after_steps: bool = False  # after every third
    nuisance_seconds: float = 0
    rack_nodes: int = 100  # with no agents, for the heavy submitter's jobs to be tried on
    measured_seconds: float = 0  # for the rate of polls, with and without hanging agents

    @property
    def settings(self):
        return {
            "GPULEDGER_POLL_SECONDS": str(POLL_SECONDS),
            "GPULEDGER_GRACE_SECONDS": str(2 * POLL_SECONDS),
            "GPULEDGER_LEASE_SECONDS": str(self.lease_seconds),
            "GPULEDGER_STALL_SECONDS": str(STALL_SECONDS[self.mode]),
        }


def short_plan(mode, seed):
    """Each kind once, several at a time, and with limits that a busy machine cannot miss."""
    groups = {
        EMBEDDED: [("kill web",), ("freeze web",), (FILL_DISK,)],
        SCALED_OUT: [
            ("kill web", "kill worker", "kill beat"),
            ("kill redis", "kill postgresql"),
            ("freeze redis", "freeze postgresql"),
            (FILL_DISK,),
        ],
    }[mode]
    random.Random(seed).shuffle(groups)
    steps = [Step(each, 1) for each in groups]
    limits = {"lease_seconds": 60, "slowest_answer": 60, "slowest_errand": 20}
    clock_steps = (HOUR, -HOUR, -3 * DAY, 3 * DAY)  # the third is to before any certificate starts
    return Plan(mode, seed, steps, nodes=10, users=4, clock_steps=clock_steps, **limits)


def long_plan(mode, seed, seconds, nodes):
    """Each fault alone, then at random alone or in pairs, until they add up to `seconds`.

    Half of them outlast a poll's timeout, a lease and the slowest answer.
    """
    dice, faults = random.Random(seed), SERVER_FAULTS[mode]
    upcoming, steps = [(each,) for each in dice.sample(faults, len(faults))], []
    while upcoming or sum(step.seconds for step in steps) < seconds:
        chosen = upcoming.pop() if upcoming else dice.sample(faults, dice.choice([1, 2]))
        one_for_each_part = {fault.split()[1]: fault for fault in chosen}
        lasts = dice.choice([dice.uniform(0.5, 5), dice.uniform(21, 25)])
        steps.append(Step(tuple(one_for_each_part.values()), lasts))
    limits = {"lease_seconds": 20, "slowest_answer": 20, "slowest_errand": 2}
    errors = dice.sample([way * size for size in (10, HOUR, 3 * DAY) for way in (1, -1)], 6)
    return Plan(
        *(mode, seed, steps, nodes),
        users=8,
        clock_steps=tuple(step for error in errors for step in (error, -error)),
        restarts_after_steps=True,
        nuisance_seconds=25,
        rack_nodes=1000,
        measured_seconds=20,
        **limits,
    )

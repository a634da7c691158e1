from collections.abc import Mapping, Sequence
from datetime import datetime
from enum import StrEnum

from msgspec import Struct

# Sources of evidence, and what a verdict can rest on.
ACCESS, USE, REPORT, REQUEST, CONSTRAINT = "access", "use", "report", "request", "constraint"
POLLED = (ACCESS, USE)
# Stands for a task, to hold the GPUs of a pod's claims that none of its containers names.
NO_CONTAINER = "(no container)"


class Verdict(StrEnum):
    VERIFIED = "verified"
    DRIFT = "drift"
    UNVERIFIED = "unverified"


class Severity(StrEnum):
    """Worst first."""

    CRITICAL = "critical"
    WARNING = "warning"
    NOTICE = "notice"


class Kind(StrEnum):
    MISMATCH = "mismatch"
    CONSTRAINT = "constraint"
    ACCESS_LOST = "access_lost"
    OVER_SHARE = "over_share"
    UNMANAGED = "unmanaged"
    LEFTOVER = "leftover"
    HARDWARE = "hardware"
    DEGRADED = "degraded"
    NEVER_STARTED = "never_started"
    IDLE = "idle"
    CONFIGURATION = "configuration"


# These findings are about cards and nodes, so they outlast any allocation that they name.
OF_HARDWARE = (Kind.HARDWARE, Kind.DEGRADED)


class Allocated(Struct, frozen=True):
    """The parts of an allocation that the rules need."""

    id: str
    job: str  # its name
    owner: str
    node: str
    tasks: Mapping[str, Sequence[str]]
    placed_by: str = ""  # the other scheduler that chose its GPUs, if any
    run_by: str = ""  # the other scheduler that starts and ends its work, if any
    scheduler_id: str = ""  # what that scheduler calls it
    namespace: str = ""  # in that scheduler

    @property
    def uuids(self) -> frozenset[str]:
        return frozenset(uuid for uuids in self.tasks.values() for uuid in uuids)


class Reading(Struct, frozen=True):
    """What one source saw of a task or, with no task, of the whole allocation."""

    source: str
    task: str
    seen: frozenset[str]
    taken_at: datetime  # for a poll, when this reading first appeared
    error: str = ""  # if set, `seen` may be incomplete
    lost: frozenset[str] = frozenset()  # GPUs that these same workloads once had
    workloads: frozenset[str] = frozenset()  # each as in readings.run_of
    author: str = ""
    partial: bool = False  # nothing failed; `error` only says why GPUs may be left out


class Judgement(Struct, frozen=True):
    verdict: Verdict
    basis: str = ""
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    lost: tuple[str, ...] = ()  # the missing GPUs that the container once had
    failure: str = ""  # what the container last reported in place of its GPUs
    verified_until: datetime | None = None  # when a report that it rests on runs out
    rests_on_polls: bool = False


def key_of(kind: Kind, *subject: str) -> str:
    return ":".join([kind, *subject])


class Problem(Struct, frozen=True):
    """What an open finding should say."""

    key: str
    kind: str
    severity: Severity
    node: str
    summary: str
    next_step: str
    allocation: str | None = None
    gpus: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    evidence: tuple[str, ...] = ()  # sentences: what was seen, and by what
    # The rest are set only for strays, which are workloads with no live allocation.
    workload: str = ""  # the workload that the summary names
    workloads: tuple[str, ...] = ()  # that workload and all similar ones
    likeness: str = ""  # what those workloads have in common
    joins: str = ""  # the allocation that the workload would join if adopted

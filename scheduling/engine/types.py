"""What goes into the engine and what comes out."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from fractions import Fraction
from typing import Literal

from msgspec import Struct

from gpuledger_agent.wire import NodeDescription
from scheduling.spec.types import Demand

GpuCount = int | Fraction  # a share counts as its fraction of its card

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
NEVER = datetime.max.replace(tzinfo=UTC)


class Node(Struct, frozen=True):
    """A node that is not retired, with the GPUs that are present on it."""

    description: NodeDescription
    # Each reason completes "<name> is ...": "stale", "cordoned (new fans)".
    unavailable: str = ""
    withheld: Mapping[str, str] = {}  # UUID -> reason; a GPU's own `fault` withholds it too
    degraded: frozenset[str] = frozenset()  # cards that are chosen last, and so are their slices
    assumed: tuple[str, ...] = ()  # the fields of its host that are only defaults
    via: str = ""  # if set, it takes only the jobs that are handed over to this mirror
    taken: tuple[int, int, int] = (0, 0, 0)  # the CPU, memory and disk of that mirror's own work


class Placement(Struct, frozen=True):
    """One instance of a group on one node."""

    group: str
    instance: int  # from 0; always 0 in a system job, whose instances are told apart by node
    node: str
    gpus: Mapping[str, tuple[tuple[str, ...], ...]]  # task -> UUIDs of each device block
    cpu_mhz: int = 0
    memory_mib: int = 0
    disk_mib: int = 0
    gpu_memory_mib: int | None = None  # its share of its one card; None for whole cards
    card_mib: int | None = None  # with a share, the memory of that card

    @property
    def gpu_count(self) -> GpuCount:
        """What the instance counts for in a quota."""
        if self.gpu_memory_mib and self.card_mib:
            return Fraction(self.gpu_memory_mib, self.card_mib)
        return len(self.uuids)

    @property
    def uuids(self) -> list[str]:
        return [uuid for blocks in self.gpus.values() for block in blocks for uuid in block]

    @property
    def uuids_by_task(self) -> dict[str, list[str]]:
        return {
            task: [uuid for block in blocks for uuid in block] for task, blocks in self.gpus.items()
        }


class Hold(Struct, frozen=True):
    """A live allocation."""

    allocation: str
    job: str
    job_name: str
    placement: Placement
    owner: str = ""  # in words, for a reason
    ends_at: datetime | None = None  # the latest time by which its cards will be clear
    preemptible: bool = False  # its job says so, and we are able to stop it
    # The quotas that it counts against.
    team: str = ""
    person: str = ""


class Quota(Struct, frozen=True):
    team: str  # or the person, in a request's `person_quota`
    limit: int
    held: GpuCount
    claimed: int = 0  # kept for a long-waiting job of the team that is ahead in the queue
    claimant: str = ""  # the name of that job
    booked: GpuCount = 0  # what its bookings may yet take before the job would end

    @property
    def left(self) -> GpuCount:
        return max(0, self.limit - self.held - self.claimed - self.booked)


class Reservation(Struct, frozen=True):
    """The places that a waiting job will take once they are free.

    A later job may use one only if it will have left by the time that the place is needed.
    """

    job_name: str
    placements: tuple[Placement, ...]
    # When each place is needed. EPOCH, or no times at all, if a holder with no end is in the way.
    starts: tuple[datetime, ...] = ()


class Booking(Struct, frozen=True):
    """GPUs that are promised for a period."""

    id: str
    uuids: frozenset[str]
    starts: datetime
    ends: datetime
    owner: str = ""  # in words, for a reason


class Request(Struct, frozen=True):
    """A job to place. The job's live instances are found among the fleet's holds."""

    job: str
    demand: Demand
    finished: tuple[Placement, ...] = ()  # instances that ran, and are not placed again
    quota: Quota | None = None
    only_node: str | None = None  # as if no other node were eligible
    person_quota: Quota | None = None
    now: datetime = EPOCH
    duration: timedelta | None = None  # what is left of its time limit
    # How long it keeps its cards after it is due to stop. If it is preemptible, this includes the
    # warning.
    overrun: timedelta = timedelta()
    preemptible: bool = False  # it says so, and we are able to stop it
    booking: str | None = None  # it runs only on this booking's GPUs, and in its period
    reservations: tuple[Reservation, ...] = ()  # those of the jobs that are ahead of it
    evictable: frozenset[str] = frozenset()  # allocations that a forecast need not wait for
    via: str = ""  # the mirror that it is handed over to, and on whose nodes alone it runs

    @property
    def quota_left(self) -> GpuCount | None:
        """None if no quota binds the job."""
        return min((each.left for each in (self.quota, self.person_quota) if each), default=None)

    @property
    def ends_by(self) -> datetime:
        """When its cards would be clear again, if it started now and ran to its limit."""
        return NEVER if self.duration is None else self.now + self.duration + self.overrun

    @property
    def clear_by(self) -> datetime:
        """When its cards could be cleared for a booking, if it started now."""
        return self.now + self.overrun if self.preemptible else self.ends_by


class Plan(Struct, frozen=True):
    placements: tuple[Placement, ...]
    fits: bool  # whether these placements leave none of the job's instances waiting


class Eviction(Struct, frozen=True):
    """The allocations to stop, and the places that a job gets once they have left."""

    allocations: tuple[str, ...]  # empty if those that are already leaving make enough room
    placements: tuple[Placement, ...]


class FunnelStep(Struct, frozen=True):
    group: str
    rule: str
    removed: int  # how many nodes the rule excluded


class Explanation(Struct, frozen=True):
    """Why a job, or a part of it, waits."""

    outlook: Literal["never", "capacity"] | None  # None if the outlook was not worked out
    reason: str
    funnel: tuple[FunnelStep, ...] = ()

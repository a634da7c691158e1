"""The waiting jobs, as a snapshot knows them."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import cached_property
from weakref import WeakValueDictionary

from django.conf import settings
from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine.planner import Proposal
from scheduling.engine.types import Placement, Reservation
from scheduling.models import Job
from scheduling.placement.holds import TERMS_FIELDS, Terms
from scheduling.placement.order import Size
from scheduling.spec.types import Demand

QUEUED_JOBS = Job.objects.filter(in_queue=True).only(
    *TERMS_FIELDS, "number", "submitted_at", "spec_json", "time_limit", "start_by", "start_nodes"
)


@dataclass(eq=False)
class Shape:
    """One object shared by all jobs with an equal demand, so that they compare by identity."""

    demand: Demand
    is_slow: bool = False  # planning a job of this shape has run out of time

    @cached_property
    def size(self) -> Size:
        groups = [group for group in self.demand.groups if group.count]
        blocks = [[each for task in group.tasks for each in task.devices] for group in groups]
        gpus = [sum(each.count for each in of_group) for of_group in blocks]
        if self.demand.all_at_once:
            gpus = [sum(each * group.count for each, group in zip(gpus, groups, strict=True))]
        shares = (each.memory_mib or math.inf for of_group in blocks for each in of_group)
        return Size(max(gpus, default=0), max(shares, default=0))


class Clearing(Struct, frozen=True):
    """Places that are being cleared for one job. No other job may take them."""

    places: Reservation
    victims: tuple[str, ...]  # the allocations that are warned or stopping for its sake
    ready_at: datetime


class Guard(Struct, frozen=True):
    """What is kept for one job: a starvation guard, or places that evictions will clear."""

    reservation: Reservation | None = None
    claim: int = 0  # GPUs of its team's quota and its owner's
    clearing: Clearing | None = None


@dataclass
class Waiting:
    id: str
    terms: Terms
    submitter: str
    rank: tuple[float, int]  # the lowest goes first, unless fair share is on
    reserves_from: datetime
    time_limit: timedelta | None
    shape: Shape = field(compare=False)
    length: int  # of its stored request, in characters
    start_by: datetime | None = field(compare=False)  # out of date once the job has begun
    finished: dict[str, Placement] = field(default_factory=dict)
    # These were worked out earlier, and the next pass uses them.
    proposal: Proposal | None = field(default=None, compare=False)
    guard: Guard | None = field(default=None, compare=False)

    @property
    def size(self) -> Size:
        return self.shape.size

    @cached_property
    def kind(self) -> Hashable:
        """All that its plan depends on, until a part of it has been placed."""
        terms = self.terms
        return (
            self.shape,
            terms.team,
            terms.owner,
            self.time_limit,
            terms.preemptible,
            terms.preemptible and terms.can_be_stopped,
            terms.booking,
            terms.via,
        )


class Queue(Mapping[str, Waiting]):
    """The waiting jobs by id, in no particular order."""

    def __init__(self) -> None:
        self._jobs: dict[str, Waiting] = {}
        self._shapes: WeakValueDictionary[Demand, Shape] = WeakValueDictionary()
        self.jobs_of: Counter[str] = Counter()  # by submitter
        self.length_of: Counter[str] = Counter()
        # By submitter, the ids of deferred jobs, each with its token (see `deferral_of`).
        self._deferred: dict[str, dict[str, Hashable]] = {}

    def __getitem__(self, id: str) -> Waiting:
        return self._jobs[id]

    def __contains__(self, id: object) -> bool:
        return id in self._jobs

    def __iter__(self) -> Iterator[str]:
        return iter(self._jobs)

    def __len__(self) -> int:
        return len(self._jobs)

    def values(self) -> ValuesView[Waiting]:
        return self._jobs.values()

    def entry_for(self, job: Job) -> Waiting:
        """Builds an entry without adding it."""
        demand = job.spec.demand
        if job.started_by_agent:
            demand = replace(demand, start_nodes=tuple(job.start_nodes))
        return Waiting(
            job.id,
            Terms.of(job, all_at_once=demand.all_at_once),
            job.submitter,
            (-job.priority, job.number),
            job.submitted_at + timedelta(seconds=settings.RESERVE_AFTER_SECONDS),
            job.time_limit,
            self._shapes.setdefault(demand, Shape(demand)),
            len(job.spec_json),
            job.start_by,
        )

    def put(self, job: Job) -> Waiting:
        entry = self.entry_for(job)
        if known := self._jobs.get(job.id):
            entry.finished = known.finished
        self.jobs_of[entry.submitter] += not known
        self.length_of[entry.submitter] += entry.length - (known.length if known else 0)
        self._jobs[job.id] = entry
        return entry

    def remove(self, id: str) -> None:
        job = self._jobs.pop(id)
        self.jobs_of[job.submitter] -= 1
        self.length_of[job.submitter] -= job.length
        self.undefer(job)

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def defer(self, job: Waiting) -> None:
        self._deferred.setdefault(job.submitter, {})[job.id] = object()

    def deferral_of(self, job: Waiting) -> Hashable:
        """A token that changes each time that the job is deferred, or None if it is not."""
        return self._deferred.get(job.submitter, {}).get(job.id)

    def undefer(self, job: Waiting) -> None:
        theirs = self._deferred.get(job.submitter)
        if theirs and theirs.pop(job.id, None) and not theirs:
            del self._deferred[job.submitter]

    def next_deferred(self) -> Waiting | None:
        """Submitters take turns, and so do the jobs of each."""
        if not self._deferred:
            return None
        submitter = next(iter(self._deferred))
        theirs = self._deferred[submitter] = self._deferred.pop(submitter)
        id = next(iter(theirs))
        theirs[id] = theirs.pop(id)
        return self._jobs[id]

"""The jobs in the queue, as a snapshot has them."""

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from weakref import WeakValueDictionary

from django.conf import settings
from msgspec import Struct

from scheduling.engine.planner import Proposal
from scheduling.engine.types import Placement, Reservation
from scheduling.models import Job
from scheduling.spec.types import Demand


@dataclass(eq=False)
class Shape:
    """What jobs with equal demands share. It is compared by identity, which is quick."""

    demand: Demand
    is_slow: bool = False  # the engine has run out of time on it


class Guard(Struct, frozen=True):
    """What is kept for one long-waiting job, from the jobs behind it."""

    reservation: Reservation | None = None
    claim: int = 0  # GPUs of its team's quota


class Guards(Struct):
    """The fleet has one reservation to give, and each team's quota one claim."""

    reservation: tuple[str, Reservation] | None = None  # with its job's id
    claims: dict[str, tuple[str, int]] = {}  # by team: a job's id, and GPUs

    def of(self, job: "Waiting") -> Guard:
        holder, reservation = self.reservation or ("", None)
        claimant, gpus = self.claims.get(job.team, ("", 0))
        return Guard(reservation if holder == job.id else None, gpus if claimant == job.id else 0)


@dataclass
class Waiting:
    id: str
    name: str
    team: str
    submitter: str
    rank: tuple[float, int]  # the lowest goes first
    reserves_from: datetime
    shape: Shape = field(compare=False)
    size: int  # of its stored request, in characters
    finished: dict[str, Placement] = field(default_factory=dict)
    # Worked out already, for the next pass to use.
    proposal: Proposal | None = field(default=None, compare=False)
    guard: Guard | None = field(default=None, compare=False)


class Queue(Mapping[str, Waiting]):
    """By id, in no order."""

    def __init__(self) -> None:
        self._jobs: dict[str, Waiting] = {}
        self._shapes: WeakValueDictionary[Demand, Shape] = WeakValueDictionary()
        self.jobs_of: Counter[str] = Counter()  # by submitter
        self.size_of: Counter[str] = Counter()
        # By submitter: the jobs that a pass had no time for, each with a token of that occasion.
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
        """Not yet in the queue. A request never changes, so one that we have is not read again."""
        if known := self._jobs.get(job.id):
            shape, size = known.shape, known.size
        else:
            demand, size = job.spec.demand, len(job.spec_json)
            shape = self._shapes.setdefault(demand, Shape(demand))
        rank = (-job.priority, job.number)
        reserves_from = job.submitted_at + timedelta(seconds=settings.RESERVE_AFTER_SECONDS)
        return Waiting(job.id, job.name, job.team, job.submitter, rank, reserves_from, shape, size)

    def put(self, job: Job) -> Waiting:
        entry = self.entry_for(job)
        if known := self._jobs.get(job.id):
            entry.finished = known.finished
        else:
            self.jobs_of[entry.submitter] += 1
            self.size_of[entry.submitter] += entry.size
        self._jobs[job.id] = entry
        return entry

    def remove(self, id: str) -> None:
        job = self._jobs.pop(id)
        self.jobs_of[job.submitter] -= 1
        self.size_of[job.submitter] -= job.size
        self.undefer(job)

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def defer(self, job: Waiting) -> None:
        self._deferred.setdefault(job.submitter, {})[job.id] = object()

    def deferral_of(self, job: Waiting) -> Hashable:
        """None if it is not deferred. It changes each time that the job is deferred anew."""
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

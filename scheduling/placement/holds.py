"""Live allocations as a snapshot knows them, and what it knows of their jobs."""

from collections.abc import Iterable
from datetime import datetime

from django.db.models import Case, Exists, OuterRef, Q, When
from msgspec import Struct

from gpuledger_common import bulk
from scheduling.engine.types import Hold, Placement
from scheduling.lifecycle import timing
from scheduling.models import Allocation, Evidence, Job
from scheduling.models.jobs import owner_name
from scheduling.verification.rules.types import REPORT

_GANG = Q(spec_json__contains='"all_at_once":true')
_REPORTS = Evidence.objects.filter(allocation=OuterRef("pk"), source=REPORT)
_HAS_WORK = Q(seen_at__isnull=False) | Q(Exists(_REPORTS))
_TERMS = Job.objects.values_list(
    *("id", "name", "team", "owner", "submitter", "unix_user", "priority", "booking", "ends_by"),
    *("preemptible", "started_by_agent", "run_key", "via"),
    Case(When(preemptible=True, then=_GANG), default=False),
)
# The fields of `Terms.of`, for a query's `only`.
TERMS_FIELDS = (
    *("name", "team", "owner", "submitter", "unix_user", "priority", "booking", "ends_by"),
    *("preemptible", "started_by_agent", "run_key", "via"),
)
ALLOCATIONS = Allocation.objects.placed_here().values_list(
    *("id", "job", "number", "placement_json", "stopping_since", "ending"),
    Case(When(job__preemptible=True, then=_HAS_WORK), default=False),
    "ended_at",
)


class Terms(Struct, frozen=True):
    """What placement needs to know of a job, apart from its demand."""

    id: str
    name: str
    team: str
    owner: str
    submitter: str
    unix_user: str
    priority: float
    booking: str
    ends_by: datetime | None
    asks_preemption: bool
    started_by_agent: bool
    run_key: str
    via: str
    is_evicted_whole: bool

    @classmethod
    def of(cls, job: Job, *, all_at_once: bool) -> "Terms":
        values = (getattr(job, name) for name in TERMS_FIELDS)
        return cls(job.id, *values, all_at_once and job.preemptible)  # type: ignore[call-arg]

    @property
    def owner_name(self) -> str:
        return owner_name(self.submitter, self.unix_user, self.owner)

    @property
    def user(self) -> str:
        """Whose use it is, for fair share. Adopted work counts for its owner."""
        return f"user:{self.owner}" if self.owner else self.submitter

    @property
    def accounts(self) -> tuple[str, str]:
        """The keys of its team's quota and its owner's."""
        return f"team:{self.team}", f"person:{self.owner}"

    @property
    def preemptible(self) -> bool:
        """No claim is better than a booking, so a job that runs on one is never evicted."""
        return self.asks_preemption and not self.booking

    @property
    def can_be_stopped(self) -> bool:
        return bool(self.run_key or self.started_by_agent or self.via)


class Held(Struct, frozen=True):
    """A live allocation."""

    id: str
    job: Terms
    number: int
    placement: Placement
    stopping_since: datetime | None = None
    has_work: bool = False  # of a preemptible job: an agent or a report has shown work under it

    @property
    def is_preemptible(self) -> bool:
        """Work that we did not start would run on, so such an allocation goes only while empty."""
        return self.job.preemptible and (self.job.can_be_stopped or not self.has_work)

    def hold(self, *, is_polled: bool) -> Hold:
        """On a polled node, work may yet appear under an empty hold, so nothing counts on it."""
        job, ends = self.job, self.stopping_since or self.job.ends_by
        return Hold(
            *(self.id, job.id, job.name, self.placement, job.owner_name),
            ends_at=ends + timing.overrun() if ends else None,
            preemptible=self.is_preemptible and (job.can_be_stopped or not is_polled),
            team=job.team,
            person=job.owner,
        )


def terms_of(jobs: Iterable[str]) -> dict[str, Terms]:
    return {row[0]: Terms(*row) for row in bulk.filter_in(_TERMS, "pk", jobs)}

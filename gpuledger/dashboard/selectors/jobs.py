from collections.abc import Iterable, Sequence
from datetime import datetime
from itertools import groupby
from typing import Any, NamedTuple

from django.db.models import Count, Q, QuerySet

from accounts.roles import Actor
from gpuledger_common.statements import KEYS, Statement
from inventory.models import Node
from scheduling.engine.types import Explanation, FunnelStep
from scheduling.models import Allocation, Job
from scheduling.placement.reasons import explanations
from scheduling.privacy import reason_for
from scheduling.selectors import with_verdict
from scheduling.verification.rules.types import REPORT, Verdict


class Verdicts(NamedTuple):
    """Counts of live allocations."""

    verified: int = 0
    self_reported: int = 0  # of those verified
    drift: int = 0
    unverified: int = 0

    @property
    def total(self) -> int:
        return self.verified + self.drift + self.unverified

    @property
    def observed(self) -> int:
        return self.verified - self.self_reported

    @property
    def percent_observed(self) -> int:
        # Rounded down, so that 100 means all of them.
        return 100 * self.observed // (self.total or 1)

    @property
    def percent_self_reported(self) -> int:
        return 100 * self.self_reported // (self.total or 1)


class JobRow(NamedTuple):
    id: str
    name: str
    state: str
    team: str
    submitter: str
    unix_user: str
    scheduler: str
    priority: float
    submitted_at: datetime
    ended_at: datetime | None
    place: int | None  # in the queue, from 1
    why: Explanation | None
    verdicts: Verdicts

    @property
    def reason(self) -> str:
        return self.why.reason if self.why else ""


class Funnel(NamedTuple):
    group: str
    nodes: int
    steps: list[tuple[FunnelStep, int]]  # each with the nodes that are left after it


def _counts() -> dict[str, Count]:
    verified = with_verdict(Verdict.VERIFIED)
    return {
        "total": Count("pk"),
        "verified": Count("pk", filter=verified),
        "self_reported": Count("pk", filter=Q(basis=REPORT) & verified),
        "drift": Count("pk", filter=Q(verdict=Verdict.DRIFT)),
    }


def _verdicts(total: int, verified: int, self_reported: int, drift: int) -> Verdicts:
    return Verdicts(verified, self_reported, drift, total - verified - drift)


@Statement
def _counts_by_job() -> QuerySet[Allocation, Any]:
    live = Allocation.objects.filter(job__in=KEYS, ended_at=None)
    return live.values_list("job").annotate(**_counts())


def fleet_verdicts() -> Verdicts:
    return _verdicts(**Allocation.objects.filter(ended_at=None).aggregate(**_counts()))


def without_text() -> QuerySet[Job]:
    return Job.objects.defer("source", "spec_json", "variables")


def queued(jobs: QuerySet[Job]) -> QuerySet[Job]:
    """In the order that they are served."""
    return jobs.filter(in_queue=True).order_by("-priority", "number")


def job_rows(jobs: Iterable[Job], viewer: Actor | None = None) -> list[JobRow]:
    listed = list(jobs)
    full = explanations(listed)
    reasons = {job.id: reason_for(job, full[job.id], viewer) for job in listed if job.id in full}
    waiting = queued(Job.objects.all()).values_list("id", flat=True) if reasons else ()
    places = {id: place for place, id in enumerate(waiting, 1)}
    verdicts = {id: _verdicts(*counts) for id, *counts in _counts_by_job(e.id for e in listed)}
    return [
        JobRow._make(
            (
                *(getattr(job, name) for name in JobRow._fields[:-3]),
                *(places.get(job.id), reasons.get(job.id), verdicts.get(job.id, Verdicts())),
            )
        )
        for job in listed
    ]


def funnels(steps: Sequence[FunnelStep]) -> list[Funnel]:
    nodes = Node.objects.exclude(state=Node.State.RETIRED).count() if steps else 0
    found = []
    for group, members in groupby(steps, lambda step: step.group):
        left = nodes
        found.append(Funnel(group, nodes, [(e, left := max(0, left - e.removed)) for e in members]))
    return found

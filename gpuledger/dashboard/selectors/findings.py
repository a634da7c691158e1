from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

from django.db.models import Case, Count, F, QuerySet, Value, When

from gpuledger.dashboard.selectors.gpus import GpuRow, Holder
from scheduling.models import Finding
from scheduling.status import ON_NODE_IN_MAINTENANCE, OPEN, UNACKNOWLEDGED
from scheduling.verification.rules.types import Kind, Severity


class Summary(NamedTuple):
    """Counts of the open findings."""

    kinds: list[tuple[str, str, int]]  # severity, kind and count, where attention is needed
    notices: int
    acknowledged: int
    in_maintenance: int

    @property
    def total(self) -> int:
        return sum(count for _, _, count in self.kinds)


def _rank(column: str, order: Sequence[str]) -> Case:
    return Case(*(When(**{column: str(each)}, then=at) for at, each in enumerate(order)))


def severity_rank() -> Case:
    return _rank("severity", list(Severity))


def worst_first() -> QuerySet[Finding]:
    """Open findings come first, unacknowledged before acknowledged, then by severity and kind.

    Closed findings follow, with the most recently closed first.
    """
    ranked = Finding.objects.alias(is_new=UNACKNOWLEDGED, worst=severity_rank())
    kind = _rank("kind", list(Kind))
    return ranked.order_by(F("closed_at").desc(nulls_first=True), "-is_new", "worst", kind, "-pk")


def summary() -> Summary:
    why_quiet = Case(
        When(acknowledged_at__isnull=False, then=Value("acknowledged")),
        When(severity=Severity.NOTICE, then=Value("notices")),
        When(ON_NODE_IN_MAINTENANCE, then=Value("in_maintenance")),
        default="severity",
    )
    rows = Finding.objects.filter(OPEN).annotate(standing=why_quiet).values_list("standing", "kind")
    counts = {(standing, kind): count for standing, kind, count in rows.annotate(Count("pk"))}
    return Summary(
        [(*key, counts[key]) for key in product(Severity, Kind) if key in counts],
        *(sum(counts.get((name, kind), 0) for kind in Kind) for name in Summary._fields[1:]),
    )


def others_affected(finding: Finding, gpus: Sequence[GpuRow]) -> list[tuple[Holder, list[str]]]:
    """The current holders of the finding's GPUs, apart from the finding's own allocation."""
    held: dict[Holder, list[str]] = {}
    for gpu in gpus:
        for holder in gpu.holders:
            if holder.allocation != finding.allocation_id:
                held.setdefault(holder, []).append(gpu.uuid)
    return list(held.items())

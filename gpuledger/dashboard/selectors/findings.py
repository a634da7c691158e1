from collections.abc import Iterable
from typing import NamedTuple

from django.db.models import Case, F, Q, QuerySet, When

from gpuledger.dashboard.selectors.comparisons import Comparison, compare
from scheduling.drift.types import Severity
from scheduling.models import Finding

MISMATCH = "mismatch"


class Card(NamedTuple):
    finding: Finding
    comparison: Comparison | None


def worst_first() -> QuerySet[Finding]:
    """Open ones by severity, wrong GPUs before other trouble; then the most lately closed."""
    severity = Case(*(When(severity=each.value, then=at) for at, each in enumerate(Severity)))
    with_jobs = Finding.objects.select_related("allocation__job").defer("allocation__job__source")
    return with_jobs.alias(is_mismatch=Q(kind=MISMATCH)).order_by(
        F("closed_at").desc(nulls_first=True), severity, "-is_mismatch", "-pk"
    )


def cards(findings: Iterable[Finding]) -> list[Card]:
    listed = list(findings)
    pairs = [
        (each.allocation, each) for each in listed if each.allocation and each.kind == MISMATCH
    ]
    compared = dict(zip((finding for _, finding in pairs), compare(pairs), strict=True))
    return [Card(finding, compared.get(finding)) for finding in listed]

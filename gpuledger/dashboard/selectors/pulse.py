"""What every page says of the whole: how much needs attention, and whether polling goes on."""

from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Count, QuerySet

from gpuledger.dashboard.selectors.findings import NEEDS_ATTENTION
from gpuledger_common.statements import Moment, Statement
from inventory.models import Agent
from scheduling.models import Finding
from scheduling.selectors import polls_run_out_before
from scheduling.verification.rules.types import Severity


class Pulse(NamedTuple):
    attention: int
    critical: int
    polling_stopped_at: datetime | None


def pulse() -> Pulse:
    counts = dict(_by_severity())
    [(stopped_at,)] = _longest_overdue() or [(None,)]
    return Pulse(sum(counts.values()), counts.get(Severity.CRITICAL, 0), stopped_at)


@Statement
def _by_severity() -> QuerySet[Finding, Any]:
    return Finding.objects.filter(NEEDS_ATTENTION).values_list("severity").annotate(Count("pk"))


@Statement
def _longest_overdue() -> QuerySet[Agent, Any]:
    """A worker books each node's next turn as it polls it, whether or not the node answers."""
    overdue = Agent.objects.filter(next_poll_at__lt=Moment(polls_run_out_before))
    return overdue.order_by("next_poll_at").values_list("next_poll_at")[:1]

"""For the top of every page: how many findings need attention, and whether polling stopped."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Count

from inventory.models import Agent
from scheduling.models import Finding
from scheduling.selectors import polls_run_out_before
from scheduling.status import NEEDS_ATTENTION
from scheduling.verification.rules.types import Severity


class SiteHealth(NamedTuple):
    attention: int
    critical: int
    polling_stopped_at: datetime | None


def site_health() -> SiteHealth:
    counts = dict(
        Finding.objects.filter(NEEDS_ATTENTION).values_list("severity").annotate(Count("pk"))
    )
    # A worker schedules a node's next poll whether or not the node answers, so a poll that is
    # long overdue means that no worker is polling.
    overdue = Agent.objects.filter(next_poll_at__lt=polls_run_out_before())
    stopped_at = overdue.order_by("next_poll_at").values_list("next_poll_at", flat=True).first()
    return SiteHealth(sum(counts.values()), counts.get(Severity.CRITICAL, 0), stopped_at)

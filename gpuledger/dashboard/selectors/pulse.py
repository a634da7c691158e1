"""What every page says of the whole: how much needs attention, and whether polling goes on."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Q

from gpuledger.dashboard.selectors.findings import NEEDS_ATTENTION
from inventory.models import Agent
from scheduling.drift.types import Severity
from scheduling.models import Finding
from scheduling.selectors import polls_run_out_before


class Pulse(NamedTuple):
    attention: int
    critical: int
    polling_stopped_at: datetime | None


def pulse() -> Pulse:
    counts = Finding.objects.filter(NEEDS_ATTENTION).aggregate(
        attention=Count("pk"), critical=Count("pk", filter=Q(severity=Severity.CRITICAL))
    )
    # A worker books each node's next turn as it polls it, whether or not the node answers.
    overdue = Agent.objects.filter(next_poll_at__lt=polls_run_out_before()).order_by("next_poll_at")
    return Pulse(
        **counts, polling_stopped_at=overdue.values_list("next_poll_at", flat=True).first()
    )

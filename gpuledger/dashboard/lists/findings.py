from django.db.models import Q

from gpuledger.dashboard.listing import Column, Filter, Listing, Rows, equal, in_order
from gpuledger.dashboard.selectors.findings import (
    NEEDS_ATTENTION,
    OPEN,
    UNSEEN,
    severity_rank,
    worst_first,
)
from inventory.selectors import containing
from scheduling.drift.types import Kind, Severity
from scheduling.models import Finding

_STATES = {
    "open": OPEN,
    "needing attention": NEEDS_ATTENTION,
    "unacknowledged": UNSEEN,
    "acknowledged": OPEN & Q(acknowledged_at__isnull=False),
    "closed": ~OPEN,
    "open or closed": Q(),
}


def _in_state(findings: Rows, state: str) -> Rows:
    return findings.filter(_STATES.get(state, Q(pk=0)))


FINDINGS = Listing(
    name="findings",
    everything=worst_first,
    search=lambda rows, q: rows.filter(containing(q, "summary", "gpus", "node__name", "note")),
    hint="UUID, job, image or node",
    filters=(
        Filter("state", _in_state, _STATES.keys, default="open"),
        equal("severity", "severity", lambda: list(Severity)),
        equal("kind", "kind", lambda: list(Kind)),
        equal("node", "node"),
    ),
    columns=(
        Column("Severity", severity_rank),
        Column("Kind", "kind"),
        Column("What was found"),
        Column("Node", "node", "optional"),
        Column("Opened", "pk", "optional"),
    ),
    rows=lambda ids: in_order(Finding.objects.defer("evidence", "next_step"), ids),
    exported=(
        *("id", "kind", "severity", "node_id", "allocation_id", "gpus", "summary", "opened_at"),
        *("closed_at", "acknowledged_at", "acknowledged_by", "note"),
    ),
)

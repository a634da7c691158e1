from django.db.models import Q

from gpuledger.dashboard.listing import Column, Listing, equal, in_order, one_of
from gpuledger.dashboard.selectors.findings import severity_rank, worst_first
from inventory.selectors import containing
from scheduling.models import Finding
from scheduling.status import NEEDS_ATTENTION, OPEN, UNACKNOWLEDGED
from scheduling.verification.rules.types import Kind, Severity

_STATES = {
    "open": OPEN,
    "needing attention": NEEDS_ATTENTION,
    "unacknowledged": UNACKNOWLEDGED,
    "acknowledged": OPEN & Q(acknowledged_at__isnull=False),
    "closed": ~OPEN,
    "open or closed": Q(),
}


FINDINGS = Listing(
    name="findings",
    everything=worst_first,
    search=lambda rows, q: rows.filter(containing(q, "summary", "gpus", "node__name", "note")),
    hint="UUID, job, image or node",
    filters=(
        one_of("state", _STATES, default="open"),
        equal("severity", "severity", choices=list(Severity)),
        equal("kind", "kind", choices=list(Kind)),
        equal("node", "node"),
        equal("allocation", "allocation"),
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
        *("closed_at", "acknowledged_at", "acknowledged_by", "note", "count"),
    ),
)

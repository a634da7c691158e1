from django.db.models import OuterRef, Subquery

from accounts.models import Team
from accounts.selectors import as_stored
from gpuledger.dashboard.listing import Column, Filter, Listing, Rows, equal, values_of
from gpuledger.dashboard.selectors.gpus import rows_for
from inventory.models import Gpu, GpuGroup
from inventory.models.gpus import CAPACITY
from inventory.selectors import search_gpus
from scheduling.models import Allocation, Holding
from scheduling.status import Status, gpu_status, has_status

COUNTED = "counted"  # the GPUs that the home page's totals include


def _of_holder(column: str) -> Subquery:
    live = Holding.objects.filter(gpu=OuterRef("pk"), live=True)
    return Subquery(live.values(f"allocation__job__{column}")[:1])


def _with_status(gpus: Rows, status: str) -> Rows:
    if status == COUNTED:
        return gpus.filter(CAPACITY)
    return gpus.filter(has_status(status))


def _of_team(gpus: Rows, team: str) -> Rows:
    theirs = Allocation.objects.filter(ended_at=None, job__team=as_stored(team))
    return gpus.filter(pk__in=Holding.objects.filter(allocation__in=theirs).values("gpu"))


GPUS = Listing(
    name="gpus",
    everything=lambda: Gpu.objects.order_by("node", "index", "uuid"),
    search=search_gpus,
    hint="UUID, serial, model or node",
    filters=(
        Filter("status", _with_status, [*sorted(Status), COUNTED]),
        equal("model", "model", menu=values_of(GpuGroup.objects.all(), "model")),
        Filter("team", _of_team, menu=values_of(Team.objects.all(), "name")),
        equal("node", "node"),
    ),
    columns=(
        Column("UUID", "uuid"),
        Column("Status", gpu_status),
        Column("Held by", lambda: _of_holder("name")),
        Column("Team", lambda: _of_holder("team"), "optional"),
        Column("Node", "node"),
        Column("Index", "index", "number optional"),
        Column("Model", "model", "optional"),
        Column("Utilisation", "", "optional"),
        Column("Memory", "memory_mib", "optional"),
    ),
    rows=rows_for,
    exported=(
        *("uuid", "status", "held_by", "team", "node", "slot", "model", "serial", "asset_tag"),
        *("utilisation", "memory_used_mib", "memory_mib"),
    ),
)

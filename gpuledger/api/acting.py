"""What gpuledger has asked of other schedulers."""

from collections.abc import Sequence
from typing import Annotated

from msgspec import Struct
from ninja import Router

from gpuledger.api.annotations import Time, about, one_of, says
from gpuledger.api.http import Error, Page, Reply, Request, page, reply
from gpuledger_common.errors import Invalid, NotFound
from inventory.selectors import get_node
from scheduling.models import acting as models
from scheduling.selectors import get_allocation, get_finding

router = Router(tags=["Watching"])


class SchedulerAction(Struct):
    id: str
    kind: Annotated[str, one_of(models.SchedulerAction.Kind)]
    state: Annotated[str, one_of(models.SchedulerAction.State)]
    scheduler: str
    cluster: Annotated[str, says("mirror:NAME, or slurm")]
    node: str
    gpus: Annotated[list[str], says("Empty if it is about the whole node")]
    allocation: str | None
    finding: str | None
    actor: str
    reason: str
    result: Annotated[str, says("While it waits: why its last try failed")]
    tries: int
    created_at: Time
    finished_at: Time | None


def actions(rows: Sequence[models.SchedulerAction]) -> list[SchedulerAction]:
    return [
        SchedulerAction(
            id=str(row.pk),
            kind=row.kind,
            state=row.state,
            scheduler=row.scheduler,
            cluster=row.cluster,
            node=row.node_id,
            gpus=row.gpus,
            allocation=row.allocation_id,
            finding=str(row.finding_id) if row.finding_id else None,
            actor=row.actor,
            reason=row.reason,
            result=row.result,
            tries=row.tries,
            created_at=row.created_at,
            finished_at=row.finished_at,
        )
        for row in rows
    ]


@router.get("/scheduler-actions")
@about(errors={404: Error})
def list_scheduler_actions(
    request: Request, node: str = "", allocation: str = "", finding: str = "", state: str = ""
) -> Reply[Page[SchedulerAction]]:
    """List what was asked of other schedulers, or would have been, with the results."""
    rows, states = models.SchedulerAction.objects.all(), models.SchedulerAction.State.values
    if state and state not in states:
        raise Invalid(f"An action's state is one of {', '.join(states)}.")
    rows = rows.filter(state=state) if state else rows
    rows = rows.filter(node=get_node(node)) if node else rows
    rows = rows.filter(allocation=get_allocation(allocation)) if allocation else rows
    rows = rows.filter(finding=get_finding(finding)) if finding else rows
    return page(request, rows, "id", actions)


@router.get("/scheduler-actions/{id}")
def show_scheduler_action(request: Request, id: str) -> Reply[SchedulerAction]:
    """Show one action, and its result."""
    is_id = id.isascii() and id.isdecimal() and len(id) <= 18
    if not (is_id and (row := models.SchedulerAction.objects.filter(pk=id).first())):
        raise NotFound("There is no such action.")
    return reply(actions([row])[0])

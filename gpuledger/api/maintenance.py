from typing import Annotated

from msgspec import Struct
from ninja import Router

from accounts.roles import Role
from gpuledger.api.annotations import Time, about, one_of, says
from gpuledger.api.http import Posted, Reply, Request, read_json, reply
from inventory.health import maintenance
from inventory.models import Agent, Node

router = Router(tags=["Nodes"])


class Window(Struct, forbid_unknown_fields=True):
    minutes: float
    reason: str = ""


class Maintenance(Struct):
    node: str
    state: Annotated[str, one_of(Node.State)]
    maintenance_until: Time | None
    maintenance_reason: str
    released: Annotated[bool, says("Its agent has said that it let go of NVML")]
    poll_error: str | None


@router.post("/nodes/{name}/maintenance")
@about(needs=Role.OPERATOR)
def start_maintenance(request: Posted[Window], name: str) -> Reply[Maintenance]:
    """Start maintenance, or set a new end.

    Nothing is placed on the node, and its agent lets go of NVML.
    """
    window = read_json(request, Window)
    return _outcome(
        maintenance.start_maintenance(
            name=name, minutes=window.minutes, reason=window.reason, actor=request.auth
        )
    )


@router.delete("/nodes/{name}/maintenance")
@about(needs=Role.OPERATOR)
def end_maintenance(request: Request, name: str, reason: str = "") -> Reply[Maintenance]:
    """End maintenance."""
    return _outcome(maintenance.end_maintenance(name=name, reason=reason, actor=request.auth))


def _outcome(node: Node) -> Reply[Maintenance]:
    error = Agent.objects.filter(node=node).values_list("error", flat=True).first()
    return reply(
        Maintenance(
            node=node.name,
            state=node.current_state,
            maintenance_until=node.maintenance_until,
            maintenance_reason=node.maintenance_reason,
            released=node.maintenance_until is not None and error == "",
            poll_error=error or None,
        )
    )

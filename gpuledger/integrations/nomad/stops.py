"""Stops or restarts one Nomad allocation, by its ID. Each is safe to repeat."""

from http import HTTPStatus

import msgspec

from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad.client import Client, connect, segment
from scheduling.acting.clusters import Memo, Refused
from scheduling.models.acting import SchedulerAction

_STOP = Mirror.Right.STOP
_EARLIER_RESTART = "earlier_restart"
_RESTART_ASKED = "Restart Signaled"
_ENDED = ("complete", "failed", "lost")


class _Event(msgspec.Struct, rename="pascal"):
    type: str
    time: int


class _Task(msgspec.Struct, rename="pascal"):
    state: str
    events: list[_Event] | None = None


class _Allocation(msgspec.Struct, rename="pascal"):
    node_id: str = msgspec.field(name="NodeID")
    desired_status: str
    client_status: str
    task_states: dict[str, _Task] | None = None

    @property
    def is_live(self) -> bool:
        return self.desired_status == "run" and self.client_status not in _ENDED

    @property
    def tasks(self) -> list[_Task]:
        return list((self.task_states or {}).values())

    @property
    def last_restart(self) -> int:
        """When a restart was last asked for. A count would rise only once the task has exited."""
        events = (each for task in self.tasks for each in task.events or ())
        return max((each.time for each in events if each.type == _RESTART_ASKED), default=0)


def stop(mirror: Mirror, action: SchedulerAction, memo: Memo) -> str:
    id, namespace = action.parameters["id"], action.parameters["namespace"]
    with connect(endpoint_of(mirror), memo.save) as client:
        if not _live_allocation(client, mirror, action):
            return f"Allocation {id} has stopped in Nomad."
        path = f"/v1/allocation/{segment(id)}/stop"
        client.accepted(client.write(_STOP, "POST", path, namespace=namespace), _STOP)
    return f"Nomad is stopping allocation {id}."


def restart(mirror: Mirror, action: SchedulerAction, memo: Memo) -> str:
    id, namespace = action.parameters["id"], action.parameters["namespace"]
    # The memo is saved before each request, so a later try can tell that this one took effect.
    with connect(endpoint_of(mirror), memo.save) as client:
        if not (allocation := _live_allocation(client, mirror, action)):
            raise Refused(f"Allocation {id} has stopped in Nomad, so it cannot be restarted.")
        if allocation.last_restart > memo.setdefault(_EARLIER_RESTART, allocation.last_restart):
            return f"Nomad has begun to restart allocation {id}, on the same GPUs."
        if not any(task.state == "running" for task in allocation.tasks):
            raise Refused(f"Allocation {id} has no running task to restart.")
        path = f"/v1/client/allocation/{segment(id)}/restart"
        client.accepted(client.write(_STOP, "POST", path, {}, namespace=namespace), _STOP)
    return f"Nomad has restarted allocation {id}, on the same GPUs."


def _live_allocation(client: Client, mirror: Mirror, action: SchedulerAction) -> _Allocation | None:
    id, namespace = action.parameters["id"], action.parameters["namespace"]
    response = client.get(f"/v1/allocation/{segment(id)}", namespace=namespace)
    if response.status == HTTPStatus.NOT_FOUND and response.raft_index:  # not a proxy's 404
        return None
    try:
        allocation = msgspec.json.decode(client.checked(response).body, type=_Allocation)
    except (msgspec.MsgspecError, UnicodeError):
        raise client.error("did not answer with an allocation. Check the URL") from None
    if not allocation.is_live:
        return None
    # The ID may have come from the node's agent, which must not choose another node's work.
    if not mirror.nodes.filter(node=action.node_id, remote_id=allocation.node_id).exists():
        raise Refused(f"In Nomad, allocation {id} is not on {action.node_id}.")
    return allocation

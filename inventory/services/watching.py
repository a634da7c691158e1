"""Who hands out a node's GPUs: what its agent found, and an operator's word over that."""

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_agent.observation import SCHEDULERS
from gpuledger_common.errors import Invalid
from inventory.events import NodeEvent
from inventory.models import Node
from inventory.models.nodes import NOT_WATCHED
from inventory.selectors import get_node
from inventory.signals import nodes_changed

OVERRIDES = (*SCHEDULERS, NOT_WATCHED)


@trail.writing()
def set_override(*, name: str, override: str, reason: str = "", actor: Actor) -> None:
    """With an empty override, the node is again whatever its agent or a mirror finds."""
    actor.require(Role.OPERATOR)
    if override and override not in OVERRIDES:
        raise Invalid(f"An override is one of {', '.join(OVERRIDES)}, or empty to remove it.")
    reason = trail.checked_reason(reason)
    if _change(get_node(name), "watch_override", override, actor.name, reason):
        nodes_changed.send(Node, names=[name])


def note_scheduler(node: Node, scheduler: str) -> bool:
    """Inside a poll's write. Returns whether that is news."""
    return _change(node, "scheduler", scheduler, trail.SYSTEM, "")


def _change(node: Node, field: str, value: str, actor: str, reason: str) -> bool:
    before = {field: getattr(node, field), "watched_by": node.watched_by}
    if before[field] == value:
        return False
    setattr(node, field, value)
    node.save(update_fields=[field])
    now = f"is watched: {node.watched_by} hands out its GPUs"
    trail.record(
        NodeEvent.WATCH_CHANGED,
        f"{node} {now if node.watched_by else 'is not watched'}",
        actor=actor,
        node=node.name,
        before=before,
        after={field: value, "watched_by": node.watched_by},
        reason=reason,
    )
    return True

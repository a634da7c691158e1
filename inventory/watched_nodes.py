"""Watched nodes, whose GPUs another scheduler hands out, and the advice that operators get."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_agent.observation import KUBERNETES, NOMAD, SCHEDULERS, SLURM, Watch
from gpuledger_common import bulk
from gpuledger_common.errors import Invalid
from inventory.events import NodeEvent
from inventory.models import Gpu, LastObservation, Node
from inventory.models.nodes import NOT_WATCHED
from inventory.selectors import get_node
from inventory.signals import nodes_changed

OVERRIDES = (*SCHEDULERS, NOT_WATCHED)


TITLES = {NOMAD: "Nomad", KUBERNETES: "Kubernetes", SLURM: "Slurm"}
MAX_SLURM_REASON = 200


@dataclass(frozen=True)
class CordonAdvice:
    text: str
    command: str  # for a POSIX shell


@dataclass(frozen=True)
class Watching:
    error: str = ""  # why some or all of its scheduler's assignments are unknown
    advice: CordonAdvice | None = None  # while the node or a GPU of it is cordoned


@trail.write_transaction()
def set_override(*, name: str, override: str, reason: str = "", actor: Actor) -> None:
    """An empty override restores the scheduler that the node's agent or a mirror has found."""
    actor.require(Role.OPERATOR)
    if override and override not in OVERRIDES:
        raise Invalid(f"An override is one of {', '.join(OVERRIDES)}, or empty to remove it.")
    reason = trail.checked_reason(reason)
    if _change(get_node(name), "watch_override", override, actor.name, reason):
        nodes_changed.send(Node, names=[name])


@trail.requires_write
def note_scheduler(node: Node, scheduler: str) -> bool:
    """Stores the scheduler that was found on the node, and returns whether that was a change."""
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


def watching_of(nodes: Sequence[Node]) -> dict[str, Watching]:
    """The error and advice for each of these nodes that is watched, by the node's name."""
    watched = {node.name: node for node in nodes if node.watched_by}
    observed = bulk.filter_in(LastObservation.objects.all(), "node", list(watched))
    watches = {
        row.node_id: watch
        for row in observed
        for watch in row.observation.watches
        if watch.scheduler == watched[row.node_id].watched_by
    }
    cordoned = Gpu.objects.filter(cordoned=True, present=True).order_by("uuid")
    reasons = dict(
        bulk.filter_in(cordoned.values_list("node", "cordon_reason"), "node", list(watched))
    )
    reasons |= {name: node.cordon_reason for name, node in watched.items() if node.cordoned}
    return {
        name: _watching(node, watches.get(name), reasons.get(name))
        for name, node in watched.items()
    }


def _watching(node: Node, watch: Watch | None, reason: str | None) -> Watching:
    is_mirrored = node.mirror and node.watched_by == NOMAD
    error = watch.error if watch and not is_mirrored else ""
    if reason is None:
        return Watching(error)
    its_name = (watch and watch.node_name) or node.name
    return Watching(error, cordon_advice(node.watched_by, its_name, reason))


def cordon_advice(scheduler: str, node_name: str, reason: str) -> CordonAdvice:
    """`node_name` is what that scheduler calls the node."""
    # Pasted into a terminal, a control character acts even between quotes.
    name, reason = (
        "".join(each if each.isprintable() else " " for each in text).strip()
        for text in (node_name, reason)
    )
    reason = reason[:MAX_SLURM_REASON] or "cordoned in gpuledger"
    effect, command = {
        NOMAD: (
            "moves its work. Run it on the node",
            ["nomad", "node", "drain", "-enable", "-self"],
        ),
        KUBERNETES: ("evicts its pods", ["kubectl", "drain", "--ignore-daemonsets", "--", name]),
        SLURM: (
            "lets its jobs finish",
            ["scontrol", "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}"],
        ),
    }[scheduler]
    return CordonAdvice(
        f"The cordon is advisory: {TITLES[scheduler]} hands out these GPUs and does not know of "
        f"it. This command drains the whole node there, which {effect}.",
        shlex.join(command),
    )

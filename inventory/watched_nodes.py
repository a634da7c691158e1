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
NOMAD_SELF = "-self"  # in place of a node's id, in a command that is run on the node
MAX_SLURM_REASON = 200


@dataclass(frozen=True)
class CordonAdvice:
    text: str
    command: str  # for a POSIX shell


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


def watches_of(nodes: Sequence[Node]) -> dict[str, Watch]:
    """By the node's name, what its agent last read of the scheduler that watches it."""
    schedulers = {node.name: node.watched_by for node in nodes}
    return {
        row.node_id: watch
        for row in bulk.filter_in(LastObservation.objects.all(), "node", schedulers)
        for watch in row.observation.watches
        if watch.scheduler == schedulers[row.node_id]
    }


def cordon_reasons(nodes: Sequence[Node]) -> dict[str, str]:
    """For each node with a cordon on it or on a GPU of it, one such cordon's reason."""
    cordoned = Gpu.objects.filter(cordoned=True, present=True).order_by("uuid")
    rows = cordoned.values_list("node", "cordon_reason")
    reasons = dict(bulk.filter_in(rows, "node", [node.name for node in nodes]))
    return reasons | {node.name: node.cordon_reason for node in nodes if node.cordoned}


def cordon_advice(scheduler: str, node_name: str, reason: str) -> CordonAdvice:
    """`node_name` is what that scheduler calls the node."""
    evict = ["kubectl", "drain", "--ignore-daemonsets", "--", _plain(node_name)]
    effect, command = {
        NOMAD: ("moves its work. Run it on the node", "nomad node drain -enable -self"),
        KUBERNETES: ("evicts its pods", shlex.join(evict)),
        SLURM: ("lets its jobs finish", take_out_command(SLURM, node_name, reason)),
    }[scheduler]
    return CordonAdvice(
        f"The cordon is advisory: {TITLES[scheduler]} hands out these GPUs and does not know of "
        f"it. This command drains the whole node there, which {effect}.",
        command,
    )


def take_out_command(scheduler: str, node_name: str, reason: str) -> str:
    """Keeps new work off a node, and lets what runs there carry on. Nomad names a node by id."""
    name, reason = _plain(node_name), _plain(reason)[:MAX_SLURM_REASON] or "cordoned in gpuledger"
    commands = {
        NOMAD: ["nomad", "node", "eligibility", "-disable", name],
        KUBERNETES: ["kubectl", "cordon", _operand(name)],
        SLURM: ["scontrol", "update", f"NodeName={name}", "State=DRAIN", f"Reason={reason}"],
    }
    return shlex.join(commands[scheduler])


def give_back_command(scheduler: str, node_name: str) -> str:
    name = _plain(node_name)
    commands = {
        NOMAD: ["nomad", "node", "eligibility", "-enable", name],
        KUBERNETES: ["kubectl", "uncordon", _operand(name)],
        SLURM: ["scontrol", "update", f"NodeName={name}", "State=RESUME"],
    }
    return shlex.join(commands[scheduler])


def _plain(text: str) -> str:
    """Pasted into a terminal, a control character acts even between quotes."""
    return "".join(each if each.isprintable() else " " for each in text).strip()


def _operand(name: str) -> str:
    """No name in Kubernetes starts with a dash, and one that did would pass for an option."""
    return name.lstrip("-")

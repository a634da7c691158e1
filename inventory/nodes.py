"""Declaring, editing and retiring nodes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from hashlib import sha256
from typing import Any, NamedTuple

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_agent import wire
from gpuledger_common import bulk
from gpuledger_common.errors import Conflict
from inventory import ingest, local_users
from inventory.events import NodeEvent
from inventory.health import degradation
from inventory.models import Agent, Gpu, LastFingerprint, LastObservation, Node, Telemetry
from inventory.readers.assumed import with_stated, with_unified_memory
from inventory.readers.validation import check_fingerprint, check_labels
from inventory.selectors import get_node, stored_spellings
from inventory.signals import nodes_changed

NEW_AT_ONCE = 200
LABEL_FIELDS = ("datacenter", "pool", "node_class", "meta")
_RESET_FIELDS = (
    *("scheduler", "watch_override", "cordoned", "cordon_reason"),
    *("maintenance_until", "maintenance_reason", "fabric_error"),
)


class GpuChange(NamedTuple):
    node: str
    removed: list[wire.Gpu]
    added: list[wire.Gpu]
    kept: int


class Replacement(Conflict):
    """A declaration that would change which GPUs a node has, and that nobody has confirmed."""

    def __init__(self, changes: list[GpuChange]) -> None:
        self.changes = changes
        self.removed = [gpu.uuid for change in changes for gpu in change.removed]
        uuids = [(each.node, [gpu.uuid for gpu in each.removed + each.added]) for each in changes]
        self.key = sha256(repr(uuids).encode()).hexdigest()
        super().__init__("This would change which GPUs are declared.")


@trail.write_transaction()
def declare_nodes(
    *, descriptions: Sequence[wire.NodeDescription], actor: Actor, confirmed: str | None = None
) -> list[Node]:
    """Declares all of these nodes or none, replacing what was declared under their names.

    Unless `confirmed` is None, removing a GPU or adding a card to a node that has some raises a
    `Replacement`, whose key confirms it.
    """
    actor.require(Role.OPERATOR)
    stored = Node.objects.with_fingerprints().in_bulk([each.name for each in descriptions])
    _refuse_conflicts(descriptions, stored)
    _refuse_lookalikes([each.name for each in descriptions if each.name not in stored])
    if confirmed is not None:
        _refuse_unconfirmed(descriptions, stored, confirmed)
    start_afresh(list(stored.values()), actor=actor.name)
    nodes: list[Node] = []
    changed: dict[Node, wire.Fingerprint] = {}
    for description in descriptions:
        node = stored.get(description.name) or Node.new(description.name, trail.now())
        nodes.append(node)
        if _declare(node, description, actor):
            changed[node] = description.fingerprint
    bulk.insert([node for node in changed if node.name not in stored])
    revised = [node for node in changed if node.name in stored]
    bulk.update(revised, ["source", "state", *LABEL_FIELDS])
    # Chunks save memory. Existing nodes go in one chunk, since a GPU may move between two of them.
    size = len(changed) if revised else NEW_AT_ONCE
    affected: set[str] = set()
    for part in bulk.chunks(list(changed.items()), size):
        affected |= ingest.apply_fingerprints(dict(part), actor=actor.name)
    for node in revised:
        degradation.restate_fabric(node)
    nodes_changed.send(Node, names=sorted(affected))
    return nodes


def _refuse_conflicts(
    descriptions: Sequence[wire.NodeDescription], stored: dict[str, Node]
) -> None:
    for node in stored.values():
        if node.source != Node.Source.DECLARED and node.state != Node.State.RETIRED:
            raise Conflict(f"{node} is described by its {node.source}. Retire it to declare it.")
    fingerprints = {each.name: each.fingerprint for each in descriptions}
    for uuid, owner in ingest.owners_elsewhere(fingerprints).items():
        raise Conflict(
            f"{uuid} is present on {owner}. Retire that node, or take the GPU off it, first."
        )


def _refuse_unconfirmed(
    descriptions: Sequence[wire.NodeDescription], stored: dict[str, Node], confirmed: str
) -> None:
    changes = []
    for each in descriptions:
        known = stored[each.name].fingerprint if each.name in stored else None
        before = {gpu.uuid: gpu for gpu in known.gpus} if known else {}
        after = {gpu.uuid: gpu for gpu in each.fingerprint.gpus}
        removed = [gpu for uuid, gpu in before.items() if uuid not in after]
        added = [gpu for uuid, gpu in after.items() if uuid not in before]
        # Part of another machine's output removes nothing, and only adds its cards.
        if removed or (before and any(not gpu.parent for gpu in added)):
            changes.append(GpuChange(each.name, removed, added, len(before) - len(removed)))
    if changes and (replacement := Replacement(changes)).key != confirmed:
        raise replacement


def _refuse_lookalikes(new: Sequence[str]) -> None:
    stored = stored_spellings(new)
    first: dict[str, str] = {}
    for name in new:
        if (other := stored.get(name) or first.setdefault(name.lower(), name)) != name:
            raise Conflict(
                f"The names {name} and {other} differ only in case. Write {other} if that node "
                "is meant, or else choose another name."
            )


def start_afresh(nodes: Sequence[Node], *, actor: str) -> None:
    """Resets the settings and observations of any retired node whose name is being reused.

    The node's history stays. So do faults, cordons and notes on cards, which belong to the card.
    """
    retired = [node for node in nodes if node.state == Node.State.RETIRED]
    defaults = _settings_of(Node()) if retired else {}
    for node in retired:
        before, after = trail.differences(_settings_of(node), defaults)
        if after:
            summary = f"{node} was retired, and starts afresh"
            trail.record(
                NodeEvent.CHANGED, summary, actor=actor, node=node.name, before=before, after=after
            )
        for name in after:
            setattr(node, name, after[name])
        node.observed_at = node.fingerprint = None
    for some in bulk.chunks([node.name for node in retired]):
        Node.objects.filter(name__in=some).update(observed_at=None, **defaults)
        for model in LastFingerprint, LastObservation, Telemetry:
            model.objects.filter(node__in=some).delete()
        Gpu.objects.filter(node__in=some, present=False).update(written_off=True)


def _settings_of(node: Node) -> dict[str, object]:
    return {name: getattr(node, name) for name in _RESET_FIELDS}


def _declare(node: Node, description: wire.NodeDescription, actor: Actor) -> bool:
    is_live = node.state == Node.State.READY
    if is_live and (node.labels, node.fingerprint) == (description.labels, description.fingerprint):
        return False
    before, after = trail.differences(
        asdict(node.labels) if is_live else {}, asdict(description.labels)
    )
    trail.record(
        NodeEvent.DECLARED,
        f"{node} was declared{' again' if node.state else ''}",
        actor=actor.name,
        node=node.name,
        before=before if is_live else None,
        after=after,
    )
    node.source, node.state = Node.Source.DECLARED, Node.State.READY
    set_labels(node, description.labels)
    return True


def set_labels(node: Node, labels: wire.Labels) -> None:
    for name in LABEL_FIELDS:
        setattr(node, name, getattr(labels, name))


@trail.write_transaction()
def label_node(*, name: str, labels: wire.Labels, actor: Actor) -> None:
    actor.require(Role.OPERATOR)
    check_labels(labels)
    node = get_node(name)
    before, after = trail.differences(asdict(node.labels), asdict(labels))
    if after:
        set_labels(node, labels)
        node.save(update_fields=LABEL_FIELDS)
        summary = f"{node} was edited: {trail.in_words(before, after)}"
        trail.record(
            NodeEvent.EDITED, summary, actor=actor.name, node=name, before=before, after=after
        )
        nodes_changed.send(Node, names=[name])


@trail.write_transaction()
def describe_host(*, name: str, stated: Mapping[str, Any], actor: Actor) -> Node:
    """Sets some of a declared node's `HOST_FIELDS`, which are then no longer assumed."""
    actor.require(Role.OPERATOR)
    node = get_node(name)
    if not (node.is_declared and (known := ingest.as_reported(node))):
        what = "retired" if node.state == Node.State.RETIRED else f"described by its {node.source}"
        raise Conflict(f"{node} is {what}, so its host cannot be edited.")
    edited = replace(known, host=with_stated(known.host, stated))
    edited = with_unified_memory(edited, former_mib=known.host.memory_mib)
    check_fingerprint(edited)
    if edited != known:
        ingest.apply_fingerprints({node: edited}, actor=actor.name)
        nodes_changed.send(Node, names=[name])
    return node


@trail.write_transaction()
def retire_node(*, name: str, reason: str = "", actor: Actor) -> Node:
    """Marks the node's GPUs absent, stops trusting its agent's certificate and frees its name."""
    actor.require(Role.OPERATOR)
    node = get_node(name)
    if node.state == Node.State.RETIRED:
        return node
    trail.record(
        NodeEvent.RETIRED,
        f"{node} was retired",
        actor=actor.name,
        node=name,
        before={"state": node.state},
        after={"state": Node.State.RETIRED},
        reason=trail.checked_reason(reason),
    )
    local_users.distrust(node, "It was retired.", actor.name)
    node.state, node.fresh_until = Node.State.RETIRED, None
    node.mirror = node.mirror_kind = ""
    node.save(update_fields=["state", "fresh_until", "mirror", "mirror_kind"])
    if node.fingerprint:
        emptied = replace(node.fingerprint, gpus=(), unreadable=())
        ingest.apply_fingerprints({node: emptied}, actor=actor.name)
    Agent.objects.filter(node=node).delete()
    nodes_changed.send(Node, names=[name])
    return node

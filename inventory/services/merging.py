"""A machine that a mirror knew first, and whose agent joined under another name, is one node."""

from collections.abc import Mapping, Set
from dataclasses import replace

from django.dispatch import Signal

from audit import trail
from gpuledger_agent import wire
from inventory.events import NodeEvent
from inventory.models import Node
from inventory.services import ingest

# Sent with the names `old` and `new`, inside the transaction and ahead of its `nodes_changed`.
nodes_merged = Signal()


def uuids_of(fingerprint: wire.Fingerprint | None) -> set[str]:
    return {gpu.uuid for gpu in fingerprint.gpus} if fingerprint else set()


def is_same_machine(ours: Set[str], theirs: Set[str]) -> bool:
    """Either side may leave out cards, but one that moved does not make two machines one."""
    return 2 * len(ours & theirs) > min(len(ours), len(theirs))


def absorb_mirrored(
    node: Node, fingerprint: wire.Fingerprint, owners: Mapping[str, str]
) -> dict[str, str]:
    """Takes the owners elsewhere of an agent's GPUs, and returns those that are other machines.

    The caller then applies the fingerprint, which moves the GPUs.
    """
    merged = set()
    for other in Node.objects.filter(name__in=set(owners.values()), source=Node.Source.NOMAD):
        is_same = is_same_machine(uuids_of(fingerprint), uuids_of(other.fingerprint))
        if is_same and node.mirror in ("", other.mirror):
            _merge(other, node, owners)
            merged.add(other.name)
    return {uuid: owner for uuid, owner in owners.items() if owner not in merged}


def _merge(old: Node, new: Node, claimed: Mapping[str, str]) -> None:
    actor = f"agent:{new}"
    summary = f"{old}, of the mirror {old.mirror}, has the same GPUs as {new} and is now that node"
    for node in old, new:
        trail.record(NodeEvent.MERGED, summary, actor=actor, node=node.name)
    new.mirror, old.mirror = old.mirror, ""
    old.state, old.fresh_until = Node.State.RETIRED, None
    new.save(update_fields=["mirror"])
    if old.fingerprint:
        # Only the cards that the agent does not have go missing.
        old.fingerprint = ingest.without(old.fingerprint, claimed)
        ingest.apply_fingerprints({old: replace(old.fingerprint, gpus=())}, actor=actor)
    old.save(update_fields=["mirror", "state", "fresh_until"])
    nodes_merged.send(Node, old=old.name, new=new.name)

"""Two nodes that report one GPU: the GPU moved, a node is a clone, or they are one machine."""

from collections.abc import Mapping, Set
from dataclasses import replace

from django.dispatch import Signal

from audit import trail
from gpuledger_agent import wire
from inventory import ingest
from inventory.events import NodeEvent
from inventory.models import Agent, Gpu, Node

# Sent with the names `old` and `new`, inside the transaction and ahead of its `nodes_changed`.
nodes_merged = Signal()


# The agents whose polls are being applied together. These objects are newer than their rows.
BatchAgents = Mapping[str, Agent]


def settle(
    agent: Agent, reported: wire.Fingerprint, agents: BatchAgents
) -> dict[Node, wire.Fingerprint]:
    """The fingerprints to apply: this node's, and those of the nodes that lose GPUs to it."""
    node = agent.node
    owners = absorb_mirrored(node, reported, ingest.owners_elsewhere({node.name: reported}))
    rivals = _rivals(owners, agents)
    moved = _given_up(agent, owners, rivals)
    contested = {uuid: owner for uuid, owner in owners.items() if uuid not in moved}
    Gpu.objects.filter(uuid__in=contested.keys() - agent.contested.keys()).update(
        contested_at=trail.now()
    )
    agent.contested = contested
    fingerprints = {node: ingest.without(reported, contested)}
    for name in sorted({owners[uuid] for uuid in moved}):
        rival = rivals[name]
        rival.reply_digest = ""  # If the rival comes back, its whole reply must be read again.
        rival.save(update_fields=["reply_digest"])
        _note_loss(rival.node, node, sorted(uuid for uuid in moved if owners[uuid] == name))
        if left := ingest.as_reported(rival.node):
            fingerprints[rival.node] = ingest.without(left, moved)
    return fingerprints


def _note_loss(donor: Node, taker: Node, uuids: list[str]) -> None:
    state = "in maintenance" if donor.maintenance_until else "not answering"
    summary = f"{donor} is {state}, and {taker} now has {len(uuids)} of its GPUs"
    trail.record(NodeEvent.CHANGED, summary, actor=f"agent:{taker}", node=donor.name, gpus=uuids)


def may_have_ended(agent: Agent, agents: BatchAgents) -> bool:
    """Whether any GPU that this node was refused in a conflict may be its own now."""
    if not agent.contested:
        return False
    owners = ingest.owners(agent.contested)
    return owners != agent.contested or bool(_given_up(agent, owners, _rivals(owners, agents)))


def _rivals(owners: Mapping[str, str], agents: BatchAgents) -> dict[str, Agent]:
    stored = Agent.objects.select_related("node").in_bulk(set(owners.values()))
    return {name: agents.get(name, agent) for name, agent in stored.items()}


def _given_up(agent: Agent, owners: Mapping[str, str], rivals: Mapping[str, Agent]) -> set[str]:
    down = {name for name, each in rivals.items() if each.node.current_state == Node.State.STALE}
    candidates = Gpu.objects.filter(uuid__in=[uuid for uuid in owners if owners[uuid] in down])
    given_up = set()
    for uuid, contested_at in candidates.values_list("uuid", "contested_at"):
        # A GPU that both nodes reported at the same time did not move, even if one is now down.
        read_at = rivals[owners[uuid]].read_at
        if not (uuid in agent.contested and read_at and contested_at and read_at > contested_at):
            given_up.add(uuid)
    return given_up


def uuids_of(fingerprint: wire.Fingerprint | None) -> set[str]:
    return {gpu.uuid for gpu in fingerprint.gpus} if fingerprint else set()


def is_same_machine(ours: Set[str], theirs: Set[str]) -> bool:
    """Compares by majority, since either side may omit cards and a single card may have moved."""
    return 2 * len(ours & theirs) > min(len(ours), len(theirs))


def absorb_mirrored(
    node: Node, fingerprint: wire.Fingerprint, owners: Mapping[str, str]
) -> dict[str, str]:
    """Merges into an agent's node any mirrored node that is the same machine.

    `owners` maps the agent's GPUs to the other nodes that have them. The result keeps only the
    owners that are different machines. The caller then applies the fingerprint, which moves the
    GPUs.
    """
    merged = set()
    others = Node.objects.filter(name__in=set(owners.values()), source__in=Node.MIRROR_SOURCES)
    for other in others:
        is_same = is_same_machine(uuids_of(fingerprint), uuids_of(other.fingerprint))
        if is_same and node.mirror in ("", other.mirror):
            _merge(other, node, owners)
            merged.add(other.name)
    return {uuid: owner for uuid, owner in owners.items() if owner not in merged}


def _merge(old: Node, new: Node, reported: Mapping[str, str]) -> None:
    actor = f"agent:{new}"
    summary = f"{old}, of the mirror {old.mirror}, has the same GPUs as {new} and is now that node"
    for node in old, new:
        trail.record(NodeEvent.MERGED, summary, actor=actor, node=node.name)
    new.mirror, old.mirror = old.mirror, ""
    new.mirror_kind, old.mirror_kind = old.mirror_kind, ""
    old.state, old.fresh_until = Node.State.RETIRED, None
    new.save(update_fields=["mirror", "mirror_kind"])
    if old.fingerprint:
        # Only the cards that the agent does not have go missing.
        old.fingerprint = ingest.without(old.fingerprint, reported)
        ingest.apply_fingerprints({old: replace(old.fingerprint, gpus=())}, actor=actor)
    old.save(update_fields=["mirror", "mirror_kind", "state", "fresh_until"])
    nodes_merged.send(Node, old=old.name, new=new.name)

"""Which node has a GPU that two of them report: it has moved, or one machine is a clone."""

from collections.abc import Mapping

from audit import trail
from gpuledger_agent import wire
from inventory.events import NodeEvent
from inventory.models import Agent, Gpu, Node
from inventory.services import ingest, merging

# The agents whose polls are being applied together. They are newer than their rows.
Batch = Mapping[str, Agent]


def may_have_ended(agent: Agent, batch: Batch) -> bool:
    """Whether any GPU that this node was refused might be its own now."""
    if not agent.contested:
        return False
    owners = ingest.owners(agent.contested)
    return owners != agent.contested or bool(_given_up(agent, owners, _rivals(owners, batch)))


def settle(agent: Agent, claimed: wire.Fingerprint, batch: Batch) -> dict[Node, wire.Fingerprint]:
    """The fingerprints to apply: this node's, and those of the nodes that lose GPUs to it."""
    node = agent.node
    owners = merging.absorb_mirrored(node, claimed, ingest.owners_elsewhere({node.name: claimed}))
    rivals = _rivals(owners, batch)
    moved = _given_up(agent, owners, rivals)
    contested = {uuid: owner for uuid, owner in owners.items() if uuid not in moved}
    Gpu.objects.filter(uuid__in=contested.keys() - agent.contested.keys()).update(
        contested_at=trail.now()
    )
    agent.contested = contested
    fingerprints = {node: ingest.without(claimed, contested)}
    for name in sorted({owners[uuid] for uuid in moved}):
        rival = rivals[name]
        rival.reply_digest = ""  # if it comes back with them, that is news
        rival.save(update_fields=["reply_digest"])
        summary = f"{name} is down, and {node} has GPUs that it had"
        trail.record(NodeEvent.CHANGED, summary, actor=f"agent:{node}", node=name)
        if left := ingest.as_reported(rival.node):
            fingerprints[rival.node] = ingest.without(left, moved)
    return fingerprints


def _rivals(owners: Mapping[str, str], batch: Batch) -> dict[str, Agent]:
    stored = Agent.objects.select_related("node").in_bulk(set(owners.values()))
    return {name: batch.get(name, agent) for name, agent in stored.items()}


def _given_up(agent: Agent, owners: Mapping[str, str], rivals: Mapping[str, Agent]) -> set[str]:
    down = {name for name, each in rivals.items() if each.node.current_state == Node.State.STALE}
    candidates = Gpu.objects.filter(uuid__in=[uuid for uuid in owners if owners[uuid] in down])
    given_up = set()
    for uuid, contested_at in candidates.values_list("uuid", "contested_at"):
        # If both have reported it at the same time, it did not move, and an outage proves nothing.
        read_at = rivals[owners[uuid]].read_at
        if not (uuid in agent.contested and read_at and contested_at and read_at > contested_at):
            given_up.add(uuid)
    return given_up

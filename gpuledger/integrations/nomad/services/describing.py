"""The labels, GPUs and state of nodes that only a mirror describes."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace

from django.db.models import QuerySet

from audit import trail
from gpuledger.integrations.nomad.models import FRESH_FOR, Mirror, MirroredNode
from gpuledger_agent.wire import Fingerprint, Labels
from gpuledger_common import bulk
from inventory import ingest
from inventory.events import NodeEvent
from inventory.models import Node
from inventory.nodes import LABEL_FIELDS, set_labels
from inventory.signals import nodes_changed

DOWN = "Nomad does not say that it is ready."


def describe_nodes(mirror: Mirror, names: Collection[str]) -> set[str]:
    """Returns the names of the nodes that changed."""
    nodes = _described_by(mirror).in_bulk(names)
    speakers = _speakers(mirror, nodes)
    relabelled = [
        nodes[name]
        for name, rows in speakers.items()
        if _relabel(nodes[name], rows[0].description.labels, mirror)
    ]
    bulk.update(relabelled, LABEL_FIELDS)
    wanted = _fingerprints(mirror, nodes, speakers)
    changed = {node: each for node, each in wanted.items() if each != ingest.as_reported(node)}
    for node in changed:
        if node.fingerprint:  # some of what can differ has no event of its own
            summary = f"Nomad has a new fingerprint of {node}"
            trail.record(NodeEvent.FINGERPRINTED, summary, actor=mirror.actor, node=node.name)
    affected = ingest.apply_fingerprints(changed, actor=mirror.actor)
    return affected | {node.name for node in relabelled}


def _described_by(mirror: Mirror) -> QuerySet[Node]:
    live = Node.objects.with_fingerprints().exclude(state=Node.State.RETIRED)
    return live.filter(mirror=mirror.name, source=Node.Source.NOMAD)


def _speakers(mirror: Mirror, names: Collection[str]) -> dict[str, list[MirroredNode]]:
    """A machine can be in Nomad twice, as after its data folder is wiped. Those that are up speak
    for it, or else the newest."""
    speakers = defaultdict[str, list[MirroredNode]](list)
    for row in bulk.among(mirror.nodes.order_by("-is_up", "-modify_index"), "node", names):
        if row.node_id and (row.is_up or row.node_id not in speakers):
            speakers[row.node_id].append(row)
    return speakers


def _relabel(node: Node, labels: Labels, mirror: Mirror) -> bool:
    if node.labels == labels:
        return False
    before, after = trail.differences(asdict(node.labels), asdict(labels))
    set_labels(node, labels)
    summary = f"{node} was edited in Nomad: {', '.join(after)}"
    trail.record(
        NodeEvent.EDITED, summary, actor=mirror.actor, node=node.name, before=before, after=after
    )
    return True


def _fingerprints(
    mirror: Mirror, nodes: dict[str, Node], speakers: dict[str, list[MirroredNode]]
) -> dict[Node, Fingerprint]:
    """Less the GPUs that are on other nodes. One that is down gives way to one that is up."""
    homes = ingest.owners({u for rows in speakers.values() for row in rows for u in row.uuids})
    down = _described_by(mirror).exclude(name__in=_up(mirror)).in_bulk(set(homes.values()))
    wanted: dict[Node, Fingerprint] = {}
    for name, rows in speakers.items():
        fingerprint, speaker = _union(rows), rows[0]
        for gpu in fingerprint.gpus:
            home = homes.setdefault(gpu.uuid, name)
            loser = down.get(home) if speaker.is_up else None
            if loser and (had := wanted.get(loser) or ingest.as_reported(loser)):
                homes[gpu.uuid], wanted[loser] = name, ingest.without(had, {gpu.uuid})
        taken = {gpu.uuid: homes[gpu.uuid] for gpu in fingerprint.gpus if homes[gpu.uuid] != name}
        wanted[nodes[name]] = ingest.without(fingerprint, taken)
        if taken and speaker.is_up:
            uuid, home = next(iter(taken.items()))
            speaker.warning = f"Nomad lists {uuid} on {name}, but it is present on {home}."
            speaker.save(update_fields=["warning"])
    return wanted


def _union(rows: Sequence[MirroredNode]) -> Fingerprint:
    gpus = {gpu.uuid: gpu for row in reversed(rows) for gpu in row.description.fingerprint.gpus}
    return replace(rows[0].description.fingerprint, gpus=tuple(gpus.values()))


def _up(mirror: Mirror) -> QuerySet[MirroredNode, str | None]:
    return mirror.nodes.filter(is_up=True, node__isnull=False).values_list("node", flat=True)


def set_states(mirror: Mirror) -> None:
    """A node is ready while Nomad can be read and says so. It goes stale by itself if no worker
    comes back to renew that."""
    ours = _described_by(mirror)
    ready = ours.none() if mirror.error else ours.filter(name__in=_up(mirror))
    stale = ours if mirror.error else ours.exclude(name__in=_up(mirror))
    changed = [
        *_set_state(ready, Node.State.READY, mirror, ""),
        *_set_state(stale, Node.State.STALE, mirror, mirror.error or DOWN),
    ]
    mirror.nodes_fresh_until = None if mirror.error else trail.now() + FRESH_FOR
    ready.update(fresh_until=mirror.nodes_fresh_until)
    if changed:
        nodes_changed.send(Node, names=changed)


def _set_state(nodes: QuerySet[Node], state: Node.State, mirror: Mirror, reason: str) -> list[str]:
    others = nodes.exclude(state=state)
    was = dict(others.order_by("name").values_list("name", "state"))
    for name, before in was.items():
        trail.record(
            NodeEvent[state.name],
            f"{name} is {state}",
            actor=mirror.actor,
            node=name,
            before={"state": before},
            after={"state": state},
            reason=reason,
        )
    others.update(state=state, fresh_until=None)
    return list(was)

"""Bringing the ledger's nodes in line with Nomad's."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from audit import trail
from gpuledger.integrations.nomad import reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.descriptions import describe
from gpuledger.integrations.nomad.models import FRESH_FOR, Mirror, MirroredNode
from gpuledger.integrations.nomad.services import allocations
from gpuledger.integrations.nomad.services.describing import describe_nodes
from gpuledger.integrations.nomad.services.leases import Lease
from gpuledger.integrations.nomad.services.matching import Matcher
from gpuledger_common import bulk
from inventory import ingest
from inventory.events import NodeEvent
from inventory.models import LastObservation, Node
from inventory.nodes import LABEL_FIELDS
from inventory.readers.text import ReadError
from inventory.signals import nodes_changed
from scheduling.external import assignments
from scheduling.models import Allocation

NODES_PER_WRITE = 100
READY = "ready"
UNREAD = -1  # a modify index that Nomad never has


def sync_nodes(lease: Lease, client: Client, *, everything: bool) -> list[str]:
    """Returns the warnings. `everything` matches even those that have not changed in Nomad."""
    mirror, listing = lease.mirror, reading.list_nodes(client)
    known = dict(mirror.nodes.values_list("nomad_id", "modify_index"))
    changed = [
        node
        for node in listing.items.values()
        if known.get(node.id) != node.modify_index and (node.id in known or _has_gpus(node))
    ]
    changed.sort(key=lambda node: (node.status != READY, node.name, node.id))
    for some in bulk.chunks(changed, NODES_PER_WRITE):
        rows = list(_rows(mirror, reading.nodes_in_full(client, some), listing.odd))
        with lease.writing():
            _store(mirror, rows)
    with lease.writing():
        odd = known.keys() & listing.odd.keys()
        for ids in bulk.chunks(sorted(odd)):
            mirror.nodes.filter(nomad_id__in=ids).update(is_up=False, modify_index=UNREAD)
        gone = {id for id in known if not listing.may_have(id)}
        forget(mirror, list(bulk.among(mirror.nodes.all(), "nomad_id", gone)), why="It left Nomad.")
    # The GPUs that one was denied may have been given up since.
    again = set(mirror.nodes.exclude(warning="").values_list("nomad_id", flat=True))
    if everything:
        again |= known.keys() - gone - {node.id for node in changed}
    for ids in bulk.chunks(sorted(again), NODES_PER_WRITE):
        with lease.writing():
            _settle(mirror, ids)
    return list(_warnings(mirror, listing))


def _has_gpus(node: replies.Node) -> bool:
    return any(group.is_kept for group in node.gpu_groups)


def _rows(
    mirror: Mirror, nodes: Iterator[replies.Node], odd: dict[str, str]
) -> Iterator[MirroredNode]:
    for node in nodes:
        try:
            description = describe(node)
        except ReadError as error:
            odd[node.id] = str(error)
            continue
        yield MirroredNode(
            mirror=mirror,
            nomad_id=node.id,
            modify_index=node.modify_index,
            is_up=node.status == READY,
            description_json=msgspec.json.encode(description).decode(),
        )


def _warnings(mirror: Mirror, listing: reading.Listing[replies.Node]) -> Iterator[str]:
    for id, cause in listing.odd.items():
        name = listing.items[id].name[:100] if id in listing.items else id
        yield f"The node {name} cannot be read: {cause}"
    yield from mirror.nodes.exclude(warning="").order_by("pk").values_list("warning", flat=True)
    for node in listing.items.values():
        if not all(group.is_kept for group in node.gpu_groups):
            yield f"Some GPUs of {node.name[:100]} are left out: they go by slot, not by UUID."


def _store(mirror: Mirror, rows: Sequence[MirroredNode]) -> None:
    MirroredNode.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["mirror", "nomad_id"],
        update_fields=["modify_index", "is_up", "description_json"],
    )
    _settle(mirror, [row.nomad_id for row in rows])


def _settle(mirror: Mirror, ids: Sequence[str]) -> None:
    rows = list(mirror.nodes.filter(nomad_id__in=ids).order_by("-is_up", "pk"))
    before = {row: (row.node_id, row.warning) for row in rows}
    matcher = Matcher(mirror, rows)
    for row in rows:
        matcher.match(row)
    for node in *matcher.new, *matcher.changed:
        if node.source == Node.Source.NOMAD and node.state == Node.State.READY:
            node.fresh_until = trail.now() + FRESH_FOR
    bulk.insert(matcher.new)
    bulk.update(matcher.changed, ["source", "state", "fresh_until", "mirror", *LABEL_FIELDS])
    revised = [row for row in rows if before[row] != (row.node_id, row.warning)]
    bulk.update(revised, ["node", "warning"])
    affected = {node.name for node in (*matcher.new, *matcher.changed)}
    left = {name for row in rows if (name := before[row][0]) and name != row.node_id}
    affected |= _let_go(mirror, left, why="Nomad's node is another machine.")
    affected |= describe_nodes(mirror, {row.node_id for row in rows if row.node_id})
    if affected:
        nodes_changed.send(Node, names=sorted(affected))


def forget(mirror: Mirror, rows: Sequence[MirroredNode], *, why: str) -> None:
    for some in bulk.chunks(rows):
        mirror.nodes.filter(pk__in=[row.pk for row in some]).delete()
        names = {row.node_id for row in some if row.node_id}
        if affected := _let_go(mirror, names, why=why) | describe_nodes(mirror, names):
            nodes_changed.send(Node, names=sorted(affected))


def _let_go(mirror: Mirror, names: Collection[str], *, why: str) -> set[str]:
    """Of these nodes, those that Nomad has no more are no longer the mirror's."""
    kept = mirror.nodes.filter(node__in=names).values("node")
    its = Node.objects.with_fingerprints().filter(name__in=names, mirror=mirror.name)
    nodes = list(its.exclude(name__in=kept))
    allocations.end_on(mirror, nodes, why=why)
    live = Allocation.objects.filter(node__in=nodes, ended_at=None)
    in_use = set(live.values_list("node", flat=True))
    for node in nodes:
        before = {"mirror": node.mirror, "state": node.state}
        node.mirror = ""
        if node.source == Node.Source.NOMAD and node.state != Node.State.RETIRED:
            node.state = Node.State.STALE if node.name in in_use else Node.State.RETIRED
            node.fresh_until = None
        is_retired = node.state == Node.State.RETIRED
        trail.record(
            NodeEvent.RETIRED if is_retired else NodeEvent.UNMIRRORED,
            f"{node} {'was retired' if is_retired else 'is no longer mirrored'}",
            actor=mirror.actor,
            node=node.name,
            before=before,
            after={"mirror": "", "state": node.state},
            reason=why,
        )
    bulk.update(nodes, ["mirror", "state", "fresh_until"])
    # An agent's next poll may bring nothing new, and Nomad's tasks would pass for leftovers.
    for last in LastObservation.objects.filter(node__in=nodes).select_related("node"):
        assignments.follow(last.node, last.observation)
    emptied = {
        node: replace(node.fingerprint, gpus=())
        for node in nodes
        if node.fingerprint and node.state == Node.State.RETIRED
    }
    ingest.apply_fingerprints(emptied, actor=mirror.actor)
    return {node.name for node in nodes}


def follow_merge(*, old: str, new: str, **signal: Any) -> None:
    MirroredNode.objects.filter(node=old).update(node=new)
    allocations.move(old=old, new=new)

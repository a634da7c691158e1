"""Reading Nomad's nodes into the mirror."""

from collections.abc import Iterator

import msgspec

from gpuledger.integrations.mirrors import nodes as mirrored
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger.integrations.nomad import reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.descriptions import describe
from gpuledger_common import bulk
from inventory.readers.text import ReadError

READY = "ready"


def sync_nodes(lease: Lease, client: Client, *, everything: bool) -> list[str]:
    """Returns the warnings. With `everything`, even unchanged nodes are matched again."""
    mirror, listing = lease.mirror, reading.list_nodes(client)
    stored = mirror.nodes.values_list("remote_id", "modify_index", "reserved")
    # A row that an earlier release stored lacks `reserved`, so it is read again.
    known = {id: index if reserved else mirrored.UNREAD for id, index, reserved in stored}
    changed = [
        node
        for node in listing.items.values()
        if known.get(node.id) != node.modify_index and (node.id in known or _has_gpus(node))
    ]
    changed.sort(key=lambda node: (node.status != READY, node.name, node.id))
    for some in bulk.chunks(changed, mirrored.NODES_PER_WRITE):
        rows = list(_rows(mirror, reading.nodes_in_full(client, some), listing.odd))
        with lease.write_transaction():
            mirrored.store(mirror, rows)
    with lease.write_transaction():
        mirrored.mark_unread(mirror, known.keys() & listing.odd.keys())
        gone = {id for id in known if not listing.may_have(id)}
        rows = list(bulk.filter_in(mirror.nodes.all(), "remote_id", gone))
        mirrored.forget(mirror, rows, why="It left Nomad.")
    unchanged = known.keys() - gone - {node.id for node in changed}
    mirrored.match_again(lease, unchanged if everything else ())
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
            remote_id=node.id,
            modify_index=node.modify_index,
            is_up=node.status == READY,
            is_eligible=node.scheduling_eligibility != "ineligible",
            reserved=_reserved(node),
            description_json=msgspec.json.encode(description).decode(),
        )


def _reserved(node: replies.Node) -> list[int]:
    kept, nothing = node.reserved_resources or replies.NodeResources(), replies.Amount()
    cpu, memory, disk = kept.cpu or nothing, kept.memory or nothing, kept.disk or nothing
    return [cpu.cpu_shares, memory.memory_mb, disk.disk_mb]


def _warnings(mirror: Mirror, listing: reading.Listing[replies.Node]) -> Iterator[str]:
    for id, cause in listing.odd.items():
        name = listing.items[id].name[:100] if id in listing.items else id
        yield f"The node {name} cannot be read: {cause}"
    yield from mirrored.warnings(mirror)
    for node in listing.items.values():
        if not all(group.is_kept for group in node.gpu_groups):
            yield f"Some GPUs of {node.name[:100]} are left out: they go by slot, not by UUID."

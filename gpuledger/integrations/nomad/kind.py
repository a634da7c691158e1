"""Nomad as a kind of mirror."""

from collections.abc import Sequence

from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.kinds import Changes, Kind
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger.integrations.nomad import allocations, nodes, reading
from gpuledger.integrations.nomad.client import connect
from gpuledger.integrations.nomad.eligibility import NomadCluster
from gpuledger.integrations.nomad.handover import mirror_edits, outbox
from inventory.models import Node


class Nomad(Kind):
    def wait_for_change(self, mirror: Mirror, seconds: float) -> Changes:
        with connect(endpoint_of(mirror)) as client:
            return Changes(client.indexes(mirror.indexes, seconds))

    def read(self, lease: Lease, *, everything: bool, changes: Changes | None) -> bool:
        mirror = lease.mirror
        is_unchanged = not everything and changes and changes.indexes == mirror.indexes
        if is_unchanged and mirror.name not in outbox.due_mirrors():
            return False
        try:
            return self._read(lease, everything=everything)
        except MirrorError as error:
            outbox.note_outage(lease, error)
            raise

    def _read(self, lease: Lease, *, everything: bool) -> bool:
        mirror = lease.mirror
        with connect(endpoint_of(mirror), lease.renew) as client:
            # Read the indexes first, so that the next sync notices any change made meanwhile.
            indexes = client.indexes(dict.fromkeys(reading.LISTS, ""))
            listing = reading.list_allocations(client)
            if mirror.listed_index is None:  # nothing from this URL has been applied yet
                listed = (listing.items | listing.without_gpus).values()
                mirror_edits.check_same_cluster(mirror, client, listed)
            reading.check_read_access(client, allocations.namespaces_that_vanished(mirror, listing))
            nodes_changed = everything or indexes[reading.NODES] != mirror.indexes[reading.NODES]
            if nodes_changed:
                mirror.node_warnings = nodes.sync_nodes(lease, client, everything=everything)
            index = reading.index_covered(client, listing, indexes[reading.ALLOCATIONS])
            theirs = outbox.serve(lease, client, listing, everything=everything)
            mirror.allocation_warnings = allocations.sync_allocations(lease, client, theirs, index)
        mirror.indexes = indexes
        return nodes_changed

    def end_allocations(self, mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
        allocations.end_on(mirror, nodes, why=why)

    def move_allocations(self, *, old: str, new: str) -> None:
        allocations.move(old=old, new=new)

    def cluster(self, mirror: Mirror) -> NomadCluster:
        return NomadCluster(mirror)

    def handed_over(self, mirror: Mirror) -> list[str]:
        return mirror_edits.handed_over(mirror)

    def abandon(self, mirror: Mirror, *, actor: str) -> None:
        mirror_edits.abandon(mirror, actor=actor)

    def on_edit(self, mirror: Mirror) -> None:
        mirror_edits.on_edit(mirror)


KIND = Nomad()

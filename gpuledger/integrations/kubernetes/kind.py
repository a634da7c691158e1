"""Kubernetes as a kind of mirror."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from audit import trail
from gpuledger.integrations.kubernetes import allocations, cache, nodes, reading
from gpuledger.integrations.kubernetes.acting import KubernetesCluster
from gpuledger.integrations.kubernetes.client import Client, connect
from gpuledger.integrations.kubernetes.objects import Pod
from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.events import MirrorEvent
from gpuledger.integrations.mirrors.kinds import Changes, Kind
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.sync_lease import Lease
from inventory.models import Node

NO_DRA = (
    "The cluster does not serve resource.k8s.io/v1, which came with Kubernetes 1.34, so pods that "
    "get GPUs by DRA are not checked."
)
HALF_APPLIED = {"half_applied": ""}  # in place of the versions, while a turn changes the cache
# A watch of a cluster whose etcd was restored may be silent for good, so every twelfth periodic
# check lists the cluster. Their count is kept beside the versions.
CHECKS, CHECKS_PER_LIST = "checks", 12


@dataclass
class Watched(Changes):
    since: dict[str, str]
    feeds: reading.Feeds


class Kubernetes(Kind):
    has_cache = True

    def wait_for_change(self, mirror: Mirror, seconds: float) -> Changes:
        if mirror.indexes == HALF_APPLIED:
            return Changes(mirror.indexes)
        with connect(endpoint_of(mirror)) as client:
            feeds = _watch(client, mirror, seconds)
        return Watched(_versions(feeds), mirror.indexes, feeds)

    def read(self, lease: Lease, *, everything: bool, changes: Changes | None) -> bool:
        mirror = lease.mirror
        checks = int(mirror.indexes.get(CHECKS, 0)) + everything
        feeds = _feeds(lease, everything, changes if checks < CHECKS_PER_LIST else None)
        if feeds[reading.NODES].is_whole:
            everything, checks = True, 0
        if mirror.indexes and any(feed.updates or feed.is_whole for feed in feeds.values()):
            # Should this turn die half done, the next must not replay its events over the cache.
            with lease.write_transaction():
                lease.row().update(indexes=HALF_APPLIED)
        delta = cache.apply(lease, feeds)
        read = nodes.sync_nodes(lease, delta, everything=everything)
        allocations.sync_allocations(lease, read | delta.used, delta)
        mirror.indexes = _versions(feeds) | {CHECKS: str(checks)}
        mirror.node_warnings = [NO_DRA] if reading.ABSENT in mirror.indexes.values() else []
        mirror.node_warnings += nodes.warnings(mirror)
        mirror.allocation_warnings = cache.warnings(mirror, Pod)
        return bool(read)

    def end_allocations(self, mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
        allocations.end_on(mirror, nodes, why=why)

    def move_allocations(self, *, old: str, new: str) -> None:
        allocations.move(old=old, new=new)

    def cluster(self, mirror: Mirror) -> KubernetesCluster:
        return KubernetesCluster(mirror)


def _feeds(lease: Lease, everything: bool, changes: Changes | None) -> reading.Feeds:
    mirror = lease.mirror
    # If another sync came between the wait and now, what the wait heard is old news.
    if isinstance(changes, Watched) and changes.since == mirror.indexes:
        return changes.feeds
    everything |= mirror.indexes == HALF_APPLIED
    with connect(endpoint_of(mirror), lease.renew) as client:
        try:
            return reading.list_all(client) if everything else _watch(client, mirror)
        except reading.Expired as expiry:
            feeds = reading.list_all(client)
            with lease.write_transaction():
                summary = f"The mirror {mirror} listed its cluster again"
                trail.record(MirrorEvent.RELISTED, summary, actor=mirror.actor, reason=str(expiry))
            return feeds


def _watch(client: Client, mirror: Mirror, seconds: float = 0) -> reading.Feeds:
    return reading.watch(client, mirror.indexes, partial(cache.is_news, mirror), seconds)


def _versions(feeds: reading.Feeds) -> dict[str, str]:
    return {resource.name: feed.version for resource, feed in feeds.items()}


KIND = Kubernetes()

"""The mirror's copy of the cluster's objects. It is in the database, for any worker's next turn."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
from django.db.models import QuerySet

from audit import trail
from gpuledger.integrations.kubernetes.objects import Claim, Kept, Node, Pod
from gpuledger.integrations.kubernetes.reading import RESOURCES, Feed, Feeds, Resource, Update
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.models.kubernetes import CachedObject
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger_common import bulk

K = TypeVar("K", bound=Kept)
ROWS_PER_WRITE = 1000
_RESOURCE_NAMES = {each.kept_as: each.name for each in RESOURCES}


@dataclass
class Delta:
    """What some feeds changed. Nodes go by their names in Kubernetes."""

    described: set[str] = field(default_factory=set)  # nodes whose Node or slices changed
    node_uids: set[str] = field(default_factory=set)  # of the Nodes that changed or went
    used: set[str] = field(default_factory=set)  # nodes whose pods or claims changed
    ended: dict[str, Pod] = field(default_factory=dict)  # by UID, as each was last seen
    # By key, what the changed claims have been. A pod may have come and gone within one feed.
    past_claims: dict[str, list[Claim]] = field(default_factory=lambda: defaultdict(list))


def apply(lease: Lease, feeds: Feeds) -> Delta:
    delta = Delta()
    for resource, feed in feeds.items():
        for each in _store(lease, resource.kept_as, feed):
            if isinstance(each, Claim):
                delta.past_claims[each.key].append(each)
            else:
                (delta.used if isinstance(each, Pod) else delta.described).add(each.node)
            if isinstance(each, Node):
                delta.node_uids.add(each.uid)
        for update in feed.updates:
            if isinstance(update.object, Pod) and update.is_over:
                delta.ended[update.key] = update.object
    claims = [each for versions in delta.past_claims.values() for each in versions]
    nodes = _rows(lease.mirror, Pod).values_list("node", flat=True)
    delta.used.update(bulk.filter_in(nodes, "key", {uid for e in claims for uid in e.pods}))
    delta.used.update(each.node for each in claims if each.is_for_a_group)
    return delta


def is_news(mirror: Mirror, resource: Resource, updates: Sequence[Update]) -> bool:
    stored = by_key(mirror, resource.kept_as, {each.key for each in updates})
    return any(
        each.object != stored.get(each.key) or bool(each.object and each.is_deleted)
        for each in updates
    )


def by_key(mirror: Mirror, kind: type[K], keys: Iterable[str]) -> dict[str, K]:
    return {each.key: each for each in _load(mirror, kind, "key", keys)}


def by_node(mirror: Mirror, kind: type[K], nodes: Iterable[str]) -> dict[str, list[K]]:
    found = defaultdict[str, list[K]](list)
    for each in _load(mirror, kind, "node", nodes):
        found[each.node].append(each)
    return found


def node_names(mirror: Mirror) -> set[str]:
    return set(_rows(mirror, Node).values_list("key", flat=True))


@trail.requires_write
def set_warnings(
    mirror: Mirror, kind: type[Node | Pod], nodes: Collection[str], wanted: Mapping[str, str]
) -> None:
    """Replaces the warnings of these nodes, or of their pods. `wanted` is by key."""
    rows = _rows(mirror, kind).only("key", "warning")
    concerned = {
        *bulk.filter_in(rows.exclude(warning=""), "node", nodes),
        *bulk.filter_in(rows, "key", wanted),
    }
    changed = [row for row in concerned if row.warning != wanted.get(row.key, "")]
    for row in changed:
        row.warning = wanted.get(row.key, "")
    bulk.update(changed, ["warning"])


def warnings(mirror: Mirror, kind: type[Node | Pod]) -> list[str]:
    return sorted(_rows(mirror, kind).exclude(warning="").values_list("warning", flat=True))


def _rows(mirror: Mirror, kind: type[Kept]) -> QuerySet[CachedObject]:
    return CachedObject.objects.filter(mirror=mirror, resource=_RESOURCE_NAMES[kind])


def _load(mirror: Mirror, kind: type[K], column: str, values: Iterable[str]) -> Iterator[K]:
    texts = _rows(mirror, kind).values_list("object_json", flat=True)
    return (msgspec.json.decode(e, type=kind) for e in bulk.filter_in(texts, column, values))


def _store(lease: Lease, kind: type[Kept], feed: Feed) -> list[Kept]:
    """Returns each version, old or new, of the objects that changed."""
    mirror, rows = lease.mirror, _rows(lease.mirror, kind)
    latest = {each.key: None if each.is_over else each.object for each in feed.updates}
    pairs: QuerySet[CachedObject, Any] = rows.values_list("key", "object_json")
    stored = dict(pairs if feed.is_whole else bulk.filter_in(pairs, "key", latest))
    texts = {key: msgspec.json.encode(each).decode() for key, each in latest.items() if each}
    changed = [each for key, each in latest.items() if each and texts[key] != stored.get(key)]
    gone = sorted(stored.keys() - texts.keys())
    for some in bulk.chunks(changed, ROWS_PER_WRITE):
        common = {"mirror": mirror, "resource": _RESOURCE_NAMES[kind]}
        new = [
            CachedObject(**common, key=e.key, node=e.node, object_json=texts[e.key]) for e in some
        ]
        with lease.write_transaction():
            CachedObject.objects.bulk_create(
                new,
                update_conflicts=True,
                unique_fields=["mirror", "resource", "key"],
                update_fields=["node", "object_json"],
            )
    for keys in bulk.chunks(gone):
        with lease.write_transaction():
            rows.filter(key__in=keys).delete()
    same = texts.keys() - {each.key for each in changed}
    old = (msgspec.json.decode(text, type=kind) for key, text in stored.items() if key not in same)
    return [*old, *(each.object for each in feed.updates if each.object and each.key not in same)]

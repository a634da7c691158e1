"""Bringing the ledger's nodes in line with a cluster's. Nodes are matched by GPUs, not by name."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from typing import Any

from django.db.models import QuerySet

from audit import trail
from gpuledger.integrations.mirrors.kinds import kind_of
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.mirrors.models.mirrors import FRESH_FOR
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger_agent.wire import Fingerprint, Labels
from gpuledger_common import bulk
from inventory import ingest
from inventory.events import NodeEvent
from inventory.models import LastObservation, Node
from inventory.nodes import LABEL_FIELDS, set_labels, start_afresh
from inventory.polling.uuid_conflicts import is_same_machine, uuids_of
from inventory.selectors import stored_spellings
from inventory.signals import nodes_changed
from scheduling.acting.actions import look_soon
from scheduling.external import assignments
from scheduling.models import Allocation

NODES_PER_WRITE = 50
UNREAD = -1  # a modify index that no cluster has


@trail.requires_write
def store(mirror: Mirror, rows: Sequence[MirroredNode]) -> None:
    """Upserts up to NODES_PER_WRITE rows, and finds or creates the ledger's node for each."""
    MirroredNode.objects.bulk_create(
        rows,
        update_conflicts=True,
        unique_fields=["mirror", "remote_id"],
        update_fields=["modify_index", "is_up", "is_eligible", "reserved", "description_json"],
    )
    ids = [row.remote_id for row in rows]
    _match_nodes(mirror, ids)
    linked = mirror.nodes.filter(remote_id__in=ids).exclude(node=None)
    look_soon([str(name) for name in linked.values_list("node", flat=True)])


@trail.requires_write
def link_named(mirror: Mirror, pairs: Sequence[tuple[MirroredNode, Node]]) -> None:
    """Links stored rows by other proof than their GPUs, to nodes that no other mirror has."""
    joining = {node.name: (row, node) for row, node in pairs if node.mirror != mirror.name}
    for row, node in joining.values():
        _link(mirror, node, row)
    left = {row.node_id for row, node in pairs if row.node_id and row.node_id != node.name}
    for row, node in pairs:
        row.node_id, row.warning = node.name, ""
    bulk.update([row for row, _ in pairs], ["node", "warning"])
    bulk.update([node for _, node in joining.values()], ["mirror", "mirror_kind"])
    why = f"The node in {mirror.title} is another machine."
    if affected := joining.keys() | _unlink(mirror, left, why=why):
        nodes_changed.send(Node, names=sorted(affected))


@trail.requires_write
def mark_unread(mirror: Mirror, ids: Collection[str]) -> None:
    """Keeps nodes that cannot be read now, as down, and has the next sync read them again."""
    for some in bulk.chunks(sorted(ids)):
        mirror.nodes.filter(remote_id__in=some).update(is_up=False, modify_index=UNREAD)


def match_again(lease: Lease, ids: Collection[str]) -> None:
    """Also matches the nodes that were denied some GPUs, since those may be free by now."""
    denied = lease.mirror.nodes.exclude(warning="").values_list("remote_id", flat=True)
    for some in bulk.chunks(sorted({*ids, *denied}), NODES_PER_WRITE):
        with lease.write_transaction():
            _match_nodes(lease.mirror, some)


def warnings(mirror: Mirror) -> list[str]:
    return list(mirror.nodes.exclude(warning="").order_by("pk").values_list("warning", flat=True))


@trail.requires_write
def set_states(mirror: Mirror) -> None:
    """Marks nodes ready or stale. A node is ready while its cluster can be read and says so.

    A ready node goes stale by itself if no worker renews its state.
    """
    ours = _described_by(mirror)
    ready = ours.none() if mirror.error else ours.filter(name__in=_up(mirror))
    stale = ours if mirror.error else ours.exclude(name__in=_up(mirror))
    down = f"{mirror.title} does not say that it is ready."
    changed = [
        *_set_state(ready, Node.State.READY, mirror, ""),
        *_set_state(stale, Node.State.STALE, mirror, mirror.error or down),
    ]
    mirror.nodes_fresh_until = None if mirror.error else trail.now() + FRESH_FOR
    ready.update(fresh_until=mirror.nodes_fresh_until)
    if changed:
        nodes_changed.send(Node, names=changed)


@trail.requires_write
def forget(mirror: Mirror, rows: Sequence[MirroredNode], *, why: str) -> None:
    for some in bulk.chunks(rows):
        mirror.nodes.filter(pk__in=[row.pk for row in some]).delete()
        names = {row.node_id for row in some if row.node_id}
        if affected := _unlink(mirror, names, why=why) | _update_descriptions(mirror, names):
            nodes_changed.send(Node, names=sorted(affected))


@trail.requires_write
def follow_merge(*, old: str, new: str, **signal: Any) -> None:
    for mirror in Mirror.objects.filter(nodes__node=old).distinct():
        kind_of(mirror).move_allocations(old=old, new=new)
    MirroredNode.objects.filter(node=old).update(node=new)


@trail.requires_write
def _match_nodes(mirror: Mirror, ids: Sequence[str]) -> None:
    rows = list(mirror.nodes.filter(remote_id__in=ids).order_by("-is_up", "pk"))
    before = {row: (row.node_id, row.warning) for row in rows}
    matcher = _Matcher(mirror, rows)
    for row in rows:
        matcher.match(row)
    for node in *matcher.new, *matcher.changed:
        if node.is_only_mirrored and node.state == Node.State.READY:
            node.fresh_until = trail.now() + FRESH_FOR
    Node.objects.bulk_create(matcher.new)
    bulk.update(
        matcher.changed, ["source", "state", "fresh_until", "mirror", "mirror_kind", *LABEL_FIELDS]
    )
    revised = [row for row in rows if before[row] != (row.node_id, row.warning)]
    bulk.update(revised, ["node", "warning"])
    affected = {node.name for node in (*matcher.new, *matcher.changed)}
    left = {name for row in rows if (name := before[row][0]) and name != row.node_id}
    affected |= _unlink(mirror, left, why=f"The node in {mirror.title} is another machine.")
    affected |= _update_descriptions(mirror, {row.node_id for row in rows if row.node_id})
    if affected:
        nodes_changed.send(Node, names=sorted(affected))


class _Matcher:
    """Finds or creates the ledger's node for each row. The caller stores `new` and `changed`."""

    def __init__(self, mirror: Mirror, rows: Sequence[MirroredNode]) -> None:
        self._mirror = mirror
        self._homes = ingest.owners({uuid for row in rows for uuid in row.uuids})
        names = {name for row in rows for name in (row.node_id, *_names(row)) if name}
        self._nodes = Node.objects.with_fingerprints().in_bulk(
            sorted({*names, *self._homes.values()})
        )
        # Names that differ only in case.
        self._taken = {name.lower() for name in stored_spellings(names)}
        self._created_from: dict[str, MirroredNode] = {}
        self.new: list[Node] = []
        self.changed: list[Node] = []

    def match(self, row: MirroredNode) -> None:
        row.warning = ""
        if row.node_id and self._still_matches(row, self._nodes[row.node_id]):
            return
        node = self._with_its_gpus(row)
        if node and node.mirror not in ("", self._mirror.name):
            row.warning = f"{node} is left out, since the mirror {node.mirror} has its GPUs."
            node = None
        elif node and not node.mirror:
            _link(self._mirror, node, row)
            self.changed.append(node)
        elif not node and row.uuids:
            node = self._create_node(row)
        row.node_id = node.name if node else None

    def _still_matches(self, row: MirroredNode, node: Node) -> bool:
        if node.state == Node.State.RETIRED or node.mirror != self._mirror.name:
            return not row.is_up  # a retired node stays retired while it is down
        ours = self._uuids(node)
        is_unknown = not (ours and row.uuids)
        return node.is_only_mirrored or is_unknown or bool(ours & row.uuids)

    def _with_its_gpus(self, row: MirroredNode) -> Node | None:
        names = sorted({self._homes[uuid] for uuid in row.uuids if uuid in self._homes})
        nodes = (self._nodes[name] for name in names)
        return next((node for node in nodes if is_same_machine(row.uuids, self._uuids(node))), None)

    def _uuids(self, node: Node) -> set[str]:
        origin = self._created_from.get(node.name)
        return origin.uuids if origin else uuids_of(node.fingerprint)

    def _create_node(self, row: MirroredNode) -> Node | None:
        if not (name := next(filter(self._is_free, _names(row)), None)):
            row.warning = f"{row.description.name} is left out, since other nodes have its names."
            return None
        to_store = self.changed if name in self._nodes else self.new
        node = self._nodes.setdefault(name, Node.new(name, trail.now()))
        to_store.append(node)
        self._taken.add(name.lower())
        start_afresh([node], actor=self._mirror.actor)
        node.source = self._mirror.kind
        node.state = Node.State.READY if row.is_up else Node.State.STALE
        set_labels(node, row.description.labels)
        _link(self._mirror, node, row)
        self._created_from[name] = row
        self._homes |= {uuid: name for uuid in row.uuids if uuid not in self._homes}
        return node

    def _is_free(self, name: str) -> bool:
        if node := self._nodes.get(name):
            return node.state == Node.State.RETIRED
        return name.lower() not in self._taken


def _link(mirror: Mirror, node: Node, row: MirroredNode) -> None:
    node.mirror, node.mirror_kind = mirror.name, mirror.kind
    trail.record(
        NodeEvent.MIRRORED,
        f"{node} is {row.description.name} in the mirror {mirror}",
        actor=mirror.actor,
        node=node.name,
        after={"mirror": node.mirror, f"{mirror.kind}_id": row.remote_id},
    )


def _names(row: MirroredNode) -> tuple[str, ...]:
    """Names to try in turn, since the cluster's name for a node may be taken in the ledger."""
    name = row.description.name
    return name, f"{name}-{row.remote_id[:8]}", f"{name}-{row.remote_id[:36]}"


def _unlink(mirror: Mirror, names: Collection[str], *, why: str) -> set[str]:
    """Removes from the mirror those of these nodes that its cluster no longer has."""
    kept = mirror.nodes.filter(node__in=names).values("node")
    its = Node.objects.with_fingerprints().filter(name__in=names, mirror=mirror.name)
    nodes = list(its.exclude(name__in=kept))
    if nodes:
        kind_of(mirror).end_allocations(mirror, nodes, why=why)
    live = Allocation.objects.filter(node__in=nodes, ended_at=None)
    in_use = set(live.values_list("node", flat=True))
    for node in nodes:
        before = {"mirror": node.mirror, "state": node.state}
        node.mirror = node.mirror_kind = ""
        if node.is_only_mirrored and node.state != Node.State.RETIRED:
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
    bulk.update(nodes, ["mirror", "mirror_kind", "state", "fresh_until"])
    # An agent's next poll may bring nothing new, and the cluster's work would pass for leftovers.
    for last in LastObservation.objects.filter(node__in=nodes).select_related("node"):
        assignments.follow(last.node, last.observation)
    emptied = {
        node: replace(node.fingerprint, gpus=())
        for node in nodes
        if node.fingerprint and node.state == Node.State.RETIRED
    }
    ingest.apply_fingerprints(emptied, actor=mirror.actor)
    return {node.name for node in nodes}


def _update_descriptions(mirror: Mirror, names: Collection[str]) -> set[str]:
    """Returns the names of the nodes that changed."""
    nodes = _described_by(mirror).in_bulk(names)
    current_rows = _current_rows(mirror, nodes)
    relabelled = [
        nodes[name]
        for name, rows in current_rows.items()
        if _relabel(nodes[name], rows[0].description.labels, mirror)
    ]
    bulk.update(relabelled, LABEL_FIELDS)
    wanted = _fingerprints(mirror, nodes, current_rows)
    changed = {node: each for node, each in wanted.items() if each != ingest.as_reported(node)}
    for node in changed:
        if node.fingerprint:  # some differences have no event of their own
            summary = f"{mirror.title} has a new fingerprint of {node}"
            trail.record(NodeEvent.FINGERPRINTED, summary, actor=mirror.actor, node=node.name)
    affected = ingest.apply_fingerprints(changed, actor=mirror.actor)
    return affected | {node.name for node in relabelled}


def _described_by(mirror: Mirror) -> QuerySet[Node]:
    live = Node.objects.with_fingerprints().exclude(state=Node.State.RETIRED)
    return live.filter(mirror=mirror.name, source=mirror.kind)


def _current_rows(mirror: Mirror, names: Collection[str]) -> dict[str, list[MirroredNode]]:
    """By node, the rows that describe it: those that are up, or else the newest.

    A machine can be in a cluster twice, as after Nomad's data folder is wiped.
    """
    current_rows = defaultdict[str, list[MirroredNode]](list)
    for row in bulk.filter_in(mirror.nodes.order_by("-is_up", "-modify_index"), "node", names):
        if row.node_id and (row.is_up or row.node_id not in current_rows):
            current_rows[row.node_id].append(row)
    return current_rows


def _relabel(node: Node, labels: Labels, mirror: Mirror) -> bool:
    if node.labels == labels:
        return False
    before, after = trail.differences(asdict(node.labels), asdict(labels))
    set_labels(node, labels)
    summary = f"{node} was edited in {mirror.title}: {trail.in_words(before, after)}"
    trail.record(
        NodeEvent.EDITED, summary, actor=mirror.actor, node=node.name, before=before, after=after
    )
    return True


def _fingerprints(
    mirror: Mirror, nodes: dict[str, Node], current_rows: dict[str, list[MirroredNode]]
) -> dict[Node, Fingerprint]:
    """Each node's fingerprint, without the GPUs that are present on other nodes.

    A node that is down gives up a GPU to a node that is up.
    """
    homes = ingest.owners({u for rows in current_rows.values() for row in rows for u in row.uuids})
    down = _described_by(mirror).exclude(name__in=_up(mirror)).in_bulk(set(homes.values()))
    wanted: dict[Node, Fingerprint] = {}
    for name, rows in current_rows.items():
        fingerprint, first = _union(rows), rows[0]
        for gpu in fingerprint.gpus:
            home = homes.setdefault(gpu.uuid, name)
            loser = down.get(home) if first.is_up else None
            if loser and (had := wanted.get(loser) or ingest.as_reported(loser)):
                homes[gpu.uuid], wanted[loser] = name, ingest.without(had, {gpu.uuid})
        taken = {gpu.uuid: homes[gpu.uuid] for gpu in fingerprint.gpus if homes[gpu.uuid] != name}
        wanted[nodes[name]] = ingest.without(fingerprint, taken)
        if taken and first.is_up:
            uuid, home = next(iter(taken.items()))
            first.warning = f"{mirror.title} lists {uuid} on {name}, but it is present on {home}."
            first.save(update_fields=["warning"])
    return wanted


def _union(rows: Sequence[MirroredNode]) -> Fingerprint:
    gpus = {gpu.uuid: gpu for row in reversed(rows) for gpu in row.description.fingerprint.gpus}
    return replace(rows[0].description.fingerprint, gpus=tuple(gpus.values()))


def _up(mirror: Mirror) -> QuerySet[MirroredNode, str | None]:
    return mirror.nodes.filter(is_up=True, node__isnull=False).values_list("node", flat=True)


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

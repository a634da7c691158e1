"""Reading Kubernetes' nodes into the mirror, and finding the ledger's node for each."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

import msgspec
from django.db.models import Q

from gpuledger.integrations.kubernetes import cache, descriptions, objects
from gpuledger.integrations.mirrors import nodes as mirrored
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger_agent.observation import KUBERNETES
from gpuledger_common import bulk
from inventory.models import Agent, LastObservation, Node
from inventory.readers.text import ReadError


def sync_nodes(lease: Lease, delta: cache.Delta, *, everything: bool) -> set[str]:
    """Returns the names in Kubernetes of the nodes that it read."""
    mirror, changed = lease.mirror, delta.described
    agents = _unlinked_agents(mirror, everything=everything)
    if not (changed or agents or everything):
        return set()
    known: Iterable[MirroredNode] = mirror.nodes.all()
    if not everything:
        named = cache.by_key(mirror, objects.Node, {*changed, *agents}).values()
        uids = delta.node_uids.union(each.uid for each in named)
        known = bulk.filter_in(mirror.nodes.all(), "remote_id", uids)
    by_name = defaultdict[str, list[MirroredNode]](list)
    for row in known:
        by_name[row.description.name].append(row)
    names = {*changed, *agents, *(by_name.keys() | cache.node_names(mirror) if everything else ())}
    unchanged = []
    for some in bulk.chunks(sorted(names), mirrored.NODES_PER_WRITE):
        rows = {row.remote_id: row for name in some for row in by_name[name]}
        unchanged += _sync(lease, some, rows, changed, agents)
    mirrored.match_again(lease, unchanged if everything else ())
    return names


def warnings(mirror: Mirror) -> list[str]:
    found = [*cache.warnings(mirror, objects.Node), *mirrored.warnings(mirror)]
    if count := mirror.nodes.filter(node=None, warning="").count():
        found.append(
            f"Nodes that have neither an agent nor GPUs in a ResourceSlice are left out: {count:,}."
        )
    return found


def _sync(
    lease: Lease,
    names: Sequence[str],
    known: Mapping[str, MirroredNode],
    changed: Collection[str],
    agents: Mapping[str, str],
) -> list[str]:
    """Returns the UIDs of the known nodes that had no need to be stored again."""
    mirror, slices = lease.mirror, cache.by_node(lease.mirror, objects.Slice, names)
    nodes = cache.by_key(mirror, objects.Node, names).values()
    rows, unread, problems = {}, [], {}
    for node in nodes:
        current, old = descriptions.current_slices(slices[node.key]), known.get(node.uid)
        if not (current or old or node.has_plugin_gpus or node.key in agents):
            continue
        try:
            row = _row(mirror, node, current, old)
        except ReadError as error:
            problems[node.key] = f"The node {node.key[:100]} cannot be read: {error}"
            unread.append(node.uid)
            continue
        if row.uuids and node.is_ready and not row.is_up:
            problems[node.key] = f"The DRA driver on {node.key} does not list its GPUs now."
        if node.key in changed or not old or _content(old) != _content(row):
            rows[node.uid] = row
    live = {node.uid for node in nodes}
    joining = {node.uid: agents[node.key] for node in nodes if node.key in agents}
    with lease.write_transaction():
        if rows:
            mirrored.store(mirror, list(rows.values()))
        mirrored.mark_unread(mirror, unread)
        mirrored.forget(
            mirror, [known[id] for id in known.keys() - live], why="It left Kubernetes."
        )
        _link(mirror, joining)
        cache.set_warnings(mirror, objects.Node, names, problems)
    return sorted((known.keys() & live) - rows.keys())


def _row(
    mirror: Mirror, node: objects.Node, current: Sequence[objects.Slice], old: MirroredNode | None
) -> MirroredNode:
    before = old.description.fingerprint.gpus if old else ()
    description = descriptions.describe(node, current, before)
    is_offered = descriptions.is_whole(current) or node.has_plugin_gpus
    return MirroredNode(
        mirror=mirror,
        remote_id=node.uid,
        modify_index=node.created,
        is_up=node.is_ready and is_offered,
        description_json=msgspec.json.encode(description).decode(),
    )


def _content(row: MirroredNode) -> tuple[int, bool, str]:
    return row.modify_index, row.is_up, row.description_json


def _unlinked_agents(mirror: Mirror, *, everything: bool) -> dict[str, str]:
    """By a Node's name, the ledger's node that is in no mirror and goes by that name there.

    A kubelet's name for its node is slow to look up, so only a full read looks up every node's.
    """
    free = Node.objects.filter(mirror="").exclude(state=Node.State.RETIRED)
    watched = free.filter(Q(scheduler=KUBERNETES) | Q(watch_override=KUBERNETES))
    on_hosts = watched.filter(Q(agent=None) | Q(agent__cluster=""))
    names = list(on_hosts.values_list("name", flat=True))
    if not everything:
        alike = cache.by_key(mirror, objects.Node, map(str.lower, names))
        names = [name for name in names if name.lower() in alike]
    told = {
        last.node_id: watch.node_name
        for last in bulk.filter_in(LastObservation.objects.all(), "node", names)
        for watch in last.observation.watches
        if watch.scheduler == KUBERNETES
    }
    named = defaultdict[str, list[str]](list)
    for name in names:
        named[told.get(name) or name.lower()].append(name)
    found = {its_name: ours[0] for its_name, ours in named.items() if len(ours) == 1}
    pods = Agent.objects.filter(cluster=mirror.name, node__in=free)
    found |= dict(pods.values_list("cluster_node", "node"))
    return {name: found[name] for name in cache.by_key(mirror, objects.Node, found)}


def _link(mirror: Mirror, joining: Mapping[str, str]) -> None:
    """`joining` has the ledger's node for each UID. It is read again, now under the lock."""
    if not joining:
        return
    free = Node.objects.filter(mirror="").exclude(state=Node.State.RETIRED)
    nodes = free.in_bulk(list(joining.values()))
    pods = Agent.objects.filter(node__in=nodes, cluster=mirror.name)
    proven = set(pods.values_list("node", flat=True))
    pairs = [
        (row, node)
        for row in mirror.nodes.filter(remote_id__in=joining).select_related("node")
        if (node := nodes.get(joining[row.remote_id])) and _gives_way(row, node.name in proven)
    ]
    mirrored.link_named(mirror, pairs)


def _gives_way(row: MirroredNode, is_proven: bool) -> bool:
    """Whether a link by name may replace what the row has. GPUs count for more than a mere name."""
    is_linked = row.node is not None and row.node.mirror == row.mirror_id
    if not is_proven:
        return not (is_linked or row.uuids)
    # An agent's first poll takes over a node that only the mirror knows, with its allocations.
    return not (is_linked and row.node and row.node.is_only_mirrored)

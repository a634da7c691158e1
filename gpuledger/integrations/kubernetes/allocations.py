"""Records each pod that has GPUs by DRA. Agents record the pods that a device plugin serves."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from audit import trail
from gpuledger.integrations.kubernetes import cache, claims, descriptions, mig, objects
from gpuledger.integrations.kubernetes.claims import Given
from gpuledger.integrations.kubernetes.objects import Claim, Pod, Slice
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger_agent.observation import KUBERNETES
from gpuledger_common import bulk
from inventory.models import Node
from inventory.signals import nodes_changed
from scheduling.acting.actions import look_soon
from scheduling.engine.types import Placement
from scheduling.external import allocations as external_allocations
from scheduling.external.assignments import GROUP
from scheduling.external.mirrored import is_from_mirror
from scheduling.external.team_rules import team_for
from scheduling.models import Allocation
from scheduling.verification import early_sightings, review
from scheduling.verification.rules.readings import binding

NODES_PER_WRITE = 25


@dataclass
class _Pods:
    """The pods with claims on some nodes. Each mapping is by the pod's UID."""

    live: dict[str, Pod]
    ended: dict[str, Pod]
    homes: Mapping[str, str]  # the ledger's node for each of Kubernetes'
    given: dict[str, Given] = field(default_factory=dict)
    unknown: dict[str, str] = field(default_factory=dict)  # why it cannot be checked

    def shared(self) -> set[str]:
        users = Counter(key for each in self.live.values() for key in each.claims)
        return {
            uid
            for uid, each in self.given.items()
            if each.is_share or any(users[key] > 1 for key in each.claims)
        }


def sync_allocations(lease: Lease, names: Collection[str], delta: cache.Delta) -> None:
    """Brings the allocations of these nodes, as Kubernetes names them, in line with the cache."""
    mirror = lease.mirror
    uids = [node.uid for node in cache.by_key(mirror, objects.Node, names).values()]
    linked = mirror.nodes.filter(node__mirror=mirror.name).values_list("node", flat=True)
    ours = sorted(set(bulk.filter_in(linked, "remote_id", uids)))
    for some in bulk.chunks(ours, NODES_PER_WRITE):
        with lease.write_transaction():
            record_on(mirror, some, delta)
            look_soon(some)


@trail.requires_write
def record_on(mirror: Mirror, nodes: Collection[str], delta: cache.Delta | None) -> None:
    """Takes the ledger's names, and checks them under the lock: an agent may take over a node.

    With no `delta`, pods that have left the cache are left to the sync, which knows how they ended.
    """
    rows = mirror.nodes.filter(node__in=nodes, node__mirror=mirror.name)
    homes = {row.description.name: str(row.node_id) for row in rows}
    pods = _load(mirror, homes, delta or cache.Delta())
    recorded = _recorded(sorted(set(homes.values())))
    _record(mirror, pods, {uid: e for uid, e in recorded.items() if delta or uid in pods.live})


def end_on(mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
    ours = _recorded([node.name for node in nodes])
    external_allocations.end(list(ours.values()), actor=mirror.actor, reason=why)


def move(*, old: str, new: str) -> None:
    external_allocations.move(list(_recorded([old]).values()), new)


def _recorded(nodes: Sequence[str]) -> dict[str, Allocation]:
    live = external_allocations.live(KUBERNETES, nodes)
    return {uid: each for (_, uid), each in live.items() if is_from_mirror(each)}


def _load(mirror: Mirror, homes: Mapping[str, str], delta: cache.Delta) -> _Pods:
    live = {pod.uid: pod for its in cache.by_node(mirror, Pod, homes).values() for pod in its}
    pods = _Pods(live, {uid: pod for uid, pod in delta.ended.items() if pod.node in homes}, homes)
    every = [*live.values(), *pods.ended.values()]
    keys = {key for pod in every for key in pod.claims}
    now = {key: [claim] for key, claim in cache.by_key(mirror, Claim, keys).items()}
    ever = {key: [*now.get(key, ()), *reversed(delta.past_claims.get(key, ()))] for key in keys}
    slices = cache.by_node(mirror, Slice, homes)
    devices = {name: _devices(slices[name]) for name in homes}
    cutting = [homes[name] for name, its in devices.items() if any(e.place for e in its.values())]
    cut = mig.seen_beside_pods(cutting)
    for pod in every:
        try:
            if given := claims.given_to(pod, ever, devices[pod.node], cut.get(pod.uid, {})):
                pods.given[pod.uid] = given
        except claims.Unknown as why:
            pods.unknown[pod.uid] = f"The pod {pod.namespace}/{pod.name} is not checked: {why}."
    return pods


def _devices(slices: Sequence[Slice]) -> claims.Devices:
    current = descriptions.current_slices(slices)
    return {(each.pool, device.name): device for each in current for device in each.devices}


def _record(mirror: Mirror, pods: _Pods, recorded: Mapping[str, Allocation]) -> None:
    staying = {uid: each for uid, each in recorded.items() if _goes_on(each, uid, pods)}
    over = {uid: each for uid, each in recorded.items() if uid not in staying}
    _end(mirror, over, pods)
    brief = _start(mirror, _never_recorded(pods), pods)
    _end(mirror, brief, pods)
    new = _start(mirror, (pods.given.keys() & pods.live.keys()) - staying.keys(), pods)
    live = staying | new
    stopping = [e for uid, e in live.items() if pods.live[uid].is_stopping and not e.stopping_since]
    if stopping:
        external_allocations.note_stopping(stopping, actor=mirror.actor)
    sharing = [live[uid] for uid in pods.shared() & live.keys() if not live[uid].shared]
    for each in sharing:
        each.shared = True
    bulk.update(sharing, ["shared"])
    unchecked = {uid: why for uid, why in pods.unknown.items() if uid not in live}
    cache.set_warnings(mirror, Pod, pods.homes, unchecked)
    changed = [*over.values(), *brief.values(), *new.values(), *stopping, *sharing]
    if names := sorted({each.node_id for each in changed}):
        nodes_changed.send(Node, names=names)
        review.review_nodes(names)
        early_sightings.poll_for_matched(names)


def _goes_on(allocation: Allocation, uid: str, pods: _Pods) -> bool:
    """A pod keeps its GPUs while they cannot be looked up, as when the driver restarts."""
    if uid not in pods.live or pods.homes[pods.live[uid].node] != allocation.node_id:
        return False
    held = {task: tuple(uuids) for task, uuids in allocation.gpus_by_task.items()}
    return uid not in pods.given or pods.given[uid].gpus == held


def _never_recorded(pods: _Pods) -> list[str]:
    """The pods that began and ended between two turns."""
    keys = {binding(KUBERNETES, uid): uid for uid in pods.ended.keys() & pods.given.keys()}
    bindings = Allocation.objects.exclude(binding="").values_list("binding", flat=True)
    known = set(bulk.filter_in(bindings, "binding", keys))
    return [uid for key, uid in keys.items() if key not in known]


def _start(mirror: Mirror, uids: Collection[str], pods: _Pods) -> dict[str, Allocation]:
    if not uids:
        return {}
    starting = [pods.live.get(uid) or pods.ended[uid] for uid in uids]
    starting.sort(key=lambda pod: (pod.scheduled, pod.namespace, pod.name))
    shared = pods.shared()
    assigned = [
        _allocation(mirror, pod, pods.given[pod.uid], pods.homes[pod.node], pod.uid in shared)
        for pod in starting
    ]
    started = external_allocations.start(assigned, actor=mirror.actor)
    return {pod.uid: each for pod, each in zip(starting, started, strict=True)}


def _allocation(
    mirror: Mirror, pod: Pod, given: Given, node: str, is_shared: bool
) -> external_allocations.ExternalAllocation:
    team = team_for(KUBERNETES, namespace=pod.namespace)
    job = external_allocations.ExternalJob(
        KUBERNETES, f"{mirror}/{pod.uid}", pod.name, pod.namespace, team
    )
    placement = Placement(GROUP, 0, node, {task: (uuids,) for task, uuids in given.gpus.items()})
    claim = external_allocations.Claim(pod.scheduled, not_before=mirror.synced_at)
    return external_allocations.ExternalAllocation(
        job, pod.uid, placement, trail.now(), is_shared, claim=claim
    )


def _end(mirror: Mirror, allocations: Mapping[str, Allocation], pods: _Pods) -> None:
    by_reason, codes = defaultdict[str, list[Allocation]](list), {}
    for uid, each in allocations.items():
        reason = "Its devices are other GPUs now." if uid in pods.live else "Its pod was deleted."
        if pod := pods.ended.get(uid):
            if pod.is_stopping:
                each.ending = Allocation.Ending.STOPPED
            if pod.exit_code is not None:
                codes[each.id], reason = pod.exit_code, "Its pod has ended."
        by_reason[reason].append(each)
    for reason, some in by_reason.items():
        external_allocations.end(some, actor=mirror.actor, exit_codes=codes, reason=reason)

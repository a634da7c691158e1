"""Taking cards out of service in Kubernetes, and stopping pods there.

A card gets taints where those are enough to keep work off it. Otherwise its node is cordoned.
"""

import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from datetime import timedelta

from gpuledger.integrations.kubernetes import (
    allocations,
    cache,
    cordons,
    evictions,
    mig,
    objects,
    replies,
    taints,
)
from gpuledger.integrations.kubernetes.client import Client, KubernetesError, connect
from gpuledger.integrations.kubernetes.descriptions import current_slices
from gpuledger.integrations.kubernetes.taints import Device, Taints
from gpuledger.integrations.mirrors.acting import MirrorCluster
from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_common import bulk
from inventory.models import Gpu, Node
from inventory.watched_nodes import give_back_command
from scheduling.acting.clusters import Memo, Outcome, Refused, Standing
from scheduling.models.acting import Removal, SchedulerAction

SLICES = "/apis/resource.k8s.io/v1/resourceslices"
NAME = "node"  # in the memo
NODE_WORDS = {
    Standing.IN_SERVICE: "{} takes new pods in Kubernetes.",
    Standing.PUT_BACK: "Someone uncordoned {} in Kubernetes.",
    Standing.OURS: "gpuledger cordoned {} in Kubernetes.",
    Standing.THEIRS: "Someone else has cordoned {} in Kubernetes, and it stays so.",
}


class KubernetesCluster(MirrorCluster):
    takes_cards = True
    look_every = timedelta(minutes=1)  # the mirror does not watch DeviceTaintRules

    def take_out(self, removal: Removal, memo: Memo) -> Outcome:
        return self._connected(memo, lambda client: self._read(client, removal, memo).take_out())

    def look(self, removal: Removal, memo: Memo) -> Outcome:
        return self._connected(memo, lambda client: self._read(client, removal, memo).outcome())

    def give_back(self, removal: Removal, memo: Memo) -> Outcome:
        return self._connected(memo, lambda client: self._give_back(client, removal, memo))

    def undo_command(self, removal: Removal, name: str) -> str:
        delete = ["kubectl", "delete", "devicetaintrules", "-l", taints.selector(removal.memo)]
        commands = [shlex.join(delete)] if removal.memo.get(taints.SEEN) else []
        if cordons.NOTE in removal.memo or not commands:
            commands.append(give_back_command(self.scheduler, name))
        return " && ".join(commands)

    def hides_second_cordon(self, removal: Removal) -> bool:
        return cordons.NOTE in removal.memo

    def cards_cut_on_demand(self, nodes: Collection[str]) -> Collection[str]:
        return mig.cards_cut_on_demand(self.mirror, nodes)

    def follow_slices(self, nodes: Collection[str]) -> None:
        cutting = set(mig.cards_cut_on_demand(self.mirror, nodes).values())
        for some in bulk.chunks(sorted(cutting)):
            allocations.record_on(self.mirror, some, None)

    def stop(self, action: SchedulerAction, memo: Memo) -> str:
        if not (node := self._name_of(action.node)):
            raise Refused(f"Kubernetes no longer has the node {action.node}.")
        with connect(endpoint_of(self.mirror), memo.save) as client:
            if not (pod := evictions.running_pod(client, node, action.parameters["id"])):
                return f"The pod {action.parameters['name']} has stopped, or is stopping."
            evictions.evict(client, pod)
        return f"Kubernetes is evicting the pod {pod.name}."

    def _connected(self, memo: Memo, step: Callable[[Client], Outcome]) -> Outcome:
        # Saving the memo renews the worker's claim on the node.
        with connect(endpoint_of(self.mirror), memo.save) as client:
            # The kubelet writes its node often, so one clash is no failure.
            with suppress(cordons.NodeChanged):
                return step(client)
            return step(client)

    def _read(self, client: Client, removal: Removal, memo: Memo) -> "_NodeState":
        name = self._name_of(removal.node)
        if not (name and (node := cordons.read_node(client, name))):
            raise KubernetesError(f"Kubernetes no longer has the node {removal.node}.")
        memo[NAME] = name
        return _NodeState(self.mirror, client, node, removal, memo)

    def _give_back(self, client: Client, removal: Removal, memo: Memo) -> Outcome:
        """The node may have left the mirror or the cluster since, and its rules outlive it."""
        node = cordons.read_node(client, memo[NAME]) if NAME in memo else None
        outcome = _of_node(
            cordons.lift(client, node, memo) if node else Standing.IN_SERVICE, removal
        )
        if taints.MARK in memo:
            (tainted := Taints(client, memo)).keep_only({})
            if tainted.edited:
                text = f"Someone has edited the DeviceTaintRule {tainted.edited[0]}, so it stays."
                outcome = Outcome(Standing.THEIRS, text)
        memo.clear()
        return outcome

    def _name_of(self, node: Node) -> str:
        return self.names([node]).get(node.name, "")


class _NodeState:
    """A removal's node, its devices and our taints on them, as the cluster has them now."""

    def __init__(
        self, mirror: Mirror, client: Client, node: cordons.Node, removal: Removal, memo: Memo
    ) -> None:
        self._client, self._node, self._removal, self._memo = client, node, removal, memo
        self._standing = cordons.standing(node, memo)
        self._taints = Taints(client, memo)
        can_taint = removal.gpus and not self._taints.obstacle
        self._published = dict(_published(client, node.metadata.name)) if can_taint else {}
        self._devices = self._devices_by_gpu()
        self._users = list(_users(mirror, node.metadata.name)) if can_taint else []

    def take_out(self) -> Outcome:
        """Adds what is missing before it drops what is not needed, so that there is no gap."""
        removal, memo = self._removal, self._memo
        wanted = {device: uuid for uuid, its in self._devices.items() for device in its}
        self._taints.add(wanted, removal.reason)
        if not (removal.is_whole or self._why_taints_fall_short()):
            self._standing = cordons.lift(self._client, self._node, memo)
        elif not self._node.spec.unschedulable:
            cordons.cordon(self._client, self._node, memo, removal.reason)
            self._standing = Standing.OURS
        self._taints.keep_only(wanted)
        self._taints.was_one_deleted = False  # it has been made again
        return self.outcome()

    def outcome(self) -> Outcome:
        removal, standing = self._removal, self._standing
        why = self._why_taints_fall_short()
        if standing == Standing.OURS and why and not removal.is_whole:
            return Outcome(
                standing, f"gpuledger cordoned all of {removal.node} in Kubernetes, since {why}."
            )
        if standing == Standing.OURS:
            return _of_node(standing, removal)
        if self._taints.was_one_deleted and standing != Standing.THEIRS:
            text = f"Someone deleted a DeviceTaintRule of gpuledger's for {removal.node}."
            return Outcome(Standing.PUT_BACK, text)
        if why and self._taints.edited and standing == Standing.IN_SERVICE:
            return Outcome(standing, f"Someone edited a DeviceTaintRule for {removal.node}.")
        if removal.is_whole or why or not (removal.gpus or self._taints.rules):
            return _of_node(standing, removal)
        uuids = sorted({each.gpu for each in self._taints.rules.values()})
        cards = uuids[0] if len(uuids) == 1 else f"{len(uuids):,} GPUs"
        text = f"gpuledger tainted {cards} in Kubernetes. The rest of {removal.node} is as it was."
        return Outcome(Standing.OURS, text)

    def _why_taints_fall_short(self) -> str:
        if not self._removal.gpus:
            return ""
        if objects.node_of(self._node).has_plugin_gpus:
            return "a device plugin hands out its GPUs"
        if any(each.is_passed_through for each in self._published.values()):
            return "its GPUs can be passed to virtual machines"
        for uuid, devices in self._devices.items():
            if not devices:
                return self._taints.obstacle or f"no ResourceSlice has {uuid}"
            if not devices <= self._taints.rules.keys():
                return self._taints.obstacle or f"{uuid} has no taint"
            if way := self._way_past_taints(uuid):
                return way
        return ""

    def _way_past_taints(self, uuid: str) -> str:
        """A taint stops only new allocations, and only if the scheduler has that feature on."""
        for device, claim, pod in self._users:
            if device in self._devices[uuid]:
                if len(claim.pods) > 1 or claim.is_for_a_group:
                    return f"more pods could share the claim {claim.key}, which has {uuid}"
                if pod.scheduled > self._taints.rules[device].created:
                    return f"the pod {pod.namespace}/{pod.name} got {uuid} despite its taint"
        return ""

    def _devices_by_gpu(self) -> dict[str, set[Device]]:
        """A card's devices include its MIG slices. A slice with none of its own has its card's."""
        known = defaultdict[str, set[Device]](set)
        for device, about in self._published.items():
            for uuid in filter(None, (about.uuid, about.parent)):
                known[uuid].add(device)
        # A driver withdraws its devices while it restarts, and they come back under their names.
        for device, rule in self._taints.rules.items():
            if device not in self._published:
                known[rule.gpu].add(device)
        uuids = self._removal.gpus
        parents = dict(Gpu.objects.filter(uuid__in=uuids).values_list("uuid", "parent"))
        return {uuid: known[uuid] or known[parents.get(uuid) or uuid] for uuid in uuids}


def _published(client: Client, node: str) -> Iterator[tuple[Device, objects.Device]]:
    reply = client.get(SLICES, fieldSelector=f"spec.nodeName={node},spec.driver={objects.DRIVER}")
    page = client.decoded(reply, replies.Page[replies.ResourceSlice], "list resourceslices")
    slices = list(filter(None, map(objects.slice_of, page.items or ())))
    for each in current_slices(slices):
        yield from ((Device(each.pool, device.name), device) for device in each.devices)


def _users(mirror: Mirror, node: str) -> Iterator[tuple[Device, objects.Claim, objects.Pod]]:
    """As last synced. A claim with admin access, or that tolerates taints, is meant to get in."""
    pods = [e for e in cache.by_node(mirror, objects.Pod, [node])[node] if not e.has_ended]
    claims = cache.by_key(mirror, objects.Claim, {key for pod in pods for key in pod.claims})
    for pod in pods:
        for claim in filter(None, map(claims.get, pod.claims)):
            for each in claim.results:
                if not (each.is_admin or each.tolerates_taints):
                    yield Device(each.pool, each.device), claim, pod


def _of_node(standing: Standing, removal: Removal) -> Outcome:
    return Outcome(standing, NODE_WORDS[standing].format(removal.node))

"""MIG slices that the driver cuts as a pod starts, and destroys as it ends.

The driver publishes only where such a slice will be. The node's agent says which UUID is there.
"""

from collections.abc import Collection

from gpuledger.integrations.kubernetes.objects import Place
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_agent.observation import KUBERNETES
from gpuledger_common import bulk
from inventory.models import LastObservation


def cards_cut_on_demand(mirror: Mirror, nodes: Collection[str]) -> dict[str, str]:
    """Each such card of these nodes, with its node."""
    rows = mirror.nodes.filter(description_json__contains='"has_unnamed_slices":true')
    return {
        gpu.uuid: str(row.node_id)
        for row in bulk.filter_in(rows, "node", nodes)
        for gpu in row.description.fingerprint.gpus
        if gpu.has_unnamed_slices
    }


def seen_beside_pods(nodes: Collection[str]) -> dict[str, dict[Place, str]]:
    """By the UID of each running pod, its node's slices.

    Before a pod runs and after it, the slice in its place may be another pod's.
    """
    found: dict[str, dict[Place, str]] = {}
    latest = LastObservation.objects.select_related("node__last_fingerprint")
    for last in bulk.filter_in(latest, "node", nodes):
        gpus = last.node.fingerprint.gpus if last.node.fingerprint else ()
        cut = {
            Place(gpu.parent, gpu.profile_id, gpu.placement_start): gpu.uuid
            for gpu in gpus
            if gpu.parent and gpu.profile_id is not None and gpu.placement_start is not None
        }
        running = (each for each in last.observation.workloads if each.scheduler == KUBERNETES)
        found |= {each.scheduler_id: cut for each in running}
    return found

"""Why a node, or some of its cards, should get no new work."""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import Q

from gpuledger_common import bulk
from inventory.models import Gpu, Node
from inventory.models.gpus import FAULTY, MISSING
from inventory.models.nodes import IN_MAINTENANCE, WATCHED, cordon_text
from scheduling.models.acting import (
    CARD_CORDON,
    FAULT,
    MAINTENANCE,
    NODE_CORDON,
    Causes,
    gpus_of,
    is_whole,
)

# A card that fell off the bus may still be on offer there, until someone accounts for it.
_COUNTS = Q(present=True) | MISSING & Q(parent=None, departure="")


def causes_of(nodes: Sequence[Node]) -> dict[str, Causes]:
    """The causes of each node that has any."""
    live = {node.name: node for node in nodes if node.state != Node.State.RETIRED}
    found = defaultdict[str, Causes](dict)
    for name, node in live.items():
        if node.cordoned:
            found[name][NODE_CORDON] = f"{name} is {cordon_text(node.cordon_reason)}"
        if node.maintenance_until:
            found[name][MAINTENANCE] = f"{name} is in maintenance"
    gpus = Gpu.objects.filter(_COUNTS, Q(cordoned=True) | FAULTY).order_by("uuid")
    columns = ("uuid", "node_id", "cordoned", "cordon_reason", "fault", "held_fault")
    bad = list(bulk.filter_in(gpus.values_list(*columns, named=True), "node", live))
    for gpu in bad:
        if gpu.cordoned:
            text = f"{gpu.uuid} is {cordon_text(gpu.cordon_reason)}"
            found[gpu.node_id][CARD_CORDON + gpu.uuid] = text
        # A fault that a mirror reported came from the scheduler, which avoids that card already.
        if gpu.held_fault or (gpu.fault and not live[gpu.node_id].is_only_mirrored):
            found[gpu.node_id][FAULT + gpu.uuid] = f"{gpu.uuid} is faulty: {gpu.fault.rstrip('.')}"
    slices = Gpu.objects.filter(present=True).values_list("uuid", "node", "parent")
    for uuid, name, card in bulk.filter_in(slices, "parent", [gpu.uuid for gpu in bad]):
        for prefix in CARD_CORDON, FAULT:
            if f"{prefix}{card}" in found.get(name, ()):
                found[name][prefix + uuid] = ""
    return dict(found)


def automatic(causes: Causes, *, by_card: bool) -> Causes:
    """The faults that would take out more than an operator's own causes do."""
    chosen = {key: text for key, text in causes.items() if not key.startswith(FAULT)}
    if is_whole(chosen) or (chosen and not by_card):
        return {}
    covered = {*chosen, *(FAULT + uuid for uuid in gpus_of(chosen))}
    return {key: text for key, text in causes.items() if key not in covered}


def suspects() -> set[str]:
    """The watched nodes that may have a cause. Each query reads a small index."""
    names = {
        *Node.objects.filter(cordoned=True).values_list("name", flat=True),
        *Node.objects.filter(IN_MAINTENANCE).values_list("name", flat=True),
        *Gpu.objects.filter(cordoned=True).values_list("node", flat=True),
        *Gpu.objects.filter(FAULTY).values_list("node", flat=True),
    }
    watched = Node.objects.filter(WATCHED).values_list("name", flat=True)
    return set(bulk.filter_in(watched, "name", names))

"""Why a node, or some of its cards, should get no new work."""

from collections import defaultdict
from collections.abc import Sequence

from django.db.models import Q

from gpuledger_common import bulk
from inventory.models import Gpu, Node
from inventory.models.gpus import FAULTY, MISSING
from inventory.models.nodes import IN_MAINTENANCE, WATCHED, cordon_text
from scheduling.models.acting import CARD_CORDON, FAULT, MAINTENANCE, NODE_CORDON, Causes

# A card that fell off the bus may still be on offer there, until someone accounts for it.
_COUNTS = Q(present=True) | MISSING & Q(parent=None, departure="")
_OWN_SOURCES = (Node.Source.AGENT, Node.Source.DECLARED)


def causes_of(nodes: Sequence[Node]) -> dict[str, Causes]:
    """The causes of each node that has any. An operator's come first."""
    live = {node.name: node for node in nodes if node.state != Node.State.RETIRED}
    found = defaultdict[str, Causes](dict)
    for name, node in live.items():
        if node.cordoned:
            found[name][NODE_CORDON] = f"{name} is {cordon_text(node.cordon_reason)}"
        if node.maintenance_until:
            found[name][MAINTENANCE] = f"{name} is in maintenance"
    gpus = Gpu.objects.filter(_COUNTS, Q(cordoned=True) | FAULTY).order_by("uuid")
    columns = ("uuid", "node_id", "parent", "cordoned", "cordon_reason", "fault", "held_fault")
    bad = list(bulk.filter_in(gpus.values_list(*columns, named=True), "node", live))
    cordoned = {gpu.uuid: gpu for gpu in bad if gpu.cordoned}
    for uuid, gpu in cordoned.items():
        found[gpu.node_id][CARD_CORDON + uuid] = f"{uuid} is {cordon_text(gpu.cordon_reason)}"
    slices = Gpu.objects.filter(present=True).order_by("uuid").values_list("uuid", "node")
    for uuid, name in bulk.filter_in(slices, "parent", cordoned):
        found[name].setdefault(CARD_CORDON + uuid, "")
    faulty = {gpu.uuid for gpu in bad if gpu.fault}
    for gpu in bad:
        # A fault that a mirror reported came from the scheduler, which avoids that card already.
        is_news = gpu.held_fault or live[gpu.node_id].source in _OWN_SOURCES
        if gpu.fault and is_news:
            text = f"{gpu.uuid} is faulty: {gpu.fault.rstrip('.')}"
            found[gpu.node_id][FAULT + gpu.uuid] = "" if gpu.parent in faulty else text
    return dict(found)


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

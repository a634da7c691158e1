from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import render

from gpuledger.dashboard.http import Request, page, paged
from gpuledger.dashboard.selectors import events, findings, fleet, gpus, jobs
from inventory.models import Node
from inventory.selectors import get_node, in_state


@page
def list_nodes(request: Request) -> HttpResponse:
    nodes = Node.objects.select_related("agent").defer("fingerprint_json").order_by("name")
    if text := request.GET.get("q", "").strip():
        nodes = nodes.filter(Q(name__icontains=text) | Q(datacenter=text) | Q(pool=text))
    if state := request.GET.get("state"):
        nodes = nodes.filter(in_state(state))
    found = paged(request, nodes)
    tiles = fleet.tiles(Node.objects.filter(name__in=[node.name for node in found]))
    context = {
        "page": found,
        "rows": [(node, tiles[node.name]) for node in found],
        "states": Node.State.values,
    }
    return render(request, "dashboard/nodes.html", context)


@page
def show_node(request: Request, name: str) -> HttpResponse:
    node = get_node(name)
    # Slices come and go by design, so those that have gone are left to the GPU list.
    cards = node.gpus.filter(Q(present=True) | Q(parent=None))
    open_findings = list(findings.worst_first().filter(node=node, closed_at=None))
    context = {
        "node": node,
        "findings": open_findings,
        "gpus": gpus.gpu_rows(gpus.slices_under_cards(gpus.with_status(cards))),
        "page": paged(request, jobs.newest_allocations().filter(node=node, ended_at=None)),
        "events": events.recent(node=node.name),
    }
    return render(request, "dashboard/node.html", context)

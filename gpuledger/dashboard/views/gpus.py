from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import render

from gpuledger.dashboard.http import Request, page, paged
from gpuledger.dashboard.selectors import events, findings, gpus, jobs
from inventory.models import Gpu
from inventory.selectors import get_gpu, search_gpus


@page
def list_gpus(request: Request) -> HttpResponse:
    matches = search_gpus(request.GET.get("q", "")).order_by("node", "index", "uuid")
    if model := request.GET.get("model"):
        matches = matches.filter(model=model)
    found = paged(request, gpus.with_status(matches, only=request.GET.get("status", "")))
    context = {"page": found, "gpus": gpus.gpu_rows(found), "statuses": sorted(gpus.Status)}
    return render(request, "dashboard/gpus.html", context)


@page
def show_gpu(request: Request, uuid: str) -> HttpResponse:
    uuid = get_gpu(uuid).uuid
    family = gpus.with_status(Gpu.objects.filter(Q(uuid=uuid) | Q(parent=uuid, present=True)))
    (gpu, holder), *slices = gpus.gpu_rows(gpus.slices_under_cards(family))
    nearby = findings.worst_first().filter(node=gpu.node_id, closed_at=None)
    context = {
        "gpu": gpu,
        "holder": holder,
        "slices": slices,
        "findings": [finding for finding in nearby if uuid in finding.gpus],
        "page": paged(request, jobs.newest_allocations().filter(holdings__gpu=gpu)),
        "events": events.recent(node=gpu.node_id, gpu=uuid),
    }
    return render(request, "dashboard/gpu.html", context)

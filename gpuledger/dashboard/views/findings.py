from django.http import HttpResponse
from django.shortcuts import render

from audit.refusals import NotFound
from gpuledger.dashboard.http import Request, page, paged
from gpuledger.dashboard.selectors import events, findings, gpus
from inventory.models import Gpu


@page
def list_findings(request: Request) -> HttpResponse:
    matches = findings.worst_first()
    if state := request.GET.get("state"):
        matches = matches.filter(closed_at__isnull=state == "open")
    if text := request.GET.get("q", "").strip():
        matches = matches.filter(summary__icontains=text) | matches.filter(node=text)
    context = {"page": paged(request, matches), "states": ["open", "closed"]}
    return render(request, "dashboard/findings.html", context)


@page
def show_finding(request: Request, id: str) -> HttpResponse:
    is_number = id.isdecimal() and len(id) < 19
    finding = findings.worst_first().filter(pk=id).first() if is_number else None
    if not finding:
        raise NotFound(f"There is no finding {id}.")
    involved = gpus.with_status(Gpu.objects.filter(uuid__in=finding.gpus).order_by("index"))
    history = events.matching({"node": finding.node_id, "subject": "finding."})
    context = {
        "card": findings.cards([finding])[0],
        "gpus": gpus.gpu_rows(involved),
        "events": history.filter(after__contains=f'"finding":"{finding.pk}"')[: events.RECENT],
    }
    return render(request, "dashboard/finding.html", context)

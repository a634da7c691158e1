from django.contrib import messages
from django.db.models import Q
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render

from accounts.roles import Role
from gpuledger.dashboard.actions import offers
from gpuledger.dashboard.forms import ImportForm
from gpuledger.dashboard.http import Request, page, refusal_shown_in
from gpuledger.dashboard.lists import allocations
from gpuledger.dashboard.lists.nodes import NODES
from gpuledger.dashboard.pictures.topology import topology
from gpuledger.dashboard.selectors import events, findings, gpus, workloads
from inventory.importing import import_gpus
from inventory.models import LastObservation
from inventory.nodes import Replacement
from inventory.selectors import get_node
from scheduling.acting.status import actions_on, watching_of
from scheduling.status import OPEN

FINDINGS_SHOWN = 5


@page
def list_nodes(request: Request) -> HttpResponseBase:
    return NODES.respond(request)


@page
def show_node(request: Request, name: str) -> HttpResponse:
    node = get_node(name)
    # Slices come and go by design, so absent slices are shown only in the GPU list.
    shown = node.gpus.filter(Q(present=True) | Q(parent=None, written_off=False))
    rows = gpus.rows_for(shown.values_list("pk", flat=True))
    groups = {group.id: group for group in node.groups.all()}
    last = LastObservation.objects.filter(node=node).first()
    open_findings = list(findings.worst_first().filter(OPEN, node=node))
    # An absent GPU is folded away, unless it is held or a finding is about it.
    missed = {uuid for finding in open_findings for uuid in finding.gpus}
    absent = [row for row in rows if not (row.present or row.holders or row.uuid in missed)]
    listed = gpus.by_group(row for row in rows if row not in absent)
    context = {
        "node": node,
        "actions": list(offers.for_node(node, request.user.actor)),
        "watching": watching_of([node]).get(node.name),
        "scheduler_actions": actions_on(node.name),
        "findings": open_findings[:FINDINGS_SHOWN],
        "finding_count": len(open_findings),
        "groups": [(groups.get(members[0].group), members) for members in listed],
        "absent": absent,
        "topology": topology(node.fingerprint.gpus if node.fingerprint else (), rows),
        "observation": last and last.observation,
        "workloads": workloads.workload_rows(last, open_findings, rows) if last else [],
        "allocations": allocations.excerpt(node=node.name, state="live"),
        "events": events.recent(node=node.name),
    }
    return render(request, "dashboard/node.html", context)


@page
def import_node(request: Request) -> HttpResponse:
    request.user.actor.require(Role.OPERATOR)
    form = ImportForm(request.POST or None, initial={"name": request.GET.get("name")})
    context: dict[str, object] = {"form": form}
    if form.is_valid():
        with refusal_shown_in(form):
            try:
                return _import(request, form)
            except Replacement as replacement:
                held = gpus.all_holders(replacement.removed).items()
                holders = [(uuid, each.name) for uuid, its in held for each in its]
                context |= {"replacement": replacement, "holders": holders}
    return render(request, "dashboard/import.html", context)


def _import(request: Request, form: ImportForm) -> HttpResponse:
    confirmed = request.POST.get("confirmed", "")
    node, warnings = import_gpus(actor=request.user.actor, confirmed=confirmed, **form.cleaned_data)
    messages.success(request, f"The GPUs of {node} were declared.")
    for warning in warnings:
        messages.warning(request, warning)
    return redirect("node", node.name)

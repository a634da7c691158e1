from django.contrib import messages
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import redirect, render

from gpuledger.api.report_urls import report_variables
from gpuledger.dashboard.actions import offers
from gpuledger.dashboard.forms import ReportForm
from gpuledger.dashboard.http import Request, page, refusal_shown_in
from gpuledger.dashboard.lists.allocations import ALLOCATIONS
from gpuledger.dashboard.selectors import comparisons, events, findings
from gpuledger_common import ledger_time
from scheduling.handover import status as handovers
from scheduling.lifecycle import stop_warnings
from scheduling.selectors import get_allocation
from scheduling.verification import reports, share_use
from scheduling.verification.rules.types import Verdict

LEVELS = {Verdict.VERIFIED: messages.SUCCESS, Verdict.DRIFT: messages.ERROR}


@page
def list_allocations(request: Request) -> HttpResponseBase:
    return ALLOCATIONS.respond(request)


@page
def show_allocation(request: Request, id: str) -> HttpResponse:
    allocation = get_allocation(id)
    form = ReportForm(allocation, request.POST or None)
    if form.is_valid():
        with refusal_shown_in(form):
            return _report(request, id, **form.cleaned_data)
    job = allocation.job
    its_findings = list(findings.worst_first().filter(allocation=allocation)[:10])
    # Findings that closed when the allocation ended still explain its last verdict.
    standing = [each for each in its_findings if each.closed_at in (None, allocation.ended_at)]
    seconds = allocation.seconds_by_verdict(ledger_time.now())
    warnings = () if allocation.ended_at else stop_warnings.of_jobs([job.id]).get(job.id, ())
    handover = handovers.of_allocation(allocation, request.user.actor)
    context = {
        "allocation": allocation,
        "comparison": comparisons.of_allocation(allocation, standing, request.user.actor),
        "seconds": {str(verdict): round(each) for verdict, each in seconds.items()},
        "actions": list(offers.for_allocation(allocation, request.user.actor)),
        "memory_used_mib": share_use.memory_used([allocation]).get(id),
        "stop_warnings": [e for e in warnings if e.allocation_id in (None, id)],
        "handovers": [handover] if handover else (),
        "nomad_id": allocation.allocated.scheduler_id,
        "form": form,
        "env": allocation.env | report_variables(request, id),
        "is_owner": request.user.actor.may_see(job),
        "findings": its_findings,
        "events": events.recent(allocation=id),
    }
    return render(request, "dashboard/allocation.html", context)


def _report(request: Request, id: str, text: str, task: str = "") -> HttpResponse:
    judgement, error = reports.report_container(
        id=id, text=text, task=task, actor=request.user.actor
    )
    what = "The report holds an error, which verifies nothing" if error else "Report recorded"
    level = LEVELS.get(judgement.verdict, messages.WARNING)
    messages.add_message(request, level, f"{what}. The verdict is {judgement.verdict}.")
    return redirect("allocation", id)

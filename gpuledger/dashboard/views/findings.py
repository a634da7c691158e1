from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render

from accounts.roles import Role
from audit import chain
from audit.models import Event
from gpuledger.dashboard.actions import offers
from gpuledger.dashboard.actions.findings import AcknowledgeAll
from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.lists.findings import FINDINGS
from gpuledger.dashboard.selectors import comparisons, events, findings, gpus
from gpuledger_common.transactions import consistent_read
from scheduling.acting.status import actions_for_finding
from scheduling.models import Finding
from scheduling.selectors import get_finding
from scheduling.status import OPEN, UNACKNOWLEDGED
from scheduling.verification.triage import workload_of

NEARBY = 5


@page
def list_findings(request: Request) -> HttpResponseBase:
    unseen = FINDINGS.matching(request.GET).filter(UNACKNOWLEDGED).count()
    actions = []
    if unseen and request.user.actor.can(Role.OPERATOR):
        newest = chain.head().number
        actions.append(AcknowledgeAll(target=[request.GET.urlencode() or "page=1"], newest=newest))
    return FINDINGS.respond(request, actions=actions, unseen=unseen)


@page
@consistent_read()  # Its dialogs must note the finding just as the page shows it.
def show_finding(request: Request, id: str) -> HttpResponse:
    finding = get_finding(id)
    workload = workload_of(finding)
    involved = gpus.rows_for(finding.gpus)
    nearby = findings.worst_first().filter(OPEN, node=finding.node_id)
    context = {
        "finding": finding,
        "comparison": comparisons.of_finding(finding, workload, request.user.actor),
        "gpus": involved,
        "affected": findings.others_affected(finding, involved),
        "actions": list(offers.for_finding(finding, workload, involved, request.user.actor)),
        "findings": nearby.exclude(pk=finding.pk)[:NEARBY],
        "scheduler_actions": actions_for_finding(finding),
        "events": _history(finding),
    }
    return render(request, "dashboard/finding.html", context)


def _history(finding: Finding) -> list[Event]:
    nearby = events.matching({"node": finding.node_id, "subject": "finding."})
    return list(nearby.filter(after__contains=f'"finding":"{finding.pk}"')[: events.RECENT])

from dataclasses import replace

from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render

from gpuledger.dashboard.actions import offers
from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.listing import in_order
from gpuledger.dashboard.lists import allocations
from gpuledger.dashboard.lists.jobs import JOBS
from gpuledger.dashboard.selectors import events, findings, jobs
from scheduling.asked import asked_by
from scheduling.handover import status as handovers
from scheduling.lifecycle import stop_warnings
from scheduling.lifecycle.next_steps import how_to_start
from scheduling.privacy import shows_request
from scheduling.selectors import get_job
from scheduling.starting.selectors import folder_of, units_of
from scheduling.status import OPEN

QUEUE_SHOWN = 5
UNITS_SHOWN = 50


@page
def list_jobs(request: Request) -> HttpResponseBase:
    actor = request.user.actor
    listing = replace(
        JOBS, rows=lambda ids: jobs.job_rows(in_order(jobs.without_text(), ids), actor)
    )
    if any(request.GET.values()):
        return listing.respond(request)
    queue = jobs.queued(jobs.without_text())
    waiting = [row for row in jobs.job_rows(queue[:QUEUE_SHOWN], actor) if row.why]
    return listing.respond(request, waiting=waiting, queue_length=queue.count())


@page
def show_job(request: Request, id: str) -> HttpResponse:
    job, actor = get_job(id), request.user.actor
    is_owner = actor.may_see(job)
    spec = job.spec if shows_request(job, actor) else None
    [row] = jobs.job_rows([job], actor, in_full=bool(spec))
    # Those that are held up come first.
    handed = sorted(handovers.of_job(job, actor), key=lambda each: not each.error)
    context = {
        "job": job,
        "row": row,
        "prospect": row.prospect,
        "stop_warnings": stop_warnings.of_jobs([job.id]).get(job.id),
        "units": units_of(job)[-UNITS_SHOWN:] if is_owner else (),
        "handovers": handed[:UNITS_SHOWN],
        "more_handovers": len(handed[UNITS_SHOWN:]),
        "folder": folder_of(job) if is_owner and job.started_by_agent else "",
        "funnels": jobs.funnels(row.why.funnel if row.why else ()),
        "is_owner": is_owner,
        "actions": list(offers.for_job(job, actor)),
        "spec": spec,
        "groups": [(group, asked_by(group)) for group in spec.demand.groups] if spec else (),
        "findings": findings.worst_first().filter(OPEN, allocation__job=job)[:10],
        "allocations": allocations.excerpt(job=job.id),
        "to_start": how_to_start(job) if is_owner else (),
        "events": events.recent(job=job.id),
    }
    return render(request, "dashboard/job.html", context)

from django.contrib import messages
from django.db.models import Q
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.views.decorators.http import require_POST

from gpuledger.dashboard.http import Request, page, paged
from gpuledger.dashboard.selectors import events, findings, jobs
from scheduling.asked import asked_by
from scheduling.models import Job
from scheduling.selectors import get_job
from scheduling.services import jobs as services

IN_QUEUE = "in the queue"


@page
def list_jobs(request: Request) -> HttpResponse:
    state = request.GET.get("state")
    matches = jobs.queue() if state == IN_QUEUE else jobs.newest_jobs()
    if state in Job.State.values:
        matches = matches.filter(state=state)
    if text := request.GET.get("q", "").strip():
        matches = matches.filter(
            Q(name__icontains=text) | Q(submitter__icontains=text) | Q(team=text) | Q(id=text)
        )
    found = paged(request, matches)
    context = {"page": found, "rows": jobs.job_rows(found), "states": [IN_QUEUE, *Job.State.values]}
    return render(request, "dashboard/jobs.html", context)


@page
def show_job(request: Request, id: str) -> HttpResponse:
    [(job, why, verdicts)] = jobs.job_rows([get_job(id)])
    context = {
        "job": job,
        "why": why,
        "verdicts": verdicts,
        "is_owner": request.user.actor.owns(submitter=job.submitter, team=job.team),
        "groups": [(group, asked_by(group)) for group in job.spec.demand.groups],
        "findings": findings.worst_first().filter(allocation__job=job, closed_at=None)[:10],
        "page": paged(request, jobs.newest_allocations().filter(job=job)),
        "events": events.recent(job=job.id),
    }
    return render(request, "dashboard/job.html", context)


@page
@require_POST
def stop_job(request: Request, id: str) -> HttpResponse:
    job = services.stop_job(id=id, reason=request.POST.get("reason", ""), actor=request.user.actor)
    messages.success(request, f"Job {job.name} is {job.state}.")
    return redirect("job", job.id)

from collections.abc import Sequence

from django.http import HttpResponse
from ninja import Router

from accounts.roles import Actor
from gpuledger.api import shapes
from gpuledger.api.http import Request, page, read_text, reply
from gpuledger.api.plans import plan_shape, read_variables
from scheduling.models import Job
from scheduling.selectors import allocations_of, get_job
from scheduling.services import jobs, queue, submission
from scheduling.spec.limits import MAX_JOB_BYTES

router = Router()


@router.post("/jobs")
def submit(request: Request, replace: bool = False, team: str = "") -> HttpResponse:
    job, reused, allocations, why = submission.submit_job(
        source=read_text(request, MAX_JOB_BYTES),
        variables=read_variables(request.GET.getlist("var")),
        team=team,
        replace=replace,
        actor=request.auth,
    )
    return reply(shapes.job(job, allocations, why, job.spec.warnings, request.auth, reused))


@router.post("/jobs/plan")
def plan(request: Request, node: str | None = None, team: str = "") -> HttpResponse:
    preview = submission.preview_job(
        source=read_text(request, MAX_JOB_BYTES),
        variables=read_variables(request.GET.getlist("var")),
        team=team,
        node=node,
        actor=request.auth,
    )
    return reply(plan_shape(*preview))


@router.get("/jobs")
def list_jobs(request: Request, state: Job.State | None = None, name: str = "") -> HttpResponse:
    filters = {key: value for key, value in (("state", state), ("name", name)) if value}
    rows = Job.objects.filter(**filters).defer("source", "spec_json")
    return page(request, rows, "number", lambda found: _present(found, request.auth))


@router.get("/jobs/{id}")
def show_job(request: Request, id: str) -> HttpResponse:
    return reply(_present([get_job(id)], request.auth)[0])


@router.delete("/jobs/{id}")
def stop(request: Request, id: str, reason: str = "") -> HttpResponse:
    job = jobs.stop_job(id=id, reason=reason, actor=request.auth)
    return reply(_present([job], request.auth)[0])


def _present(rows: Sequence[Job], viewer: Actor) -> list[shapes.Job]:
    reasons = queue.explanations(rows)
    allocations = allocations_of([row.id for row in rows])
    warnings = shapes.warnings_of([row.id for row in rows])
    return [
        shapes.job(row, allocations[row.id], reasons.get(row.id), warnings.get(row.id, ()), viewer)
        for row in rows
    ]

from collections.abc import Callable, Mapping, Sequence
from datetime import UTC
from functools import cache, partial
from itertools import accumulate, islice
from typing import Annotated

import msgspec
from django.db.models import Q
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import asdict
from ninja import Router

from accounts.roles import Role
from gpuledger.api import shapes
from gpuledger.api.annotations import about, says
from gpuledger.api.bodies import JobText
from gpuledger.api.http import (
    MAX_LIMIT,
    Page,
    Posted,
    Reply,
    Request,
    page,
    parse_time,
    read_text,
    reply,
)
from gpuledger.api.plans import Plan, plan_shape, read_variables
from gpuledger.api.report_urls import add_report_urls
from gpuledger.api.selection import filters_of
from gpuledger.dashboard.lists.jobs import JOBS
from gpuledger.dashboard.selectors.jobs import without_text
from gpuledger.integrations.nomad import comparison, intake
from gpuledger_common.errors import Invalid
from scheduling.handover import status as handovers
from scheduling.lifecycle import declining, next_steps, renewals, stop_warnings, stopping
from scheduling.lifecycle.leases import renewal_seconds
from scheduling.models import Allocation, Job
from scheduling.placement import submission
from scheduling.placement.options import SubmitOptions
from scheduling.placement.prospects import prospects
from scheduling.placement.reasons import explanations
from scheduling.privacy import shows_request
from scheduling.selectors import allocation_counts, allocations_of, get_job, some_allocations_of
from scheduling.spec.limits import MAX_JOB_BYTES
from scheduling.verification.share_use import memory_used

# Limits on the allocations in a list of jobs, so that no large job slows the list for everyone.
MAX_OF_JOB = 256
MAX_ON_PAGE = 5000

router = Router(tags=["Jobs"])


class Variables(Struct):
    var: list[str] = []


class PlanOptions(Struct):
    """The submit options that bear on a plan."""

    start_within: str = ""
    time_limit: str = ""
    gpu_memory: str = ""
    preemptible: bool | None = None
    booking: str = ""
    nvlink: bool | None = None
    start: bool = True


class AllAllocations(Struct):
    count: int
    url: Annotated[str, says("The list that has them all")]


class ListedJob(shapes.Job):
    all_allocations: Annotated[
        AllAllocations | UnsetType,
        says(
            f"Only if it has over {MAX_OF_JOB}. `allocations` then has that many, live ones first."
        ),
    ] = UNSET


class Renewal(Struct):
    job: shapes.Job
    ended: Annotated[str, says("Why the job ended; empty while it is live")]
    every: Annotated[float, says("Seconds, at most, until the next renewal")]


@router.post("/jobs")
@about(needs=Role.SUBMITTER, query=(Variables, SubmitOptions))
def submit(
    request: Posted[JobText], replace: bool = False, team: str = "", via: str = ""
) -> Reply[shapes.Job]:
    """Submit a job.

    It answers once the job is placed or queued. Sending a live job again returns it, with `reused`
    true. Other content under its name is a 409, unless `replace` is given. With `via`, that
    mirror's Nomad runs the job on the GPUs that are chosen here.
    """
    submitted = submission.submit_job(
        source=read_text(request, MAX_JOB_BYTES),
        variables=read_variables(request.GET.getlist("var")),
        team=team,
        replace=replace,
        options=submit_options(request),
        handover=partial(intake.prepare, via) if via else None,
        actor=request.auth,
    )
    return reply(submitted_shape(request, submitted))


def submitted_shape(request: Request, submitted: submission.Submitted) -> shapes.Job:
    job, reused, allocations, why = submitted
    stops = stop_warnings.of_jobs([job.id]).get(job.id, ()) if reused else ()
    shown = shapes.job(
        *(job, allocations, why, job.spec.warnings, request.auth, reused),
        stop_warnings=stops,
        handovers=handovers.of_job(job, request.auth),
    )
    add_report_urls(request, shown.allocations)
    return shown


def submit_options(request: Request, shape: type[Struct] = SubmitOptions) -> SubmitOptions:
    """Reads the query directly, because django-ninja's parsing would slow every submission."""
    given = {
        name: text for name, text in request.GET.items() if text and name in shape.__struct_fields__
    }
    try:
        return msgspec.convert(given, SubmitOptions, strict=False)
    except msgspec.ValidationError as error:
        name = str(error).rpartition("$.")[2].rstrip("`")
        raise Invalid(f"{name} must be true or false.") from error


@router.post("/jobs/plan")
@about(query=(Variables, PlanOptions))
def plan(
    request: Posted[JobText],
    node: str | None = None,
    team: str = "",
    replace: bool = False,
    via: str = "",
) -> Reply[Plan]:
    """Preview what a job would get now.

    It stores nothing. `earlier_job` says if submitting would reuse, replace or be refused for an
    earlier job. The plan is that of a new job even so.
    """
    preview = submission.preview_job(
        source=read_text(request, MAX_JOB_BYTES),
        variables=read_variables(request.GET.getlist("var")),
        team=team,
        node=node,
        replace=replace,
        options=submit_options(request, PlanOptions),
        handover=partial(intake.prepare, via) if via else None,
        actor=request.auth,
    )
    handed = preview.handover
    return reply(
        plan_shape(
            *(preview.plan, preview.explanation, preview.warnings, preview.about_earlier_job),
            via=via,
            differences=comparison.differences(handed, preview.plan) if handed else (),
            obstacle=comparison.obstacle(handed, preview.plan) if handed and not replace else "",
        )
    )


@router.get("/jobs")
@about(query=(filters_of(JOBS.filter_parameters),))
def list_jobs(
    request: Request,
    name: str = "",
    live: bool | None = None,
    mine: bool | None = None,
    ended_since: str = "",
) -> Reply[Page[ListedJob]]:
    """List jobs.

    A very large job comes with some of its allocations, and a page of large jobs ends early.
    """
    rows = JOBS.filtered(without_text(), request.GET)
    if name:
        rows = rows.filter(name=name)
    if live is not None:
        rows = rows.filter(ended_at__isnull=live)
    if ended_since:
        rows = rows.filter(ended_at__gte=parse_time("ended_since", ended_since, UTC))
    if mine is not None:
        actor = request.auth
        whose = Q(owner=actor.person) if actor.person else Q(submitter=actor.submitter)
        rows = rows.filter(whose if mine else ~whose)
    return page(request, rows, "number", lambda found: _listed(found, request))


@router.get("/jobs/{id}")
def show_job(request: Request, id: str) -> Reply[shapes.Job]:
    """Show a job."""
    return reply(_whole(get_job(id), request))


@router.post("/jobs/{id}/renew")
@about(needs=Role.SUBMITTER)
def renew(request: Request, id: str) -> Reply[Renewal]:
    """Renew a waiting job's lease."""
    job = renewals.renew_job(id=id, actor=request.auth)
    shown = _whole(job, request)
    return reply(Renewal(shown, renewals.why_ended(job), renewal_seconds()))


@router.delete("/jobs/{id}")
@about(needs=Role.SUBMITTER)
def stop(request: Request, id: str, reason: str = "") -> Reply[shapes.Job]:
    """Stop a job.

    Where an agent has seen its container, the GPUs stay held until a poll shows that gone.
    """
    job = stopping.stop_job(id=id, reason=reason, actor=request.auth)
    return reply(_whole(job, request))


@router.post("/allocations/{id}/decline")
@about(needs=Role.SUBMITTER)
def decline(request: Request, id: str, avoid: str = "") -> Reply[shapes.Job]:
    """Give back the GPUs of a `gpuledger run` that has not started.

    Its job goes back to its place in the queue, and takes the GPUs in `avoid` last.
    """
    job = declining.decline_allocation(id=id, avoid=avoid, actor=request.auth)
    return reply(_whole(job, request))


def _whole(job: Job, request: Request) -> shapes.Job:
    # They are first read after the reason, so a job that is placed meanwhile has one or the other.
    allocations = cache(lambda: allocations_of([job.id]))
    [shown] = _present([job], request, lambda _: allocations(), in_full=True)
    shown.warnings = (*shown.warnings, *next_steps.who_must_end(job, allocations()[job.id]))
    return shown


def _listed(rows: Sequence[Job], request: Request) -> list[ListedJob]:
    counts = allocation_counts([row.id for row in rows])
    totals = accumulate(min(counts[row.id], MAX_OF_JOB) for row in rows)
    rows = [row for row, total in zip(rows, totals, strict=True) if total <= MAX_ON_PAGE]
    large = {row.id for row in rows if counts[row.id] > MAX_OF_JOB}

    def load(ids: Sequence[str]) -> Mapping[str, Sequence[Allocation]]:
        whole = allocations_of([id for id in ids if id not in large])
        return whole | {id: some_allocations_of(id, MAX_OF_JOB) for id in large}

    listed = [ListedJob(**asdict(job)) for job in _present(rows, request, load)]
    for job in listed:
        if job.id in large:
            url = request.build_absolute_uri(f"allocations?job={job.id}&limit={MAX_LIMIT}")
            job.all_allocations = AllAllocations(counts[job.id], url)
    return listed


def _present(
    rows: Sequence[Job],
    request: Request,
    load: Callable[[Sequence[str]], Mapping[str, Sequence[Allocation]]],
    *,
    in_full: bool = False,
) -> list[shapes.Job]:
    viewer = request.auth
    reasons = explanations(rows)
    allocations = load([row.id for row in rows])
    warnings = shapes.warnings_of([row.id for row in rows])
    stops = stop_warnings.of_jobs(row.id for row in rows if not row.ended_at)
    handed = handovers.of_jobs(rows, viewer)
    live = (each for its in allocations.values() for each in its if not each.ended_at)
    used = memory_used(islice(live, MAX_OF_JOB)) if in_full else {}
    # The holders and nodes would tell of a private job's request.
    expected = prospects(rows, in_full=in_full and all(shows_request(e, viewer) for e in rows))
    shown = [
        shapes.job(
            *(row, allocations[row.id], reasons.get(row.id), warnings.get(row.id, ()), viewer),
            stop_warnings=stops.get(row.id, ()),
            handovers=handed.get(row.id, ()),
            prospect=expected.get(row.id),
            used=used,
        )
        for row in rows
    ]
    add_report_urls(request, (each for job in shown for each in job.allocations))
    return shown

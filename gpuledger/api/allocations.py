from collections.abc import Sequence
from datetime import datetime

from django.http import HttpResponse
from ninja import Router

from accounts.roles import Actor
from gpuledger.api import shapes
from gpuledger.api.bodies import Finish, Progress
from gpuledger.api.http import Request, page, parse_time, read_json, read_text, reply
from inventory.readers.report import MAX_REPORT_BYTES
from inventory.selectors import canonical_uuid
from scheduling.models import Allocation
from scheduling.selectors import allocations_with_jobs, get_allocation, live_at, verdicts_at
from scheduling.services import jobs, verdicts

router = Router()


@router.get("/allocations")
def list_allocations(
    request: Request, gpu: str = "", node: str = "", job: str = "", at: str = ""
) -> HttpResponse:
    wanted = {"holdings__gpu": canonical_uuid(gpu), "node": node, "job": job}
    rows = allocations_with_jobs().filter(**{key: value for key, value in wanted.items() if value})
    moment = parse_time("at", at) if at else None
    if moment:
        rows = live_at(rows, moment)
    return page(request, rows, "number", lambda found: _present(found, request.auth, moment))


@router.get("/allocations/{id}")
def show_allocation(request: Request, id: str, at: str = "") -> HttpResponse:
    return _reply(request, get_allocation(id), parse_time("at", at) if at else None)


@router.post("/allocations/{id}/report")
def report(request: Request, id: str, task: str = "") -> HttpResponse:
    text = read_text(request, MAX_REPORT_BYTES)
    judgement, error = verdicts.report_container(id=id, text=text, task=task, actor=request.auth)
    return reply(
        {
            "verdict": judgement.verdict,
            "missing": judgement.missing,
            "unexpected": judgement.unexpected,
            "error": error or None,
        }
    )


@router.post("/allocations/{id}/finish")
def finish(request: Request, id: str) -> HttpResponse:
    exit_code = read_json(request, Finish).exit_code
    return _reply(request, jobs.finish_allocation(id=id, exit_code=exit_code, actor=request.auth))


@router.post("/allocations/{id}/progress")
def note_progress(request: Request, id: str) -> HttpResponse:
    progress = read_json(request, Progress).progress
    return _reply(request, jobs.note_progress(id=id, progress=progress, actor=request.auth))


def _reply(request: Request, row: Allocation, at: datetime | None = None) -> HttpResponse:
    return reply(_present([row], request.auth, at)[0])


def _present(
    rows: Sequence[Allocation], viewer: Actor, at: datetime | None
) -> list[shapes.Allocation]:
    shown = [shapes.allocation(row, row.job, viewer) for row in rows]
    if at:
        then = verdicts_at(rows, at)
        for each in shown:
            verdict, basis = then[each.id]
            each.verdict, each.basis = verdict, basis or None
    return shown

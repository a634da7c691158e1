from collections.abc import Sequence
from datetime import datetime
from typing import Annotated

from msgspec import Struct
from msgspec.structs import asdict
from ninja import Router

from accounts.roles import Role
from accounts.selectors import as_stored
from gpuledger.api import auth, shapes
from gpuledger.api.annotations import about, says
from gpuledger.api.bodies import ContainerOutput, Finish, Progress, Reason
from gpuledger.api.http import (
    Error,
    Page,
    Posted,
    Reply,
    Request,
    page,
    parse_time,
    read_json,
    read_text,
    reply,
)
from gpuledger.api.report_urls import add_report_urls, reporter
from gpuledger.api.selection import filters_of
from gpuledger.dashboard.lists.allocations import ALLOCATIONS
from gpuledger_agent.client.wire import Launch, Standing, difference
from gpuledger_common.errors import Invalid
from inventory.readers.report import MAX_REPORT_BYTES
from scheduling.lifecycle import editing, ownership, renewals, stopping
from scheduling.lifecycle.tenures import During
from scheduling.models import Allocation
from scheduling.selectors import allocations_to_show, get_allocation, verdicts_at
from scheduling.verification import reports
from scheduling.verification.rules.types import Verdict

router = Router(tags=["Allocations"])


class Report(Struct):
    verdict: Verdict
    missing: Sequence[str]
    unexpected: Sequence[str]
    error: Annotated[str | None, says("The failure that it printed in place of its GPUs")]


class FailedCheck(Report):
    detail: str


@router.get("/allocations")
@about(query=(filters_of(ALLOCATIONS.filter_parameters),))
def list_allocations(request: Request, at: str = "") -> Reply[Page[shapes.Allocation]]:
    """List allocations.

    With `at`, those that were live then, with the verdict, team and node that they had.
    """
    moment = parse_time("at", at) if at else None
    rows, filters = allocations_to_show(), request.GET.dict()
    if moment:
        if filters.get("verdict"):
            raise Invalid("verdict selects by the verdict now, so it cannot be given with at.")
        team = as_stored(filters.pop("team", ""))
        then = During.instant(moment, team=team, node=filters.pop("node", ""))
        rows = rows.filter(then.allocations())
    rows = ALLOCATIONS.filtered(rows, filters)
    return page(request, rows, "number", lambda found: _present(found, request, moment))


@router.get("/allocations/{id}")
def show_allocation(request: Request, id: str, at: str = "") -> Reply[shapes.Allocation]:
    """Show an allocation."""
    return _reply(request, get_allocation(id), parse_time("at", at) if at else None)


@router.post("/allocations/{id}/report")
@about(needs=Role.SUBMITTER)
def report(request: Posted[ContainerOutput], id: str, task: str = "") -> Reply[Report]:
    """Compare what a container saw with its allocation."""
    return reply(_report(request, id, task))


@router.post("/allocations/{id}/check", auth=[reporter, auth.reader])
@about(
    needs=Role.SUBMITTER, security=("key", "token"), credentials=("key",), errors={409: FailedCheck}
)
def check(request: Posted[ContainerOutput], id: str, task: str = "") -> Reply[Report]:
    """Report with the allocation's own key, or with a token.

    This is `$GPULEDGER_REPORT_URL`. Anything but the right GPUs is a 409, so that `curl -f` fails.
    """
    answer = _report(request, id, task)
    if answer.verdict != Verdict.DRIFT and not answer.error:
        return reply(answer)
    cause = difference(answer.missing, answer.unexpected) or answer.error or ""
    detail = f"These are not the allocation's GPUs. {cause}".strip()
    return reply(FailedCheck(**asdict(answer), detail=detail), 409)


def _report(request: Posted[ContainerOutput], id: str, task: str) -> Report:
    text = read_text(request, MAX_REPORT_BYTES)
    judgement, error = reports.report_container(id=id, text=text, task=task, actor=request.auth)
    return Report(judgement.verdict, judgement.missing, judgement.unexpected, error or None)


@router.get("/allocations/{id}/launch")
@about(needs=Role.SUBMITTER, errors={409: Error})
def launch(request: Request, id: str) -> Reply[Launch]:
    """Show what `gpuledger run` would start for an allocation.

    409 if it has ended, or is another scheduler's.
    """
    allocation = ownership.live_allocation(id, request.auth)
    return reply(renewals.launch_of(allocation.job, allocation.placement.group))


@router.post("/allocations/{id}/renew")
@about(needs=Role.SUBMITTER)
def renew(request: Request, id: str, poll: bool = False) -> Reply[Standing]:
    """Renew a running command's lease, and learn whether it must stop."""
    return reply(renewals.renew_allocation(id=id, poll=poll, actor=request.auth))


@router.post("/allocations/{id}/release")
@about(needs=Role.OPERATOR)
def release(request: Posted[Reason], id: str) -> Reply[shapes.Allocation]:
    """End an allocation now, even if its container is still there."""
    stopping.force_release(id=id, reason=read_json(request, Reason).reason, actor=request.auth)
    return _reply(request, get_allocation(id))


@router.post("/allocations/{id}/finish")
@about(needs=Role.SUBMITTER)
def finish(request: Posted[Finish], id: str) -> Reply[shapes.Allocation]:
    """Finish an allocation.

    Sending the same again is harmless.
    """
    exit_code = read_json(request, Finish).exit_code
    return _reply(
        request, stopping.finish_allocation(id=id, exit_code=exit_code, actor=request.auth)
    )


@router.post("/allocations/{id}/progress")
@about(needs=Role.SUBMITTER)
def note_progress(request: Posted[Progress], id: str) -> Reply[shapes.Allocation]:
    """Note an allocation's progress.

    It decides only which run Arvados requests reuse.
    """
    progress = read_json(request, Progress).progress
    return _reply(request, editing.note_progress(id=id, progress=progress, actor=request.auth))


def _reply(
    request: Request, row: Allocation, at: datetime | None = None
) -> Reply[shapes.Allocation]:
    return reply(_present([row], request, at)[0])


def _present(
    rows: Sequence[Allocation], request: Request, at: datetime | None
) -> list[shapes.Allocation]:
    shown = [shapes.allocation(row, row.job, request.auth) for row in rows]
    add_report_urls(request, shown)
    if at:
        then, held = verdicts_at(rows, at), During.instant(at).held(rows)
        for each in shown:
            verdict, basis = then[each.id]
            each.verdict, each.basis = verdict, basis or None
            each.team, each.node = held[each.id]
    return shown

from typing import Annotated

from msgspec import Struct
from msgspec.structs import asdict
from ninja import Router

from accounts.roles import Role
from gpuledger.api import acting, shapes
from gpuledger.api.annotations import about, one_of, says
from gpuledger.api.bodies import Reason
from gpuledger.api.http import (
    Page,
    Posted,
    Reply,
    Request,
    page,
    page_by_position,
    read_json,
    reply,
)
from gpuledger.api.selection import filters_of
from gpuledger.dashboard.lists.findings import FINDINGS
from scheduling.acting import stops
from scheduling.acting.actions import Kind
from scheduling.models import AllowRule, Finding
from scheduling.selectors import get_finding
from scheduling.verification import adoption, triage
from scheduling.verification.rules.allow_list import BUILT_IN

router = Router(tags=["Findings"])


class Note(Struct, forbid_unknown_fields=True):
    note: str = ""


class Adoption(Struct, forbid_unknown_fields=True):
    name: str = ""
    team: str = ""
    join: Annotated[
        str, says('The allocation to join, or "none". By default, that in `joins`.')
    ] = ""
    gpu_memory: Annotated[
        str, says("Its share, such as 10GiB. By default, what it uses if it has neighbours.")
    ] = ""


class NewAllowed(Struct, forbid_unknown_fields=True):
    field: Annotated[str, one_of(AllowRule.Field)]
    pattern: str
    note: str = ""


class Allowed(Struct):
    id: Annotated[str | None, says("Null for a rule that is built in")]
    field: str
    pattern: str
    note: str


@router.get("/findings")
@about(query=(filters_of(FINDINGS.filter_parameters),))
def list_findings(request: Request, open: bool | None = None) -> Reply[Page[shapes.Finding]]:
    """List findings."""
    rows = FINDINGS.filtered(Finding.objects.all(), request.GET)
    if open is not None:
        rows = rows.filter(closed_at__isnull=open)
    return page(request, rows, "id", shapes.findings)


@router.get("/findings/{id}")
def show_finding(request: Request, id: str) -> Reply[shapes.Finding]:
    """Show a finding."""
    return reply(shapes.findings([get_finding(id)])[0])


@router.post("/findings/{id}/acknowledge")
@about(needs=Role.OPERATOR)
def acknowledge(request: Posted[Note], id: str) -> Reply[shapes.Finding]:
    """Acknowledge an open finding."""
    finding = triage.acknowledge(id=id, note=read_json(request, Note).note, actor=request.auth)
    return reply(shapes.findings([finding])[0])


@router.post("/findings/{id}/adopt")
@about(needs=Role.OPERATOR)
def adopt(request: Posted[Adoption], id: str) -> Reply[shapes.Allocation]:
    """Record the unmanaged work of a finding as a job."""
    body = read_json(request, Adoption)
    allocation = adoption.adopt(id=id, **asdict(body), actor=request.auth)
    return reply(shapes.allocation(allocation, allocation.job, request.auth))


@router.post("/findings/{id}/stop")
@about(needs=Role.OPERATOR)
def stop_allocation(request: Posted[Reason], id: str) -> Reply[acting.SchedulerAction]:
    """Have Nomad or Kubernetes stop the drifting allocation of a finding.

    409 unless its mirror may `stop`. The action that is returned gets its result later.
    """
    return _request(Kind.STOP, request, id)


@router.post("/findings/{id}/restart")
@about(needs=Role.OPERATOR)
def restart_allocation(request: Posted[Reason], id: str) -> Reply[acting.SchedulerAction]:
    """Have Nomad restart the drifting allocation of a finding, on the same GPUs.

    409 unless its mirror may `stop`, and a restart can help.
    """
    return _request(Kind.RESTART, request, id)


def _request(kind: Kind, request: Posted[Reason], id: str) -> Reply[acting.SchedulerAction]:
    reason = read_json(request, Reason).reason
    return reply(acting.actions([stops.request(kind, id=id, reason=reason, actor=request.auth)])[0])


@router.get("/allow-list")
def list_rules(request: Request) -> Reply[Page[Allowed]]:
    """List what may use a GPU with no allocation."""
    built_in = [
        Allowed(None, each.field, each.pattern, "; ".join(filter(None, ["Built in", each.limit])))
        for each in BUILT_IN
    ]
    return page_by_position(request, [*built_in, *map(_rule, AllowRule.objects.order_by("pk"))])


@router.post("/allow-list")
@about(needs=Role.OPERATOR)
def allow(request: Posted[NewAllowed]) -> Reply[Allowed]:
    """Add a rule to the allow-list."""
    body = read_json(request, NewAllowed)
    rule = triage.allow(field=body.field, pattern=body.pattern, note=body.note, actor=request.auth)
    return reply(_rule(rule))


@router.delete("/allow-list/{id}")
@about(needs=Role.OPERATOR)
def disallow(request: Request, id: str, reason: str = "") -> Reply[Allowed]:
    """Remove a rule from the allow-list."""
    return reply(_rule(triage.disallow(id=id, reason=reason, actor=request.auth)))


def _rule(row: AllowRule) -> Allowed:
    return Allowed(str(row.pk), row.field, row.pattern, row.note)

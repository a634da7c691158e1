"""The types that the API and the exports return, and the functions that make them from rows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import datetime
from types import MappingProxyType
from typing import Annotated, Any

from django.db.models import Case, OuterRef, Q, QuerySet, Subquery, When
from msgspec import Struct, json

from accounts.roles import Actor
from gpuledger.api.annotations import Time, one_of, says
from gpuledger.api.plans import Proposal, Waits, waits
from gpuledger_common import bulk
from inventory import models as inventory
from inventory.models.gpus import Departure
from inventory.models.nodes import current_state
from inventory.selectors import groups_of
from inventory.watched_nodes import CordonAdvice
from scheduling import models as scheduling
from scheduling.acting.status import RemovalStatus, Watching, watching_of
from scheduling.engine.types import Explanation
from scheduling.handover.status import Status as HandoverStatus
from scheduling.placement.prospects import Prospect
from scheduling.privacy import reason_for, shows_request
from scheduling.verification.rules.types import Kind, Severity, Verdict

NodeState = Annotated[str, one_of(inventory.Node.State)]


class Group(Struct):
    vendor: str
    type: str
    model: str
    uuids: list[str]


class Starts(Struct):
    """How well a node's agent notices containers and jobs between polls."""

    missed: Annotated[int, says("How many it could not read in time, or keep, since it joined")]
    missed_at: Annotated[Time | None, says("When that number last grew")]
    error: Annotated[str | None, says("Which starts it cannot notice at all, and why")]


class Node(Struct):
    name: str
    source: Annotated[str, one_of(inventory.Node.Source)]
    state: NodeState
    cordoned: bool
    cordon_reason: str
    maintenance_until: Time | None
    maintenance_reason: str
    cordon_advice: CordonAdvice | None
    removal: Annotated[
        RemovalStatus | None, says("Whether its scheduler keeps new work off it, if it should")
    ]
    vouched: Annotated[bool, says("The server believes it about who its local users are")]
    watched_by: str | None
    watch_override: str | None
    watch_error: str | None
    mirror: Annotated[str | None, says("The mirror of the cluster that it is in")]
    datacenter: str
    node_pool: str
    node_class: str
    meta: dict[str, str]
    cpu_mhz: int | None
    memory_mib: int | None
    disk_mib: int | None
    drivers: Sequence[str] | None
    attributes: dict[str, str] | None
    assumed: Annotated[Sequence[str], says("Of a declared node: the fields that are only defaults")]
    fabric_error: Annotated[str | None, says("Why it cannot run CUDA, and so takes no jobs")]
    polled_at: Time | None
    poll_error: str | None
    starts: Annotated[Starts | None, says("Null if no agent there notices starts")]
    starts_jobs: Annotated[bool, says("Its agent starts the jobs that are placed on it")]
    groups: list[Group]


class Gpu(Struct):
    """A card or a MIG slice. Null means unknown."""

    uuid: str
    node: str
    model: str
    memory_mib: int | None
    index: int | None
    minor: int | None
    pci_bus_id: str | None
    parent: str | None
    mig_enabled: bool
    compute_capability: str | None
    driver_version: str | None
    cuda_version: str | None
    serial: str | None
    part_number: str | None
    vbios: str | None
    ecc_enabled: bool | None
    asset_tag: str
    notes: str
    present: bool
    replaced_by: str | None
    fault: str
    degraded: Annotated[str, says("Of a card: why it is chosen last; empty if it is not")]
    cordoned: bool
    cordon_reason: str
    healthy: Annotated[bool, says("Present, with no fault")]
    node_state: Annotated[NodeState, says("Unless it is ready, the rest is only the last known")]
    allocation: Annotated[str | None, says("The first of `allocations`")]
    occupant: Annotated[str | None, says("What computes on it without holding it")]
    departure: Annotated[str, one_of(["", *Departure.values]), says("As an operator marked it")]
    departure_reason: str
    allocations: Annotated[list[str], says("All its holders. A shared GPU has several.")]


class Allocation(Proposal):
    id: str
    job: str
    job_name: str
    scheduler: Annotated[str | None, says("The other scheduler that placed it, if one did")]
    binding: str | None
    owner: str | None
    team: str
    ends_by: Annotated[Time | None, says("When its job's time limit or booking runs out")]
    verdict: Annotated[str, one_of(Verdict)]
    basis: str | None
    ever_verified: bool
    ever_drifted: bool
    started_at: Time
    ended_at: Time | None
    stopping_since: Time | None
    ending: Annotated[str, one_of(scheduling.Allocation.Ending)] | None
    exit_code: int | None
    progress: float | None
    env: Annotated[dict[str, str] | None, says("Its variables; only for its team and operators")]


class StopWarning(Struct):
    cause: Annotated[str, one_of(scheduling.StopWarning.Cause)]
    message: str
    stop_at: Annotated[Time | None, says("Null if that is not yet decided")]
    allocation: Annotated[str | None, says("Null if it is about the whole job")]


class Job(Waits):
    id: str
    name: str
    namespace: str
    form: str
    state: Annotated[str, one_of(scheduling.Job.State)]
    reused: bool
    priority: float
    team: str
    owner: Annotated[str | None, says("The person whose job it is; null for a service's")]
    submitter: str
    unix_user: str
    started_by_agent: Annotated[bool, says("Its nodes start its command")]
    via: Annotated[str | None, says("The mirror whose Nomad runs it")]
    handovers: Annotated[Sequence[HandoverStatus], says("Its jobs in that Nomad, oldest first")]
    preemptible: bool
    nvlink: Annotated[bool, says("It takes only GPUs that NVLink joins")]
    booking: str | None
    time_limit: Annotated[int | None, says("Seconds")]
    ends_by: Annotated[Time | None, says("When its time limit or booking runs out")]
    submitted_at: Time
    ended_at: Time | None
    allocations: list[Allocation]
    warnings: Sequence[str]
    count: Annotated[int, says("How many instances it asks for; of a system job, on each node")]
    stop_warnings: Annotated[list[StopWarning], says("Why its work will soon be stopped")]
    gpu_memory_used_mib: Annotated[
        dict[str, int | None],
        says("By allocation, what each live share uses; null if unknown, and in a list"),
    ]
    queue: Annotated[
        Prospect | None, says("Null if it does not wait, and in the answer to a submission")
    ]


class Finding(Struct):
    id: str
    kind: Annotated[str, one_of(Kind)]
    severity: Annotated[str, one_of(Severity)]
    node: str
    allocation: str | None
    gpus: list[str]
    missing: list[str]
    unexpected: list[str]
    summary: str
    evidence: list[str]
    next_step: str
    workload: str | None
    acknowledged_at: Time | None
    acknowledged_by: str | None
    note: str
    opened_at: Time
    closed_at: Time | None
    count: Annotated[int, says("How often it has happened")]
    quiet_since: Annotated[Time | None, says("Its cause is gone, and it closes if that stays away")]
    joins: Annotated[str | None, says("The allocation that adopting would join it to")]


class _Polled(Struct):
    at: datetime | None = None
    error: str = ""
    starts_jobs: bool = False
    starts: Starts | None = None


def nodes(rows: Sequence[inventory.Node]) -> list[Node]:
    names = [row.name for row in rows]
    of_starts = ("heard", "missed_starts", "missed_at", "starts_error")
    agents = inventory.Agent.objects.values_list(
        "node", "read_at", "error", "starts_jobs", *of_starts
    )
    polls = {
        name: _Polled(
            read_at, error, can, Starts(missed, at, why or None) if heard or why else None
        )
        for name, read_at, error, can, heard, missed, at, why in bulk.filter_in(
            agents, "node", names
        )
    }
    groups, watched = groups_of(names), watching_of(rows)
    return [
        _node(row, polls.get(name, _Polled()), groups[name], watched.get(name, Watching()))
        for name, row in zip(names, rows, strict=True)
    ]


def _node(
    row: inventory.Node,
    polled: _Polled,
    groups: dict[tuple[str, str, str], list[str]],
    watching: Watching,
) -> Node:
    host = row.host
    return Node(
        name=row.name,
        source=row.source,
        state=row.current_state,
        cordoned=row.cordoned,
        cordon_reason=row.cordon_reason,
        maintenance_until=row.maintenance_until,
        maintenance_reason=row.maintenance_reason,
        cordon_advice=watching.advice,
        removal=watching.removal,
        vouched=row.is_vouched,
        watched_by=row.watched_by or None,
        watch_override=row.watch_override or None,
        watch_error=watching.error or None,
        mirror=row.mirror or None,
        datacenter=row.datacenter,
        node_pool=row.pool,
        node_class=row.node_class,
        meta=row.meta,
        cpu_mhz=host.cpu_mhz if host else None,
        memory_mib=host.memory_mib if host else None,
        disk_mib=host.disk_mib if host else None,
        drivers=host.drivers if host else None,
        attributes=host.attributes if host else None,
        assumed=row.assumed,
        fabric_error=row.fabric_error or None,
        polled_at=polled.at,
        poll_error=polled.error or None,
        starts=polled.starts,
        starts_jobs=polled.starts_jobs,
        groups=[Group(*key, uuids) for key, uuids in groups.items()],
    )


def gpu_rows(gpus: QuerySet[inventory.Gpu]) -> QuerySet[inventory.Gpu, Any]:
    """Plain rows for `gpus`, which lists them several times faster than model instances."""
    live = scheduling.Holding.objects.filter(gpu=OuterRef("pk"), live=True)
    occupations = scheduling.Occupation.objects.filter(ended_at=None)
    occupant = Subquery(occupations.filter(gpu=OuterRef("pk")).values("occupant")[:1])
    node = inventory.Node.objects.filter(pk=OuterRef("node"))
    state = node.annotate(now=current_state())
    annotated = gpus.annotate(
        healthy=Q(present=True, fault=""),
        node_state=Subquery(state.values("now")),
        # A GPU has several holders if it is shared.
        allocation=Subquery(live.order_by("allocation").values("allocation")[:1]),
        # Few GPUs are occupied, and the rest are spared a search of their history.
        occupant=Case(When(pk__in=occupations.values("gpu"), then=occupant)),
    )
    return annotated.values_list(*Gpu.__struct_fields__[:-1], named=True)


def gpus(rows: Sequence[Any]) -> list[Gpu]:
    live = scheduling.Holding.objects.filter(live=True).order_by("allocation")
    holders = defaultdict(list)
    held = (row.uuid for row in rows if row.allocation)
    for uuid, id in bulk.filter_in(live.values_list("gpu", "allocation"), "gpu", held):
        holders[uuid].append(id)
    return [Gpu(*row, holders[row.uuid]) for row in rows]  # type: ignore[call-arg]


def allocation(row: scheduling.Allocation, job: scheduling.Job, viewer: Actor) -> Allocation:
    verdict, basis = row.current_verdict
    return Allocation(
        id=row.id,
        job=job.id,
        job_name=job.name,
        scheduler=job.scheduler or None,
        binding=row.binding or None,
        owner=job.owner or None,
        team=row.team,
        gpu_memory_mib=row.gpu_memory_mib,
        ends_by=job.ends_by,
        node=row.node_id,
        group=row.placement.group,
        gpus=row.uuids,
        tasks=row.gpus_by_task,
        verdict=verdict,
        basis=basis or None,
        ever_verified=row.ever_verified,
        ever_drifted=row.ever_drifted,
        started_at=row.started_at,
        ended_at=row.ended_at,
        stopping_since=row.stopping_since,
        ending=row.ending or None,
        exit_code=row.exit_code,
        progress=row.progress,
        env=row.env if viewer.may_see(job) else None,
    )


class _Warned(Struct):
    warnings: tuple[str, ...]


def warnings_of(ids: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Warnings by job id. A spec can be large, so only specs with warnings are loaded."""
    warned = scheduling.Job.objects.filter(id__in=ids, spec_json__contains='"warnings":["')
    specs = warned.values_list("id", "spec_json").iterator(chunk_size=50)
    return {id: json.decode(spec, type=_Warned).warnings for id, spec in specs}


def job(
    row: scheduling.Job,
    allocations: Sequence[scheduling.Allocation],
    why: Explanation | None,
    warnings: Sequence[str],
    viewer: Actor,
    reused: bool = False,
    *,
    stop_warnings: Sequence[scheduling.StopWarning] = (),
    handovers: Sequence[HandoverStatus] = (),
    prospect: Prospect | None = None,
    used: Mapping[str, int | None] = MappingProxyType({}),
) -> Job:
    shares = (each for each in allocations if each.gpu_memory_mib and not each.ended_at)
    return Job(
        *waits(why and reason_for(row, why, viewer)),
        id=row.id,
        name=row.name,
        namespace=row.namespace,
        form=row.form,
        state=row.state,
        reused=reused,
        priority=row.priority,
        team=row.team,
        owner=row.owner or None,
        submitter=row.submitter,
        unix_user=row.unix_user,
        started_by_agent=row.started_by_agent,
        via=row.via or None,
        handovers=handovers,
        preemptible=row.preemptible,
        nvlink=row.nvlink,
        booking=row.booking or None,
        ends_by=row.ends_by,
        time_limit=int(row.time_limit.total_seconds()) if row.time_limit else None,
        submitted_at=row.submitted_at,
        ended_at=row.ended_at,
        allocations=[allocation(each, row, viewer) for each in allocations],
        warnings=(*(warnings if shows_request(row, viewer) else ()), *_only_holds(row)),
        count=row.count,
        stop_warnings=[
            StopWarning(each.cause, each.message, each.stop_at, each.allocation_id)
            for each in stop_warnings
        ],
        gpu_memory_used_mib={each.id: used.get(each.id) for each in shares},
        queue=prospect,
    )


def _only_holds(job: scheduling.Job) -> Sequence[str]:
    if not job.preemptible or job.can_be_stopped:
        return ()
    return (
        "gpuledger does not start this job, so it cannot stop its work. On a node with an agent, "
        "it gets no GPUs beyond its quota or booked for later.",
    )


def findings(rows: Sequence[scheduling.Finding]) -> list[Finding]:
    return [
        Finding(
            id=str(row.pk),
            kind=row.kind,
            severity=row.severity,
            node=row.node_id,
            allocation=row.allocation_id,
            gpus=row.gpus,
            missing=row.missing,
            unexpected=row.unexpected,
            summary=row.summary,
            evidence=row.evidence,
            next_step=row.next_step,
            workload=row.workload or None,
            acknowledged_at=row.acknowledged_at,
            acknowledged_by=row.acknowledged_by or None,
            note=row.note,
            opened_at=row.opened_at,
            closed_at=row.closed_at,
            count=row.count,
            quiet_since=row.quiet_since,
            joins=row.joins or None,
        )
        for row in rows
    ]

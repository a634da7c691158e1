"""Allocations that another scheduler made. The ledger records and checks them.

After calling a function that changes allocations, the caller reviews their nodes, unless a poll is
about to.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import msgspec
from django.db.models import Q
from msgspec import Struct

from accounts.roles import Actor, Role
from accounts.services import ensure_team
from audit import trail
from audit.kinds import EventKind, Touches
from gpuledger_common import bulk
from inventory.models import Gpu
from scheduling.engine.types import Placement
from scheduling.lifecycle import records, release, tenures
from scheduling.models import Allocation, Finding, Holding, Job
from scheduling.selectors import allocations_with_jobs
from scheduling.spec.types import Demand, DeviceRequest, Group, JobSpec, Task
from scheduling.verification.rules.readings import binding

MAX_NAME = 200
LONGEST = timedelta(days=5 * 365)  # an older start means that the scheduler's clock was not set
SHORTEST = timedelta(seconds=1)


class LateEvent(EventKind):
    BACKDATED = "allocation.backdated"


class Claim(NamedTuple):
    """When the scheduler says that an allocation ran, in Unix time by the scheduler's clock."""

    start: float
    end: float | None = None
    not_before: datetime | None = None  # the last time, by our clock, that it had not begun


class ExternalJob(Struct, frozen=True):
    scheduler: str
    id: str  # allocations with the same id share a job while any of them is live
    name: str
    namespace: str = ""
    team: str = ""
    unix_user: str = ""
    spec: JobSpec | None = None  # if None, the job is taken to have asked for what it got
    owner: str = ""  # the person of its Unix user


class ExternalAllocation(Struct, frozen=True):
    job: ExternalJob
    id: str  # as in Workload.scheduler_id
    placement: Placement
    started_at: datetime  # when the ledger first saw it; earlier evidence is ignored
    shared: bool = False
    violations: Sequence[str] = ()
    claim: Claim | None = None


def live(scheduler: str, nodes: Sequence[str]) -> dict[tuple[str, str], Allocation]:
    """The live allocations that the scheduler placed on these nodes, by node and by its own id."""
    rows = allocations_with_jobs().placed_by(scheduler).filter(ended_at=None)
    prefix = binding(scheduler, "")
    return {
        (each.node_id, each.binding.removeprefix(prefix)): each
        for each in bulk.filter_in(rows, "node", nodes)
    }


@trail.requires_write
def start(assigned: Sequence[ExternalAllocation], *, actor: str) -> list[Allocation]:
    jobs = _jobs_for(assigned, actor)
    allocations = []
    for each in assigned:
        job = jobs[each.job.scheduler, each.job.id]
        allocation = records.new_allocation(job, each.placement, actor=actor)
        allocation.job, allocation.binding = job, binding(job.scheduler, each.id)
        allocation.started_at = min(each.started_at, trail.now())
        allocation.shared, allocation.violations = each.shared, list(each.violations)
        allocations.append(allocation)
    claims = [(row, e.claim) for row, e in zip(allocations, assigned, strict=True) if e.claim]
    _backdate(claims, actor=actor)
    uuids = {uuid for each in allocations for uuid in each.uuids}
    known = bulk.filter_in(Gpu.objects.values_list("uuid", flat=True), "uuid", uuids)
    records.insert_allocations(allocations, ours=False, unknown=uuids.difference(known))
    return allocations


@trail.requires_write
def note_stopping(allocations: Sequence[Allocation], *, actor: str) -> None:
    """Records that the scheduler is stopping allocations, and may reuse their GPUs at once."""
    fresh = [each for each in allocations if not each.stopping_since]
    for allocation in fresh:
        allocation.ending = Allocation.Ending.STOPPED
    release.wind_down(fresh, actor=actor)


@trail.requires_write
def end(
    allocations: Sequence[Allocation],
    *,
    actor: str,
    exit_codes: Mapping[str, int] | None = None,
    reason: str = "",
) -> None:
    """`exit_codes` has the codes that the scheduler reported, by the ledger's allocation id."""
    for each in allocations:
        each.exit_code = (exit_codes or {}).get(each.id)
        finished = Allocation.Ending.GONE if each.exit_code is None else Allocation.Ending.FINISHED
        each.ending = each.ending or finished
    release.end(allocations, actor=actor, reason=reason)


@trail.requires_write
def end_as_claimed(claims: Sequence[tuple[Allocation, Claim]]) -> None:
    """Backdates the end of allocations that were over before the ledger heard of them.

    The caller has just passed them to `end`.
    """
    for each, claim in claims:
        if each.noticed_at:
            each.ended_at = _end(claim, each.started_at, each.noticed_at)
            each.save(update_fields=["ended_at"])


@trail.requires_write
def move(allocations: Sequence[Allocation], node: str) -> None:
    """Moves allocations to the node that their machine has turned out to be."""
    tenures.close(allocations)
    for each in allocations:
        each.placement = msgspec.structs.replace(each.placement, node=node)
        each.node_id, each.placement_json = node, msgspec.json.encode(each.placement).decode()
        each.review_at = trail.now()
        each.save(update_fields=["node", "placement_json", "review_at"])
    trail.touch(Touches.ALLOCATION, (each.id for each in allocations))
    for chunk in bulk.chunks(allocations):
        Finding.objects.filter(allocation__in=chunk, closed_at=None).update(node=node)


def _jobs_for(assigned: Sequence[ExternalAllocation], actor: str) -> dict[tuple[str, str], Job]:
    running = Job.objects.filter(ended_at=None).exclude(external_id="").defer("source", "spec_json")
    found = bulk.filter_in(running, "external_id", {each.job.id for each in assigned})
    jobs = {(job.scheduler, job.external_id): job for job in found}
    for team in sorted({each.job.team for each in assigned} - {""}):
        ensure_team(name=team, actor=Actor(actor, Role.OPERATOR))
    new = []
    for each in assigned:
        if (key := (each.job.scheduler, each.job.id)) not in jobs:
            new.append(jobs.setdefault(key, _new_job(each.job, each.placement, actor)))
    Job.objects.bulk_create(new)
    return jobs


def _new_job(job: ExternalJob, placement: Placement, actor: str) -> Job:
    return records.placed_job(
        job.spec or _spec_of(job.name, placement),
        name=job.name[:MAX_NAME],
        namespace=job.namespace[:MAX_NAME],
        form=job.scheduler,
        scheduler=job.scheduler,
        external_id=job.id,
        unix_user=job.unix_user[:MAX_NAME],
        submitter=actor,
        owner=job.owner,
        team=job.team,
    )


def _spec_of(name: str, placement: Placement) -> JobSpec:
    tasks = tuple(
        Task(task, devices=tuple(DeviceRequest(len(uuids), one_model=False) for uuids in blocks))
        for task, blocks in placement.gpus.items()
    )
    return JobSpec("short", name, Demand((Group(placement.group, tasks),)), digest="")


def _backdate(claims: Sequence[tuple[Allocation, Claim]], *, actor: str) -> None:
    """Moves the start of unsaved allocations back to when their scheduler says that they began.

    Backdating never reaches into a period in which another allocation held the same GPUs.
    """
    believed = [
        (each, claim, at) for each, claim in claims if (at := _plausible_start(each, claim))
    ]
    if not believed:
        return
    others = _periods_held(
        [each for each, _, _ in believed], since=min(at for _, _, at in believed)
    )
    for each, claim, start in believed:
        end = _end(claim, start, each.started_at)
        spans = (span for key in (*each.uuids, each.binding) for span in others[key])
        start = max([start, *(until or end for since, until in spans if since < end)])
        if end - start >= SHORTEST:
            trail.record(
                LateEvent.BACKDATED,
                f"Job {each.job.name} has held its GPUs since {start:%Y-%m-%d %H:%M:%S} UTC, "
                f"says {each.job.run_by}",
                actor=actor,
                gpus=each.uuids,
                before={"started_at": each.started_at},
                after={"started_at": start, **({"ended_at": end} if claim.end else {})},
                **each.subjects,
            )
            each.started_at, each.noticed_at = start, each.started_at


def _plausible_start(allocation: Allocation, claim: Claim) -> datetime | None:
    seen = allocation.started_at
    if not (seen - LONGEST).timestamp() < claim.start < seen.timestamp():
        return None
    start = datetime.fromtimestamp(claim.start, UTC)
    start = max(start, claim.not_before or start)
    return start if seen - start >= SHORTEST else None


def _end(claim: Claim, start: datetime, seen: datetime) -> datetime:
    if claim.end is None or claim.end >= seen.timestamp():
        return seen
    return datetime.fromtimestamp(claim.end, UTC) if claim.end > start.timestamp() else start


def _periods_held(
    allocations: Sequence[Allocation], *, since: datetime
) -> dict[str, list[tuple[datetime, datetime | None]]]:
    """The periods already on record for these allocations, by GPU UUID and by binding."""
    held = Holding.objects.filter(
        Q(allocation__ended_at=None) | Q(allocation__ended_at__gt=since)
    ).values_list("gpu", "allocation__started_at", "allocation__ended_at")
    # A GPU that is not in the inventory has no holdings.
    same = Allocation.objects.exclude(binding="").filter(
        node__in={each.node_id for each in allocations}, ended_at__gt=since
    )
    found = defaultdict(list)
    for key, started_at, ended_at in (
        *bulk.filter_in(held, "gpu", {uuid for each in allocations for uuid in each.uuids}),
        *same.values_list("binding", "started_at", "ended_at"),
    ):
        found[key].append((started_at, ended_at))
    return found

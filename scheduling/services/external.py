"""Allocations that another scheduler made. We record and check them, and place nothing.

These run inside writing(). Their caller then reviews the nodes, unless a poll is about to.
"""

from collections.abc import Mapping, Sequence
from datetime import datetime

import msgspec
from msgspec import Struct

from accounts.roles import Actor, Role
from accounts.services import ensure_team
from audit import trail
from audit.kinds import Touches
from gpuledger_common import bulk
from inventory.models import Gpu
from scheduling import tenures
from scheduling.drift.readings import binding
from scheduling.engine.types import Placement
from scheduling.models import Allocation, Finding, Job
from scheduling.selectors import allocations_with_jobs
from scheduling.services import backdating, ending, records
from scheduling.spec.types import Demand, DeviceRequest, Group, JobSpec, Task

MAX_NAME = 200


class ExternalJob(Struct, frozen=True):
    scheduler: str
    id: str  # allocations with the same one share a job, for as long as any of them lives
    name: str
    namespace: str = ""
    team: str = ""
    unix_user: str = ""
    spec: JobSpec | None = None  # if unknown, it is taken to have asked for what it got


class ExternalAllocation(Struct, frozen=True):
    job: ExternalJob
    id: str  # as in Workload.scheduler_id
    placement: Placement
    started_at: datetime  # when we first saw it: earlier evidence is not held against it
    shared: bool = False
    violations: Sequence[str] = ()
    claim: backdating.Claim | None = None


def live(scheduler: str, nodes: Sequence[str]) -> dict[tuple[str, str], Allocation]:
    """That scheduler's live allocations on these nodes, by node and by its id for them."""
    rows = allocations_with_jobs().filter(ended_at=None, job__scheduler=scheduler)
    prefix = binding(scheduler, "")
    return {
        (each.node_id, each.binding.removeprefix(prefix)): each
        for each in bulk.among(rows, "node", nodes)
    }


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
    backdating.backdate(claims, actor=actor)
    uuids = {uuid for each in allocations for uuid in each.uuids}
    known = bulk.among(Gpu.objects.values_list("uuid", flat=True), "uuid", uuids)
    records.insert_allocations(allocations, ours=False, unknown=uuids.difference(known))
    return allocations


def note_stopping(allocations: Sequence[Allocation], *, actor: str) -> None:
    """Their scheduler has told them to stop, and may give their GPUs to others already."""
    fresh = [each for each in allocations if not each.stopping_since]
    for allocation in fresh:
        allocation.ending = Allocation.Ending.STOPPED
    ending.wind_down(fresh, actor=actor)


def end(
    allocations: Sequence[Allocation],
    *,
    actor: str,
    exit_codes: Mapping[str, int] | None = None,
    reason: str = "",
) -> None:
    """`exit_codes` go by our ids, for those whose scheduler says how they finished."""
    for each in allocations:
        each.exit_code = (exit_codes or {}).get(each.id)
        finished = Allocation.Ending.GONE if each.exit_code is None else Allocation.Ending.FINISHED
        each.ending = each.ending or finished
    ending.end(allocations, actor=actor, reason=reason)


def move(allocations: Sequence[Allocation], node: str) -> None:
    """Their machine has turned out to be a node that we know by another name."""
    tenures.close(allocations)
    for each in allocations:
        each.placement = msgspec.structs.replace(each.placement, node=node)
        each.node_id, each.placement_json = node, msgspec.json.encode(each.placement).decode()
        each.review_at = trail.now()
    trail.touch(Touches.ALLOCATION, (each.id for each in allocations))
    bulk.update(allocations, ["node", "placement_json", "review_at"])
    for chunk in bulk.chunks(allocations):
        Finding.objects.filter(allocation__in=chunk, closed_at=None).update(node=node)


def _jobs_for(assigned: Sequence[ExternalAllocation], actor: str) -> dict[tuple[str, str], Job]:
    running = Job.objects.filter(ended_at=None).exclude(external_id="").defer("source", "spec_json")
    found = bulk.among(running, "external_id", {each.job.id for each in assigned})
    jobs = {(job.scheduler, job.external_id): job for job in found}
    for team in sorted({each.job.team for each in assigned} - {""}):
        ensure_team(name=team, actor=Actor(actor, Role.OPERATOR))
    new = []
    for each in assigned:
        if (key := (each.job.scheduler, each.job.id)) not in jobs:
            new.append(jobs.setdefault(key, _new_job(each.job, each.placement, actor)))
    bulk.insert(new)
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
        team=job.team,
    )


def _spec_of(name: str, placement: Placement) -> JobSpec:
    tasks = tuple(
        Task(task, devices=tuple(DeviceRequest(len(uuids), one_model=False) for uuids in blocks))
        for task, blocks in placement.gpus.items()
    )
    return JobSpec("short", name, Demand((Group(placement.group, tasks),)), digest="")

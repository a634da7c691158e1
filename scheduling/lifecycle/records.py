"""Builds the rows and events of jobs and allocations, whoever placed them."""

from collections.abc import Collection, Sequence
from typing import Any, Protocol

import msgspec

from audit import trail
from gpuledger_common import bulk
from scheduling.asked import asked_by
from scheduling.engine.types import Explanation, Placement
from scheduling.events import AllocationEvent, JobEvent
from scheduling.handover import outbox as handovers
from scheduling.lifecycle import stop_warnings
from scheduling.models import Allocation, Holding, Job, new_id
from scheduling.privacy import reason_for
from scheduling.spec.types import JobSpec
from scheduling.starting import outbox


class Named(Protocol):
    @property
    def id(self) -> str: ...
    @property
    def name(self) -> str: ...
    @property
    def team(self) -> str: ...


def new_job(spec: JobSpec, **fields: Any) -> Job:
    """Builds a job. The caller records its event and inserts it."""
    own = {"name": spec.name, "namespace": spec.namespace, "form": spec.form}
    job = Job(
        id=new_id("job"),
        priority=spec.priority,
        count=sum(group.count for group in spec.demand.groups),
        spec_json=msgspec.json.encode(spec).decode(),
        digest=spec.digest,
        private=spec.private,
        preemptible=spec.preemptible,
        nvlink=spec.demand.nvlink,
        **own | fields,
    )
    job.spec = spec
    return job


def placed_job(spec: JobSpec, *, actor: str = "", **fields: str) -> Job:
    """Builds and records a job that already runs, and so never queues. The caller inserts it."""
    job = new_job(spec, state=Job.State.PLACED, in_queue=False, submitted_at=trail.now(), **fields)
    note_submitted(job, actor)
    return job


def note_submitted(job: Job, actor: str) -> None:
    groups = job.spec.demand.groups
    asked = {group.name: {"count": group.count, "gpus": asked_by(group)} for group in groups}
    job.number = trail.record(
        JobEvent.SUBMITTED,
        f"Job {job.name} was submitted",
        actor=actor or job.submitter,
        job=job.id,
        team=job.team,
        after={
            "name": job.name,
            "form": job.form,
            "priority": job.priority,
            "asked": {} if job.private else asked,
        },
    )


def note_waiting(job: Job, why: Explanation) -> None:
    trail.record(
        JobEvent.QUEUED,
        f"Job {job.name} waits",
        actor=trail.SYSTEM,
        job=job.id,
        team=job.team,
        reason=reason_for(job, why, None).reason,
    )


def new_allocation(job: Named, placement: Placement, *, actor: str) -> Allocation:
    """Builds an allocation and records its event. The caller inserts it."""
    id, uuids = new_id("alloc"), dict.fromkeys(placement.uuids)
    gpus, share = "1 GPU" if len(uuids) == 1 else f"{len(uuids)} GPUs", placement.gpu_memory_mib
    gpus = f"{share:,} MiB of {gpus}" if share else gpus
    number = trail.record(
        AllocationEvent.STARTED,
        f"Job {job.name} was given {gpus} on {placement.node}",
        actor=actor,
        node=placement.node,
        gpus=uuids,
        job=job.id,
        allocation=id,
        team=job.team,
        after={"gpu_memory_mib": share} if share else None,
    )
    allocation = Allocation(
        id=id,
        number=number,
        job_id=job.id,
        team=job.team,
        node_id=placement.node,
        placement_json=msgspec.json.encode(placement).decode(),
        gpu_memory_mib=share,
        started_at=trail.now(),
        review_at=trail.now(),
    )
    allocation.placement = placement
    return allocation


@trail.requires_write
def insert_allocations(
    allocations: Sequence[Allocation], *, ours: bool = True, unknown: Collection[str] = ()
) -> None:
    """GPUs in `unknown` are not in the inventory, so they get no holding."""
    bulk.insert(allocations)
    bulk.insert(
        [
            Holding(
                allocation_id=each.id,
                gpu_id=uuid,
                ours=ours,
                memory_mib=each.gpu_memory_mib,
                card_mib=each.placement.card_mib,
            )
            for each in allocations
            for uuid in each.uuids
            if uuid not in unknown
        ]
    )


def tidy_up(job: Job) -> None:
    """Deletes what is kept only while a job is live."""
    stop_warnings.forget("job", [job.id])
    outbox.erase_secrets(job)
    handovers.erase_secrets(job)


def conclude(job: Job) -> None:
    """Ends a job whose instances have all ended. The caller saves it."""
    its = Allocation.objects.filter(job=job.id).exclude(ending__in=Allocation.WAITS_AGAIN)
    ends = set(its.values_list("ending", "exit_code").distinct())
    cut_short = (Allocation.Ending.FORCED, Allocation.Ending.STOPPED)
    if any(how == Allocation.Ending.LOST or (code and how not in cut_short) for how, code in ends):
        job.state, how = Job.State.FAILED, "failed"
    elif any(ending in cut_short for ending, _ in ends):
        job.state, how = Job.State.STOPPED, "was stopped"
    else:
        job.state, how = Job.State.COMPLETE, "is complete"
    # A job that comes from the queue has only a few fields set, and no `submitted_at`.
    job.ended_at = max(trail.now(), job.submitted_at or trail.now())
    tidy_up(job)
    summary = f"Job {job.name} {how}"
    trail.record(JobEvent[job.state.name], summary, actor=trail.SYSTEM, job=job.id, team=job.team)

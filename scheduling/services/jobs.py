"""Stopping jobs and finishing their allocations. What is freed goes to the queue at once."""

from collections.abc import Sequence

from accounts.roles import Actor, Role
from audit import bulk, trail
from audit.refusals import Conflict, Forbidden, Invalid
from scheduling.models import Allocation, Finding, Holding, Job
from scheduling.selectors import get_allocation, get_job
from scheduling.services import findings, hardware, queue
from scheduling.services.applying import Changes, conclude


def require_owner(job: Job, actor: Actor) -> None:
    actor.require(Role.SUBMITTER)
    if not actor.owns(submitter=job.submitter, team=job.team):
        owner = f"the team {job.team}" if job.team else job.submitter
        raise Forbidden(f"Job {job.name} belongs to {owner}. Ask them, or an operator.")


def live_allocation(id: str, actor: Actor) -> Allocation:
    """An allocation that this actor may speak for."""
    allocation = get_allocation(id)
    require_owner(allocation.job, actor)
    if allocation.ended_at:
        raise Conflict(f"Allocation {id} ended at {allocation.ended_at:%Y-%m-%d %H:%M:%S} UTC.")
    return allocation


@trail.writing()
def stop_job(*, id: str, reason: str = "", actor: Actor) -> Job:
    """Stopping a job that has ended changes nothing."""
    job = get_job(id)
    require_owner(job, actor)
    if not job.ended_at:
        end_job(job, reason=trail.checked_reason(reason), actor=actor)
        queue.serve_queue()
    return job


def end_job(job: Job, *, reason: str, actor: Actor) -> None:
    trail.record(
        "job.stopped",
        f"Job {job.name} was stopped",
        actor=actor.name,
        job=job.id,
        team=job.team,
        before={"state": job.state},
        after={"state": Job.State.STOPPED},
        reason=reason,
    )
    job.state, job.in_queue, job.ended_at = Job.State.STOPPED, False, trail.now()
    job.save(update_fields=Changes.JOB_FIELDS)
    _release(job, list(job.allocations.filter(ended_at=None).order_by("number")), None, actor)


@trail.writing()
def finish_allocation(*, id: str, exit_code: int, actor: Actor) -> Allocation:
    """Saying the same again is harmless, so that a retry is safe."""
    if not -(2**31) <= exit_code < 2**31:
        raise Invalid("exit_code must fit in 32 bits.")
    allocation = get_allocation(id)
    job = allocation.job
    require_owner(job, actor)
    if allocation.exit_code == exit_code:
        return allocation
    allocation = live_allocation(id, actor)
    _release(job, [allocation], exit_code, actor)
    if not job.in_queue and not job.allocations.filter(ended_at=None).exists():
        conclude(job)
        job.save(update_fields=Changes.JOB_FIELDS)
    queue.serve_queue()
    return allocation


def _release(
    job: Job, allocations: Sequence[Allocation], exit_code: int | None, actor: Actor
) -> None:
    how = "was stopped" if exit_code is None else f"finished with exit code {exit_code}"
    for allocation in allocations:
        allocation.ended_at, allocation.exit_code = trail.now(), exit_code
        trail.record(
            "allocation.ended",
            f"Job {job.name} {how} on {allocation.node_id}",
            actor=actor.name,
            node=allocation.node_id,
            gpus=allocation.placement.uuids,
            job=job.id,
            allocation=allocation.id,
            team=job.team,
            after=None if exit_code is None else {"exit_code": exit_code},
        )
    bulk.update(allocations, ["ended_at", "exit_code"])
    for chunk in bulk.chunks(allocations):
        Holding.objects.filter(allocation__in=chunk).update(live=False)
        mismatches = Finding.objects.filter(allocation__in=chunk, kind="mismatch")
        findings.reconcile(mismatches, [], actor=actor.name, why_closed="The allocation ended.")
    hardware.review_holders({allocation.node_id for allocation in allocations})


def change_priority(job: Job, priority: float, *, actor: Actor) -> None:
    trail.record(
        "job.priority_changed",
        f"Job {job.name} now has priority {priority:g}",
        actor=actor.name,
        job=job.id,
        team=job.team,
        before={"priority": job.priority},
        after={"priority": priority},
    )
    job.priority = priority
    job.save(update_fields=["priority"])


@trail.writing()
def note_progress(*, id: str, progress: float, actor: Actor) -> Allocation:
    """A reading, not a change to the ledger, so it makes no event."""
    if not 0 <= progress <= 1:
        raise Invalid("progress must be from 0 to 1.")
    allocation = live_allocation(id, actor)
    allocation.progress = progress
    allocation.save(update_fields=["progress"])
    return allocation

"""Stopping jobs and finishing allocations. Freed GPUs are offered to the queue at once."""

from collections.abc import Sequence

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_common.errors import Conflict, Invalid
from inventory.models import Node
from scheduling.events import JobEvent
from scheduling.external import policy
from scheduling.handover import outbox as handovers
from scheduling.lifecycle import records, release
from scheduling.lifecycle.ownership import live_allocation, require_owner
from scheduling.models import Allocation, Job, UnfinishedStop
from scheduling.placement import queue
from scheduling.placement.changes import Changes
from scheduling.selectors import allocations_with_jobs, get_allocation, get_job
from scheduling.starting import outbox
from scheduling.verification import review

RELEASED_AT_ONCE = 100


def stop_job(*, id: str, reason: str = "", actor: Actor) -> Job:
    """Stopping a job that has ended changes nothing."""
    with trail.write_transaction():
        job = get_job(id)
        require_owner(job, actor)
        policy.check_may_stop(job)
        if job.ended_at:
            return job
        if end_job(job, reason=trail.checked_reason(reason), actor=actor):
            queue.serve_queue()
            return job
    finish_stops(job=job)
    return job


def finish_stops(**which: Job) -> None:
    """Releases in batches the allocations of large jobs that have ended. Beat calls this too."""
    unfinished = UnfinishedStop.objects.filter(**which)
    if not unfinished.exists():
        return
    while unfinished.exists():
        queue.let_others_write()
        with trail.write_transaction():
            for stop in unfinished.order_by("pk")[:1]:
                if _release_a_part(stop.job_id, stop.actor, stop.await_poll):
                    stop.delete()
    queue.serve_until_done()


@trail.requires_write
def end_job(
    job: Job,
    *,
    reason: str,
    actor: Actor,
    state: Job.State = Job.State.STOPPED,
    await_poll: bool = False,
    ending: Allocation.Ending = Allocation.Ending.STOPPED,
) -> bool:
    """Returns whether all allocations were released. If not, `finish_stops` does the rest.

    With `await_poll`, even an allocation that no agent has seen keeps its GPUs until the next poll.
    """
    trail.record(
        JobEvent[state.name],
        f"Job {job.name} {'failed' if state == Job.State.FAILED else 'was stopped'}",
        actor=actor.name,
        job=job.id,
        team=job.team,
        before={"state": job.state},
        after={"state": state},
        reason=reason,
    )
    job.state, job.in_queue, job.ended_at = state, False, max(trail.now(), job.submitted_at)
    job.save(update_fields=Changes.JOB_FIELDS)
    records.tidy_up(job)
    if not (is_over := _release_a_part(job.id, actor.name, await_poll, ending, reason)):
        UnfinishedStop.objects.create(job=job, actor=actor.name, await_poll=await_poll)
    return is_over


def _release_a_part(
    job: str,
    actor: str,
    await_poll: bool,
    ending: Allocation.Ending = Allocation.Ending.STOPPED,
    reason: str = "",
) -> bool:
    """Releases one batch of the job's allocations. Returns whether it was the last batch."""
    running = Allocation.objects.filter(job=job, ended_at=None, stopping_since=None)
    ids = list(running.order_by("number").values_list("id", flat=True)[: RELEASED_AT_ONCE + 1])
    part = list(allocations_with_jobs().filter(id__in=ids[:RELEASED_AT_ONCE]).order_by("number"))
    for allocation in part:
        allocation.ending = ending
    _release(part, actor, await_poll=await_poll, reason=reason)
    return len(ids) <= RELEASED_AT_ONCE


@trail.requires_write
def stop_allocations(
    allocations: Sequence[Allocation],
    *,
    reason: str,
    actor: Actor,
    ending: Allocation.Ending = Allocation.Ending.STOPPED,
) -> None:
    """Stops these instances and leaves their jobs' others. The caller then serves the queue."""
    for allocation in allocations:
        allocation.ending = ending
    _release(allocations, actor.name, await_poll=True, reason=reason)


@trail.write_transaction()
def finish_allocation(*, id: str, exit_code: int, actor: Actor) -> Allocation:
    """Records the exit code. The call is idempotent, so that a retry is safe."""
    if not -(2**31) <= exit_code < 2**31:
        raise Invalid("exit_code must fit in 32 bits.")
    allocation = get_allocation(id)
    require_owner(allocation.job, actor)
    policy.check_may_end(allocation.job)
    if allocation.job.started_by_agent:
        raise Conflict(f"Its node reports how {id} ends. To end it now, stop its job.")
    if allocation.exit_code == exit_code:
        return allocation
    allocation = live_allocation(id, actor)
    if allocation.exit_code is not None:
        raise Conflict(f"Allocation {id} has finished with exit code {allocation.exit_code}.")
    allocation.ending = allocation.ending or Allocation.Ending.FINISHED
    allocation.exit_code = exit_code
    _release([allocation], actor.name)
    queue.serve_queue()
    return allocation


@trail.write_transaction()
def force_release(*, id: str, reason: str, actor: Actor) -> Allocation:
    """Ends an allocation without proof that its work has left. GPUs in use stay off offer."""
    actor.require(Role.OPERATOR)
    if not (reason := trail.checked_reason(reason)):
        raise Invalid("Give a reason for forcing a release.")
    allocation = live_allocation(id, actor)
    allocation.ending = Allocation.Ending.FORCED
    release.end([allocation], actor=actor.name, reason=reason)
    review.review_nodes([allocation.node_id])
    queue.serve_queue()
    return allocation


def _release(
    allocations: Sequence[Allocation], actor: str, *, await_poll: bool = False, reason: str = ""
) -> None:
    handed_out = outbox.handed_out(allocations) | handovers.sent(allocations)

    def must_wait(each: Allocation) -> bool:
        if each.job.started_by_agent or each.job.via:
            return each.id in handed_out
        is_observed = each.node.source == Node.Source.AGENT and each.node.observed_at is not None
        if each.ending == Allocation.Ending.PREEMPTED:
            # Where no agent can see the cards, a `run` says when its command has left them.
            return is_observed or (each.job.is_foreground and each.exit_code is None)
        return bool(each.seen_at) or (await_poll and is_observed)

    release.wind_down([each for each in allocations if must_wait(each)], actor=actor, reason=reason)
    over = [each for each in allocations if not must_wait(each)]
    release.end(over, actor=actor, reason=reason)
    review.review_released(over)

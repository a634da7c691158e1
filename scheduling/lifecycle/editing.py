"""Changing a live job: its priority, its team and its progress."""

from collections.abc import Sequence

from accounts.roles import Actor, Role
from accounts.services import ensure_team
from audit import trail
from gpuledger_common import bulk
from gpuledger_common.errors import Conflict, Invalid
from scheduling.events import JobEvent
from scheduling.external import policy
from scheduling.lifecycle import tenures
from scheduling.lifecycle.ownership import live_allocation
from scheduling.models import Allocation, Job
from scheduling.placement import queue
from scheduling.selectors import get_job


@trail.requires_write
def change_priority(job: Job, priority: float, *, actor: Actor) -> None:
    trail.record(
        JobEvent.PRIORITY_CHANGED,
        f"Job {job.name} now has priority {priority:g}",
        actor=actor.name,
        job=job.id,
        team=job.team,
        before={"priority": job.priority},
        after={"priority": priority},
    )
    job.priority = priority
    job.save(update_fields=["priority"])


@trail.write_transaction()
def note_progress(*, id: str, progress: float, actor: Actor) -> Allocation:
    """Progress is a measurement and not a change to the ledger, so it is not an event."""
    if not 0 <= progress <= 1:
        raise Invalid("progress must be from 0 to 1.")
    allocation = live_allocation(id, actor)
    allocation.progress = progress
    allocation.save(update_fields=["progress"])
    return allocation


@trail.write_transaction()
def revise_job(*, id: str, priority: float, team: str, actor: Actor) -> None:
    actor.require(Role.OPERATOR)
    job = get_job(id)
    if job.ended_at:
        raise Conflict(f"Job {job.name} has ended, and history is not edited.")
    if priority != job.priority:
        policy.check_may_change_priority(job)
        if not 0 <= priority <= 100:
            raise Invalid("A priority is from 0 to 100.")
        change_priority(job, priority, actor=actor)
    change_team([job], ensure_team(name=team, actor=actor) if team else "", actor=actor)
    queue.serve_queue()


@trail.requires_write
def change_team(jobs: Sequence[Job], team: str, *, actor: Actor, reason: str = "") -> None:
    """Moves jobs to a team. Their usage until now stays with their former team."""
    moving = [job for job in jobs if job.team != team]
    for job in moving:
        trail.record(
            JobEvent.TEAM_CHANGED,
            f"Job {job.name} is now of {f'the team {team}' if team else 'no team'}",
            actor=actor.name,
            job=job.id,
            team=team,
            before={"team": job.team},
            after={"team": team},
            reason=reason,
        )
        job.team = team
    for chunk in bulk.chunks([job.id for job in moving]):
        Job.objects.filter(pk__in=chunk).update(team=team)
        live = Allocation.objects.filter(job__in=chunk, ended_at=None)
        tenures.close(list(live))
        live.update(team=team)

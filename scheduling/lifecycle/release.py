"""Ending allocations: at once, or when a poll shows that their containers have gone."""

from collections.abc import Sequence

from django.db.models import Exists, OuterRef

from audit import trail
from gpuledger_common import bulk
from inventory.polling import schedule
from scheduling.events import AllocationEvent, JobEvent
from scheduling.handover import outbox as handovers
from scheduling.lifecycle import records, stop_warnings
from scheduling.models import Allocation, Finding, Holding, Job
from scheduling.starting import outbox
from scheduling.turns import fair_share
from scheduling.verification import findings, hardware_findings, last_verdict
from scheduling.verification.rules.types import OF_HARDWARE

Ending = Allocation.Ending
ENDED_FIELDS = ("ended_at", "ending", "exit_code", "review_at", "verified_until", "rests_on_polls")
_HOW = {
    Ending.FINISHED: "finished",
    Ending.STOPPED: "was stopped",
    Ending.GONE: "is no longer running",
    Ending.FORCED: "was released by force",
    Ending.LOST: "was cut short",
    Ending.PREEMPTED: "was preempted",
    Ending.DECLINED: "declined its GPUs",
    Ending.WITHDRAWN: "was withdrawn",
}


@trail.requires_write
def wind_down(allocations: Sequence[Allocation], *, actor: str, reason: str = "") -> None:
    """Marks allocations as stopping. They keep their GPUs until a poll shows them gone.

    The caller has set each allocation's `ending`.
    """
    for each in allocations:
        each.stopping_since = each.review_at = trail.now()
        trail.record(
            AllocationEvent.STOPPING,
            f"{_summary(each)}, and holds its GPUs until it has left them",
            actor=actor,
            gpus=each.uuids,
            reason=reason,
            **each.subjects,
        )
    bulk.update(allocations, ["ending", "exit_code", "stopping_since", "review_at"])
    stop_warnings.forget("allocation", (each.id for each in allocations))
    _order_stops(allocations)
    schedule.poll_soon({each.node_id for each in allocations})


@trail.requires_write
def end(allocations: Sequence[Allocation], *, actor: str, reason: str = "") -> None:
    """Ends allocations and frees their GPUs.

    The caller has set each allocation's `ending`, and afterwards reviews their nodes for work that
    still runs there.
    """
    if not allocations:
        return
    for each in allocations:
        last_verdict.restore(each)
        each.verified_until, each.rests_on_polls = each.evidence_runs_out_at, False
        each.ended_at = max(trail.now(), each.started_at)
        # A poll that was sent earlier may still show the allocation's container.
        each.review_at = trail.now() if each.node.observed_at else None
        trail.record(
            AllocationEvent.ENDED,
            _summary(each),
            actor=actor,
            gpus=each.uuids,
            after=None if each.exit_code is None else {"exit_code": each.exit_code},
            reason=reason,
            **each.subjects,
        )
    bulk.update(allocations, ENDED_FIELDS)
    stop_warnings.forget("allocation", (each.id for each in allocations))
    for chunk in bulk.chunks(allocations):
        Holding.objects.filter(allocation__in=chunk).update(live=False)
        own = Finding.objects.filter(allocation__in=chunk).exclude(kind__in=OF_HARDWARE)
        findings.reconcile(own, [], actor=actor, why_closed="The allocation ended.")
    hardware_findings.review_ended(allocations)
    fair_share.charge(allocations)
    _order_stops(allocations)
    jobs = {each.job_id: each.job for each in allocations}
    for id in dict.fromkeys(e.job_id for e in allocations if e.ending in Allocation.WAITS_AGAIN):
        _requeue(jobs[id])
    _update_jobs(jobs)


def _order_stops(allocations: Sequence[Allocation]) -> None:
    """Tells whatever runs their work for us: a node's agent, or a Nomad."""
    outbox.order_stops(allocations)
    handovers.order_stops(allocations)


def _summary(allocation: Allocation) -> str:
    code = "" if allocation.exit_code is None else f" with exit code {allocation.exit_code}"
    how = _HOW[Ending(allocation.ending)]
    return f"Job {allocation.job.name} {how}{code} on {allocation.node_id}"


def _requeue(job: Job) -> None:
    """Puts a job back in the queue at its old place. If it holds nothing, its time starts anew."""
    job.refresh_from_db(fields=["ended_at", "ends_by"])
    live = job.allocations.filter(ended_at=None)
    is_leaving = live.filter(ending=Ending.PREEMPTED).exists
    if job.ended_at or (is_leaving() and job.spec.demand.all_at_once):
        return
    summary = f"Job {job.name} is back in the queue"
    trail.record(JobEvent.REQUEUED, summary, actor=trail.SYSTEM, job=job.id, team=job.team)
    job.in_queue, job.requeued_at = True, trail.now()
    job.ends_by = job.ends_by if live.exists() else None
    job.save(update_fields=["in_queue", "requeued_at", "ends_by"])


def _update_jobs(jobs: dict[str, Job]) -> None:
    """Ends each job that now holds nothing, or marks it queued if part of it still waits."""
    running = Exists(Allocation.objects.filter(job=OuterRef("pk"), ended_at=None))
    empty = Job.objects.filter(~running, ended_at=None).values_list("pk", "in_queue")
    undecided = [id for id, job in jobs.items() if not job.ended_at]
    settled = dict(bulk.filter_in(empty, "pk", undecided))
    for id, in_queue in settled.items():
        if in_queue:
            jobs[id].state = Job.State.QUEUED
        else:
            records.conclude(jobs[id])
        jobs[id].save(update_fields=["state", "ended_at"])

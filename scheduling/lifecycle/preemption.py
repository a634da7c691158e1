"""Stopping preemptible work once its warning is over. `placement.evictions` chooses that work."""

from collections import defaultdict

from django.db.models import Exists, OuterRef, QuerySet

from audit import trail
from gpuledger_common import ledger_time
from scheduling.events import JobEvent
from scheduling.lifecycle import release, stopping, timing
from scheduling.lifecycle.deadlines import SERVER
from scheduling.models import Allocation, BookedGpu, Booking, Holding, Job
from scheduling.placement import evictions, queue
from scheduling.placement import snapshot as snapshots
from scheduling.placement.evictions import WARNINGS
from scheduling.selectors import allocations_with_jobs


def enforce() -> None:
    """Beat calls this once a tick. It takes no lock unless work is warned, or may have to be."""
    if _unheard_runs().exists():
        _give_up_on_runs()
    if not (WARNINGS.exists() or _is_a_booking_in_need()):
        return
    while _stop_some():
        queue.let_others_write()


def _unheard_runs() -> QuerySet[Allocation]:
    """Preempted runs that have died. Their nodes have no agent to show that they have left."""
    return Allocation.objects.filter(
        ending=Allocation.Ending.PREEMPTED,
        ended_at=None,
        stopping_since__lte=ledger_time.now() - timing.time_to_hear_from_run(),
        node__observed_at=None,
        job__via="",
    )


@trail.write_transaction()
def _give_up_on_runs() -> None:
    reason = "Its `gpuledger run` did not say that it had left."
    release.end(list(_unheard_runs().select_related("job")), actor=trail.SYSTEM, reason=reason)
    queue.serve_queue()


def _is_a_booking_in_need() -> bool:
    soon = ledger_time.now() + timing.eviction_time()
    if not (near := Booking.objects.filter(ended_at=None, starts_at__lte=soon)).exists():
        return False
    in_the_way = Holding.objects.filter(
        gpu=OuterRef("gpu"),
        live=True,
        allocation__stopping_since=None,
        allocation__job__preemptible=True,
        allocation__job__booking="",
    )
    return BookedGpu.objects.filter(Exists(in_the_way), booking__in=near).exists()


@trail.write_transaction()
def _stop_some() -> bool:
    """Stops the work of a few jobs, and returns whether there was any to stop."""
    snapshot, due = snapshots.current(), WARNINGS.filter(stop_at__lte=trail.now())
    snapshot.is_due |= due.exists()  # the need is checked once more, so that no stop is in vain
    queue.serve(snapshot)
    evictions.update_warnings(snapshot)
    jobs = set(due.order_by("pk").values_list("job", flat=True)[: stopping.RELEASED_AT_ONCE])
    if not jobs:
        return False
    due = due.filter(job__in=jobs)
    causes = dict(due.values_list("job", "message"))
    by_job: dict[str, list[Allocation]] = defaultdict(list)
    for each in allocations_with_jobs().filter(pk__in=due.values("allocation")).order_by("number"):
        by_job[each.job_id].append(each)
    for id, allocations in by_job.items():
        _preempt(allocations[0].job, allocations, evictions.cause_in(causes[id]))
    queue.serve_queue()
    return True


def _preempt(job: Job, allocations: list[Allocation], cause: str) -> None:
    trail.record(
        JobEvent.PREEMPTED,
        f"Job {job.name} was preempted",
        actor=trail.SYSTEM,
        job=job.id,
        team=job.team,
        after={"allocations": len(allocations)},
        reason=cause,
    )
    ending = Allocation.Ending.PREEMPTED
    if job.is_foreground:
        reason = f"It was preempted. {cause}"
        stopping.end_job(job, reason=reason, actor=SERVER, await_poll=True, ending=ending)
    else:
        Job.objects.filter(pk=job.id).update(start_by=None)  # it has had its start
        stopping.stop_allocations(allocations, reason=cause, actor=SERVER, ending=ending)

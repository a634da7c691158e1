"""Which earlier job a request may be served by."""

from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet

from audit import trail
from scheduling.drift.types import Kind
from scheduling.models import Allocation, Finding, Job
from scheduling.selectors import past_time_limit

_ITS_OWN = Allocation.objects.filter(job=OuterRef("pk"))
_CUT_SHORT = (Allocation.Ending.FORCED, Allocation.Ending.STOPPED)


def is_failing(job: Job) -> bool:
    return Job.objects.filter(_failing(), pk=job.pk).exists()


def has_finished(job: Job) -> bool:
    """Every instance has said that it is over, though some may hold GPUs until the next poll."""
    return not (job.in_queue or job.allocations.filter(ended_at=None, stopping_since=None).exists())


def _failing() -> Q:
    """Live jobs that cannot be counted on to complete, though the ledger has yet to end them."""
    failed = Q(exit_code__lt=0) | Q(exit_code__gt=0) | Q(ending__in=_CUT_SHORT)
    over_time = past_time_limit(trail.now())
    live = _ITS_OWN.filter(ended_at=None, stopping_since=None)
    gone, there = live.filter(gone_since__isnull=False), live.filter(gone_since=None)
    cut_off = Finding.objects.filter(kind=Kind.ACCESS_LOST, closed_at=None)
    return (
        Q(Exists(_ITS_OWN.filter(failed | over_time)))
        | Q(Exists(gone), ~Exists(there), in_queue=False)
        | Q(Exists(cut_off.filter(allocation__job=OuterRef("pk"))))
    )


def find_reusable(alike: QuerySet[Job]) -> Job | None:
    """For Arvados: complete, else running, else placed but unheard from (Locked), else queued."""
    # The result of a run that ever drifted came from other hardware than was asked for.
    sound = alike.exclude(allocations__ever_drifted=True)
    # One that vanished, with no exit code, may have left no result.
    succeeded = sound.filter(state=Job.State.COMPLETE, allocations__exit_code=0)
    if complete := succeeded.order_by("ended_at", "number").first():
        return complete
    live = list(
        sound.filter(~_failing(), ended_at=None).annotate(
            progress=Max("allocations__progress"),
            started_at=Min("allocations__started_at"),
            readings=Count("allocations__evidence"),
        )
    )
    # To Arvados, a run at priority 0 is one that nobody wants finished. Still, it has a GPU.
    wanted = [job for job in live if job.priority or job.state != Job.State.PLACED] or live
    if running := [job for job in wanted if job.progress is not None or job.readings]:
        return min(running, key=lambda job: (-(job.progress or 0), job.started_at, job.number))
    return min(
        wanted,
        key=lambda job: (job.state != Job.State.PLACED, -job.priority, job.number),
        default=None,
    )

"""Which earlier job an Arvados request is served by."""

from django.db.models import Count, Max, Min

from scheduling.models import Job


def find_reusable(*, digest: str, team: str) -> Job | None:
    """Complete, else running, else placed but unheard from (Arvados's Locked), else queued."""
    alike = Job.objects.filter(form="arvados", digest=digest, team=team)
    # The result of a run that ever drifted came from other hardware than was asked for.
    sound = alike.exclude(allocations__ever_drifted=True)
    if complete := sound.filter(state=Job.State.COMPLETE).order_by("ended_at", "number").first():
        return complete
    # To Arvados, a run at priority 0 is one that nobody wants finished.
    wanted = sound.filter(ended_at=None).exclude(state=Job.State.PLACED, priority=0)
    live = list(
        wanted.annotate(
            progress=Max("allocations__progress"),
            started_at=Min("allocations__started_at"),
            readings=Count("allocations__evidence"),
        )
    )
    if running := [job for job in live if job.progress is not None or job.readings]:
        return min(running, key=lambda job: (-(job.progress or 0), job.started_at, job.number))
    return min(
        live,
        key=lambda job: (job.state != Job.State.PLACED, -job.priority, job.number),
        default=None,
    )

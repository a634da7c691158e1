"""Serving the queue: by priority, then age, with one reservation against starvation."""

from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter

from msgspec.structs import replace

from audit import bulk, trail
from scheduling.engine.explain import explain
from scheduling.engine.planner import plan, reserve
from scheduling.engine.types import Explanation
from scheduling.models import Job
from scheduling.services import snapshot as snapshots
from scheduling.services.applying import Changes
from scheduling.services.snapshot import Snapshot, Waiting

# Reasons for this many jobs are worked out at a time, so that a long list holds no writer up.
EXPLAINED_AT_ONCE = 50


def serve_queue() -> None:
    """Places what now fits. With nobody waiting, it takes no lock and loads nothing."""
    if Job.objects.filter(in_queue=True).exists():
        with trail.writing():
            served_snapshot()


def served_snapshot() -> Snapshot:
    """Inside writing(): the snapshot, once every waiting job that fits has been placed."""
    snapshot = snapshots.current()
    with snapshot.changing():
        serve(snapshot, Changes(snapshot))
    return snapshot


def serve(snapshot: Snapshot, changes: Changes) -> None:
    """Tries the jobs that `changes` brings, and the whole queue with them if it is due a pass."""
    jobs: Iterable[Waiting] = [snapshot.waiting[id] for id in changes.arrivals]
    if snapshot.serve_at and snapshot.serve_at <= trail.now():
        snapshot.serve_at = snapshot.reservation = None
        jobs = snapshot.waiting.values()
    # Capacity only shrinks during a pass, so what failed for one job fails for its like.
    unplaceable: set[Hashable] = set()
    unreservable: set[Hashable] = set()
    for job in sorted(jobs, key=attrgetter("rank")):
        shape = _shape(snapshot, job)
        if shape not in unplaceable:
            proposal = plan(
                snapshot.fleet, snapshot.request(job), snapshot.reservation_against(job)
            )
            changes.apply(job, proposal)
            if proposal.fits:
                continue
            if not proposal.placements:
                unplaceable.add(shape)
        if snapshot.reservation_against(job):
            continue
        if job.reserves_from > trail.now():
            snapshot.serve_by(job.reserves_from)
        elif (shape := _shape(snapshot, job)) not in unreservable:
            if reservation := reserve(snapshot.fleet, snapshot.request(job)):
                snapshot.reservation = job, replace(reservation, job_name=job.name)
            unreservable.add(shape)
    changes.save()


def _shape(snapshot: Snapshot, job: Waiting) -> Hashable:
    """Equal for jobs that the engine must answer alike."""
    if job.finished or snapshot.fleet.holds_of(job.id):
        return job.id
    return job.demand, job.team, snapshot.reservation_against(job) is None


def explain_waiting(snapshot: Snapshot, ids: Iterable[str]) -> dict[str, Explanation]:
    by_shape: dict[Hashable, Explanation | None] = {}
    found = {}
    for job in (snapshot.waiting[id] for id in ids if id in snapshot.waiting):
        if (shape := _shape(snapshot, job)) not in by_shape:
            request = snapshot.request(job)
            by_shape[shape] = explain(snapshot.fleet, request, snapshot.reservation_against(job))
        if explanation := by_shape[shape]:
            found[job.id] = explanation
    return found


def explanations(jobs: Sequence[Job]) -> dict[str, Explanation]:
    """Why each of these jobs waits, as of now. A stored reason would go out of date.

    The queue is served first, and `jobs` are brought up to date if that placed them.
    """
    found: dict[str, Explanation] = {}
    for chunk in bulk.chunks([job for job in jobs if job.in_queue], EXPLAINED_AT_ONCE):
        with trail.writing():
            found |= explain_waiting(served_snapshot(), [job.id for job in chunk])
            latest = Job.objects.only(*Changes.JOB_FIELDS).in_bulk([job.id for job in chunk])
        for job in chunk:
            for name in Changes.JOB_FIELDS:
                setattr(job, name, getattr(latest[job.id], name))
    return found

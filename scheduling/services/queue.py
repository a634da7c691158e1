"""Serving the queue: by priority, then age, keeping GPUs and quota for jobs that wait long."""

from collections.abc import Hashable, Iterable, Sequence
from operator import attrgetter

from audit import bulk, trail
from scheduling.engine.explain import explain
from scheduling.engine.planner import plan
from scheduling.engine.reserving import claim_quota, reserve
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
    if _is_due_a_pass(snapshot, jobs):
        snapshot.serve_at = snapshot.reservation = None
        snapshot.claims.clear()
        jobs = snapshot.waiting.values()
    # Capacity only shrinks during a pass, so what failed for one job fails for its like.
    unplaceable: set[Hashable] = set()
    considered: set[Hashable] = set()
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
        _guard_against_starving(snapshot, job, considered)
    changes.save()


def _is_due_a_pass(snapshot: Snapshot, arrivals: Iterable[Waiting]) -> bool:
    if snapshot.serve_at and snapshot.serve_at <= trail.now():
        return True
    # One that goes ahead of a long-waiting job may change what is to be kept for that job.
    return any(
        kept and job.rank < kept[0].rank
        for job in arrivals
        for kept in (snapshot.reservation, snapshot.claims.get(job.team))
    )


def _guard_against_starving(snapshot: Snapshot, job: Waiting, considered: set[Hashable]) -> None:
    """The fleet has one reservation to give, and each team's quota one claim."""
    quota = snapshot.quota_for(job)
    may_reserve = snapshot.reservation_against(job) is None
    may_claim = quota is not None and not quota.claimed
    if not (may_reserve or may_claim):
        return
    if job.reserves_from > trail.now():
        snapshot.serve_by(job.reserves_from)
    elif (shape := _shape(snapshot, job)) not in considered:
        considered.add(shape)
        request = snapshot.request(job)
        if may_reserve and (reservation := reserve(snapshot.fleet, request, job.name)):
            snapshot.reservation = job, reservation
        if may_claim and (gpus := claim_quota(snapshot.fleet, request)):
            snapshot.claims[job.team] = job, gpus


def _shape(snapshot: Snapshot, job: Waiting) -> Hashable:
    """Equal for jobs that the engine must answer alike."""
    if job.finished or snapshot.fleet.holdings.of_job(job.id):
        return job.id
    return job.demand, snapshot.quota_for(job), snapshot.reservation_against(job) is None


def explain_waiting(
    snapshot: Snapshot, ids: Iterable[str], by_shape: dict[Hashable, Explanation | None]
) -> dict[str, Explanation]:
    """`by_shape` has what is known of the snapshot as it stands, and is added to."""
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
    by_shape: dict[Hashable, Explanation | None] = {}
    known_of = None
    for chunk in bulk.chunks([job for job in jobs if job.in_queue], EXPLAINED_AT_ONCE):
        with trail.writing():
            snapshot = served_snapshot()
            if (state := (snapshot.position, snapshot.reservation)) != known_of:
                by_shape, known_of = {}, state
            found |= explain_waiting(snapshot, [job.id for job in chunk], by_shape)
            latest = Job.objects.only(*Changes.JOB_FIELDS).in_bulk([job.id for job in chunk])
        for job in chunk:
            for name in Changes.JOB_FIELDS:
                setattr(job, name, getattr(latest[job.id], name))
    return found

"""Giving a job more time, as far as the policy, bookings and the starvation guard allow."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import Min

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_common.errors import Conflict, Invalid
from scheduling.bookings.availability import Period
from scheduling.bookings.quotas import quotas_of
from scheduling.engine.types import Placement
from scheduling.external.policy import check_may_stop
from scheduling.lifecycle import stop_warnings, timing
from scheduling.lifecycle.ownership import require_owner
from scheduling.models import Job, StopWarning
from scheduling.placement import queue
from scheduling.placement import snapshot as snapshots
from scheduling.placement.snapshot import Snapshot
from scheduling.selectors import get_job
from scheduling.spec.units import seconds_in
from scheduling.turns.events import ExtensionEvent
from scheduling.turns.policy import policy
from scheduling.turns.wording import moment, span

LONGEST = timedelta(days=3650)


class _Bound(NamedTuple):
    most: timedelta
    cause: str


@trail.write_transaction()
def extend_job(*, id: str, by: str | int, actor: Actor) -> Job:
    """Adds `by`, such as 2h, to the job's time limit. A refusal says how much it could have."""
    job = get_job(id)
    require_owner(job, actor)
    check_may_stop(job)
    if not (seconds := seconds_in(by, "by")):
        raise Invalid("by must be a length of time, such as 30m or 2h.")
    if job.ended_at:
        raise Conflict(f"Job {job.name} has ended. Submit it again with a longer time limit.")
    if not (job.time_limit or job.ends_by):
        raise Conflict(f"Job {job.name} has no time limit, so it needs no more time.")
    more, granted = timedelta(seconds=seconds), _granted(job)
    if more > (bound := min(_bounds(job, granted, more, actor))).most:
        left = f"at most {span(bound.most)}" if bound.most >= timedelta(seconds=1) else "no"
        raise Conflict(f"Job {job.name} can have {left} more time. {bound.cause}")
    _store(job, granted + more, job.ends_by and job.ends_by + more, more, actor)
    stop_warnings.withdraw(
        job.stop_warnings.filter(cause=StopWarning.Cause.TIME_LIMIT), "It was given more time."
    )
    queue.serve_queue()
    return job


def _granted(job: Job) -> timedelta:
    """The job's whole time so far. Its booking may have given it less than its limit."""
    first: datetime | None = job.allocations.aggregate(first=Min("started_at"))["first"]
    if job.booking and job.ends_by and first:
        return min(job.time_limit or LONGEST, job.ends_by - first)
    return job.time_limit or timedelta()


def _bounds(job: Job, granted: timedelta, more: timedelta, actor: Actor) -> Iterator[_Bound]:
    yield _Bound(LONGEST - granted, f"No time limit is above {span(LONGEST)}.")
    if (longest := policy().max_time_limit) and not actor.can(Role.OPERATOR):
        cause = f"The fleet's policy allows {span(longest)} in all. An operator can give more."
        yield _Bound(timedelta(seconds=longest) - granted, cause)
    snapshot = snapshots.current()
    if job.in_queue and job.ends_by and (own := snapshot.fleet.bookings.get(job.booking)):
        cause = "Some of its instances have yet to start, and must end with its booking."
        yield _Bound(own.ends - job.ends_by, cause)
    holds = snapshot.fleet.holdings.of_job(job.id)
    # Whoever needs a preemptible job's cards can still have them.
    if not (job.ends_by and (places := [e.placement for e in holds if not e.preemptible])):
        return
    if not actor.can(Role.OPERATOR):
        yield from _by_quotas(snapshot, job, places, Period(job.ends_by, job.ends_by + more))
    yield from _by_promises(snapshot, job, places, job.ends_by + timing.overrun())


def _by_quotas(
    snapshot: Snapshot, job: Job, places: list[Placement], added: Period
) -> Iterator[_Bound]:
    """Bookings may need the quota later. A job's own booking covers it until that ends."""
    own = snapshot.fleet.bookings.get(job.booking)
    beyond = Period(max(added.starts, own.ends) if own else added.starts, added.ends)
    count = float(sum(each.gpu_count for each in places))
    for quota in quotas_of(team=job.team, person=job.owner):
        # Running jobs alone do not stop an extension, even if the quota has since been cut.
        is_contested = job.booking or snapshot.quotas.booked.unused(quota.account, *beyond)
        if is_contested and (cause := quota.refusal(count, beyond)):
            yield _Bound(quota.room_until(count, beyond) - added.starts, cause)


def _by_promises(
    snapshot: Snapshot, job: Job, places: list[Placement], clear_at: datetime
) -> Iterator[_Bound]:
    uuids = {uuid for each in places for uuid in each.uuids}
    if booking := snapshot.fleet.bookings.next_on(uuids, trail.now(), but=job.booking):
        cause = f"Its GPUs are booked by {booking.owner} from {moment(booking.starts)}."
        yield _Bound(booking.starts - clear_at, cause)
    for kept in snapshot.guards.without(job.id).reservations.values():
        cause = f"Its place is kept for the job {kept.job_name}, which has waited long."
        starts = kept.starts or (clear_at,) * len(kept.placements)
        for needed, start in zip(kept.placements, starts, strict=True):
            if any(_compete(needed, each) for each in places):
                yield _Bound(start - clear_at, cause)


def _compete(one: Placement, other: Placement) -> bool:
    amounts = ("cpu_mhz", "memory_mib", "disk_mib")
    return one.node == other.node and (
        not set(one.uuids).isdisjoint(other.uuids)
        or any(getattr(one, name) and getattr(other, name) for name in amounts)
    )


def _store(
    job: Job, limit: timedelta, ends_by: datetime | None, more: timedelta, actor: Actor
) -> None:
    before = job.time_limit and int(job.time_limit.total_seconds())
    trail.record(
        ExtensionEvent.EXTENDED,
        f"Job {job.name} was given {span(more)} more",
        actor=actor.name,
        job=job.id,
        team=job.team,
        before={"time_limit": before, "ends_by": job.ends_by},
        after={"time_limit": int(limit.total_seconds()), "ends_by": ends_by},
    )
    job.time_limit, job.ends_by = limit, ends_by
    job.save(update_fields=["time_limit", "ends_by"])

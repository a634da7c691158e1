"""The question that a waiting job puts to the engine: its demand, quotas, time and obstacles."""

import math
from collections.abc import Hashable
from datetime import datetime, timedelta
from itertools import compress

from msgspec.structs import replace

from gpuledger_common import ledger_time
from scheduling.engine.needs import needs_of
from scheduling.engine.quotas import least_count
from scheduling.engine.types import NEVER, Quota, Request, Reservation
from scheduling.lifecycle import timing
from scheduling.placement.snapshot import Snapshot
from scheduling.placement.waiting import Waiting


def request_of(
    snapshot: Snapshot,
    job: Waiting,
    *,
    only_node: str | None = None,
    within_quota: bool = False,
    is_last: bool = False,
) -> Request:
    """No quota binds a job that is sure to make way, unless `within_quota` is given.

    `is_last` is for a job's last try, which is beyond its quota and behind every other job.
    """
    terms, now, demand = job.terms, ledger_time.now(), job.shape.demand
    preemptible = is_sure_to_make_way(snapshot, job)
    if is_last and not preemptible:
        demand, preemptible = replace(demand, start_nodes=snapshot.unpolled), True
    is_bound = within_quota or not preemptible
    team, person = quotas_of(snapshot, job) if is_bound else (None, None)
    booking = snapshot.fleet.bookings.get(terms.booking)
    start = max(now, booking.starts) if booking else now
    ends_by = ends_by_from(snapshot, job, start)
    return Request(
        job.id,
        demand,
        tuple(job.finished.values()),
        quota=team,
        only_node=only_node,
        person_quota=person,
        now=now,
        duration=max(timedelta(), ends_by - start) if ends_by else None,
        overrun=timing.eviction_time() if preemptible else timing.overrun(),
        preemptible=preemptible,
        booking=terms.booking or None,
        via=terms.via,
        reservations=_reservations_against(snapshot, job, is_last=is_last),
    )


def ends_by_from(snapshot: Snapshot, job: Waiting, start: datetime) -> datetime | None:
    """When the job's time would run out, if it were placed then."""
    if job.terms.ends_by:
        return job.terms.ends_by
    by_limit = start + job.time_limit if job.time_limit else None
    if booking := snapshot.fleet.bookings.get(job.terms.booking):
        return min(by_limit or booking.ends, booking.ends)
    return by_limit


def has_begun(snapshot: Snapshot, job: Waiting) -> bool:
    return bool(job.finished or snapshot.fleet.holdings.of_job(job.id))


def likeness(snapshot: Snapshot, job: Waiting) -> Hashable:
    """Jobs with the same likeness get the same plan, unless a guard lies between them."""
    is_alone = has_begun(snapshot, job) or job.id in snapshot.guards.clearings
    return job.id if is_alone else job.kind


def does_time_matter(snapshot: Snapshot) -> bool:
    """Whether a plan may depend on the time, and on a job's time limit."""
    is_timed = any(each.starts for each in snapshot.guards.reservations.values())
    return bool(is_timed or snapshot.fleet.bookings.values())


def quotas_of(snapshot: Snapshot, job: Waiting) -> tuple[Quota | None, Quota | None]:
    """Its team's and its owner's. A booking was held to them when it was made."""
    if job.terms.booking:
        return None, None
    team, person = job.terms.accounts
    return _quota(snapshot, job, team), _quota(snapshot, job, person)


def is_sure_to_make_way(snapshot: Snapshot, job: Waiting) -> bool:
    """Whether the job is preemptible on every node.

    A job that only holds GPUs is not on a polled node, where work that we cannot stop keeps them.
    """
    return job.terms.preemptible and (job.terms.can_be_stopped or not snapshot.polled)


def is_beyond_quota(snapshot: Snapshot, job: Waiting) -> bool:
    """Whether the job may go beyond a quota, and must do so to make its next start."""
    return is_sure_to_make_way(snapshot, job) and bool(accounts_short_of(snapshot, job))


def accounts_short_of(snapshot: Snapshot, job: Waiting) -> set[str]:
    """The quotas that have too little left for the job's next start."""
    quotas = dict(zip(job.terms.accounts, quotas_of(snapshot, job), strict=True))
    tight = {name: each.left for name, each in quotas.items() if each and each.left < job.size.gpus}
    if tight and job.size.share_mib < math.inf:
        least = (least_count(snapshot.fleet.roster, each) for each in needs_of(job.shape.demand))
        needed = job.size.gpus * max(least)
        return {name for name, left in tight.items() if left < needed}
    return set(tight)


def has_a_last_try(snapshot: Snapshot, job: Waiting) -> bool:
    """Whether a preemptible job might get more than it has been offered within its quota."""
    if is_sure_to_make_way(snapshot, job):
        return any(each and each.left < job.size.gpus for each in quotas_of(snapshot, job))
    return job.terms.preemptible and bool(snapshot.unpolled)


def is_behind(snapshot: Snapshot, job: Waiting, guarded: str) -> bool:
    """Whether the starvation guard of the job with that id binds this one."""
    other = snapshot.waiting.get(guarded)
    return other is not None and snapshot.order.is_ahead(other, job)


def _quota(snapshot: Snapshot, job: Waiting, account: str) -> Quota | None:
    quotas, guards, waiting = snapshot.quotas, snapshot.guards, snapshot.waiting
    if (limit := quotas.limit_of(account)) is None:
        return None
    # Preemptible work may run beyond a quota, so it does not use up the quota of other jobs.
    held = quotas.held[account] - (0 if job.terms.preemptible else quotas.preemptible[account])
    claims = [
        (id, sum(each.gpu_count for each in clearing.places.placements))
        for id, clearing in guards.clearings.items()
        if id != job.id and id in waiting and account in waiting[id].terms.accounts
    ]
    claim = guards.claims.get(account)
    if claim and job.id not in guards.clearings and is_behind(snapshot, job, claim[0]):
        claims.append(claim)
    claimed = math.ceil(sum(gpus for _, gpus in claims))
    claimant = waiting[claims[0][0]].terms.name if claims else ""
    now = ledger_time.now()
    booked = quotas.booked.unused(account, now, ends_by_from(snapshot, job, now) or NEVER)
    return Quota(account.partition(":")[2], limit, held, claimed, claimant, booked)


def _reservations_against(
    snapshot: Snapshot, job: Waiting, *, is_last: bool
) -> tuple[Reservation, ...]:
    guards = snapshot.guards
    found = [
        clearing.places
        for id, clearing in guards.clearings.items()
        if id != job.id and id in snapshot.waiting
    ]
    if guards.reservations:
        # Work beyond its quota yields to a guarded job wherever that is in the queue.
        yields, own = is_last or is_beyond_quota(snapshot, job), guards.clearings.get(job.id)
        found += (
            _away_from(kept, own.places) if own else kept
            for id, kept in guards.reservations.items()
            if id != job.id and id in snapshot.waiting and (yields or is_behind(snapshot, job, id))
        )
    return tuple(found)


def _away_from(kept: Reservation, cleared: Reservation) -> Reservation:
    """A starvation guard may not take from a job the nodes that were cleared for it."""
    nodes = {each.node for each in cleared.placements}
    others = [each.node not in nodes for each in kept.placements]
    placements, starts = compress(kept.placements, others), compress(kept.starts, others)
    return Reservation(kept.job_name, tuple(placements), tuple(starts))

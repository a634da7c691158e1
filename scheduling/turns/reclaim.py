"""Taking back idle GPUs that a job waits for, if the fleet's policy says so.

An idle allocation's owner is warned twice: first that it is idle, and then, once a job waits for
its cards, of the time at which it will be stopped. Both must stay true until that time.
"""

from collections.abc import Collection, Hashable
from contextlib import suppress
from datetime import timedelta
from functools import partial

from django.conf import settings
from django.db.models import Q, QuerySet

from audit import trail
from gpuledger_common import bulk
from scheduling.engine.allowance import OutOfTime
from scheduling.engine.evictions import plan_eviction
from scheduling.lifecycle import deadlines, stop_warnings, stopping
from scheduling.models import Allocation, Finding, StopWarning
from scheduling.placement import queue, requests
from scheduling.placement import snapshot as snapshots
from scheduling.placement.holds import Terms
from scheduling.selectors import allocations_with_jobs, polls_run_out_before
from scheduling.turns.policy import policy
from scheduling.turns.wording import moment
from scheduling.verification.rules.types import Kind

WAITERS_CONSIDERED = 50
CHANGED_AT_ONCE = 100
_CAUSE = StopWarning.Cause.IDLE
_WARNINGS = StopWarning.objects.filter(cause=_CAUSE)


def notice() -> timedelta:
    """From the second warning until the stop."""
    return timedelta(seconds=settings.IDLE_SECONDS / 4)


def reclaim_idle() -> None:
    """Beat calls this once a poll."""
    if not (_WARNINGS.exists() or (policy().reclaim and _findings().exists())):
        return
    with trail.write_transaction():
        queue.serve_queue()
        is_on = policy().reclaim
        idle = _idle() if is_on else []
        standing = dict(_WARNINGS.values_list("allocation", "stop_at"))
        why = "It is no longer seen to be idle." if is_on else "Reclaim was turned off."
        _withdraw(standing.keys() - set(idle), why)
        # Those that were told of a stop come first, so that the choice does not wander.
        wanted = _wanted(sorted(idle, key=lambda id: not standing.get(id)))
        now = trail.now()
        due = {id for id in wanted if (at := standing.get(id)) and at <= now}
        # A job's allocations go together, since any of them may yet wake and keep it waiting.
        early = {job.id for id, job in wanted.items() if id not in due}
        due = {id for id in due if wanted[id].id not in early}
        changed = {id for id in idle if id not in standing or bool(standing[id]) != (id in wanted)}
        for allocation in _load(changed):
            waiter = wanted[allocation.id].name if allocation.id in wanted else None
            why = "A job now waits for its GPUs." if waiter else "No job waits for its GPUs now."
            _withdraw({allocation.id} & standing.keys(), why, quietly=bool(waiter))
            _warn(allocation, waiter)
        stopping.stop_allocations(_load(due), reason=deadlines.RECLAIMED, actor=deadlines.SERVER)
        queue.serve_queue()


def _findings() -> QuerySet[Finding]:
    return Finding.objects.filter(kind=Kind.IDLE, closed_at=None)


def _idle() -> list[str]:
    """The allocations that we can stop and that fresh polls show wholly idle, longest first."""
    can_be_stopped = ~Q(allocation__job__run_key="") | Q(allocation__job__started_by_agent=True)
    can_be_stopped |= ~Q(allocation__job__via="")
    found = _findings().filter(
        can_be_stopped,
        allocation__ended_at=None,
        allocation__stopping_since=None,
        node__observed_at__gt=polls_run_out_before(),
    )
    holds = snapshots.current().fleet.holdings
    return [
        id
        for id, gpus in found.order_by("opened_at", "pk").values_list("allocation", "gpus")
        for hold in holds.on(gpus[0])
        if hold.allocation == id and set(hold.placement.uuids) <= set(gpus)
    ]


def _wanted(idle: list[str]) -> dict[str, Terms]:
    """The fewest idle allocations that keep the next jobs waiting, each with that job."""
    snapshot = snapshots.current()
    if not (idle and snapshot.waiting):
        return {}
    leaving = set(snapshot.stopping)
    budget, wanted, considered = queue.Budget(snapshot), dict[str, Terms](), 0
    hopeless: set[Hashable] = set()
    for job in snapshot.in_turn(snapshot.waiting.values()):
        if (kind := requests.likeness(snapshot, job)) in hopeless:
            continue
        own = {each.allocation for each in snapshot.fleet.holdings.of_job(job.id)}
        victims = [(id,) for id in idle if id not in wanted and id not in own]
        if not victims or (considered := considered + 1) > WAITERS_CONSIDERED:
            break
        found, request = None, requests.request_of(snapshot, job)
        with suppress(OutOfTime):
            found = budget.spend(
                job, partial(plan_eviction, snapshot.fleet, request, victims, leaving)
            )
        if found:
            wanted |= dict.fromkeys(found.allocations, job.terms)
            taken = {uuid for each in found.placements for uuid in each.uuids}
            leaving -= {e.allocation for uuid in taken for e in snapshot.fleet.holdings.on(uuid)}
        else:
            hopeless.add(kind)
    return wanted


def _load(ids: Collection[str]) -> list[Allocation]:
    some = sorted(ids)[:CHANGED_AT_ONCE]
    return list(allocations_with_jobs().filter(pk__in=some).order_by("number"))


def _withdraw(ids: Collection[str], reason: str, *, quietly: bool = False) -> None:
    for chunk in bulk.chunks(sorted(ids)):
        if quietly:
            _WARNINGS.filter(allocation__in=chunk).delete()
        else:
            stop_warnings.withdraw(_WARNINGS.filter(allocation__in=chunk), reason)


def _warn(allocation: Allocation, waiter: str | None) -> None:
    job, stop_at = allocation.job, trail.now() + notice() if waiter else None
    then = (
        f"The job {waiter} waits for them, so it will be stopped at {moment(stop_at)} unless it "
        "uses them before then."
        if stop_at
        else "If it stays idle while another job waits for them, it will be stopped."
    )
    message = f"Job {job.name} has left its GPUs on {allocation.node_id} idle. {then}"
    stop_warnings.warn(job, _CAUSE, message, stop_at=stop_at, allocations=[allocation])

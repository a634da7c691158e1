"""What is kept for a long-waiting job, so that the jobs behind it cannot starve it."""

from collections.abc import Sequence

from msgspec.structs import replace

from scheduling.engine.bitsets import without
from scheduling.engine.capacity import View
from scheduling.engine.device_blocks import PER_BUSY_GPU
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import (
    Remains,
    group_requests,
    is_ruled_out,
    placements_of,
    remains_of,
    unspread,
    within_quota,
)
from scheduling.engine.search import MANY_INSTANCES, GroupRequest, attempt, is_large
from scheduling.engine.types import Placement, Quota, Request, Reservation

DRAIN_STEPS = 4  # a node's free CPU, memory and disk count in these parts of what is needed


def reserve(fleet: Fleet, request: Request, job_name: str) -> Reservation | None:
    """What the job would take, within the quota left now, once the nearest holders have left.

    Later jobs cannot set a reserved place back, and ties go by what no holder changes. So
    a reservation moves only to a better place, which can happen only so often.
    """
    placements = _once_drained(fleet, remains_of(fleet, request), request.quota)
    return Reservation(job_name, placements) if placements else None


def claim_quota(fleet: Fleet, request: Request) -> int:
    """The GPUs that the job would take once the other jobs of its team had left too."""
    assert request.quota is not None
    remains = remains_of(fleet, request)
    own = sum(len(placement.uuids) for placement in remains.live)
    placements = _once_drained(fleet, remains, replace(request.quota, held=own))
    return sum(len(placement.uuids) for placement in placements)


def _once_drained(fleet: Fleet, remains: Remains, quota: Quota | None) -> tuple[Placement, ...]:
    view = fleet.drained()
    orders = group_requests(fleet, view, remains)
    if not remains.request.demand.all_at_once:
        orders = _next_instances(orders)
    elif is_large(orders):
        return _on_idle_fleet(fleet, remains) if within_quota(orders, quota) else ()
    if is_ruled_out(fleet, view, remains, orders, quota):
        return ()
    now = fleet.now()
    drawn = [replace(order, handicaps=_shortages(now, order)) for order in orders]
    return _fitted(fleet, view, remains, drawn, quota)


def _on_idle_fleet(fleet: Fleet, remains: Remains) -> tuple[Placement, ...]:
    """Too many places to choose again at each release, so they take no account of holders."""

    def work_out() -> tuple[Placement, ...]:
        view = fleet.idle()
        orders = unspread(group_requests(fleet, view, remains))
        hopeless = is_ruled_out(fleet, view, remains, orders, None)
        return () if hopeless else _fitted(fleet, view, remains, orders, None)

    return fleet.until_nodes_change(("reservation", remains.key), remains.count, work_out)


def _fitted(
    fleet: Fleet, view: View, remains: Remains, orders: Sequence[GroupRequest], quota: Quota | None
) -> tuple[Placement, ...]:
    result = attempt(fleet, view, orders, remains.live, quota)
    if result.short and remains.request.demand.all_at_once:
        return ()
    return placements_of(result.draft, remains)


def _next_instances(orders: Sequence[GroupRequest]) -> list[GroupRequest]:
    """A job that starts piece by piece needs only its next places kept."""
    orders = [order for order in orders if order.nodes]
    if sum(len(order.instances) for order in orders) <= MANY_INSTANCES:
        return orders
    each = max(1, MANY_INSTANCES // len(orders))
    return [replace(order, instances=order.instances[:each]) for order in orders]


def _shortages(now: View, order: GroupRequest) -> list[tuple[int, int]]:
    """Regret for each part of its CPU, memory and disk that is not free yet."""
    need, nodes = order.need, order.nodes
    amounts = (now.cpu, need.cpu_mhz), (now.memory, need.memory_mib), (now.disk, need.disk_mib)
    regret = PER_BUSY_GPU // DRAIN_STEPS
    return [
        (without(nodes, gauge.at_least(nodes, amount * step // DRAIN_STEPS)), regret)
        for gauge, amount in amounts
        for step in range(1, DRAIN_STEPS + 1)
    ]

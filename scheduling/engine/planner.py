"""Plans and reservations. Neither changes the fleet."""

from msgspec.structs import replace

from scheduling.engine.attempt import attempt
from scheduling.engine.bitsets import without
from scheduling.engine.draft import Draft
from scheduling.engine.filling import Order
from scheduling.engine.fleet import Fleet
from scheduling.engine.orders import gpus_wanted, orders_for
from scheduling.engine.regret import PER_BUSY_GPU
from scheduling.engine.remains import Remains, remains_of
from scheduling.engine.snapshot.view import View
from scheduling.engine.types import Placement, Plan, Request, Reservation

NO_ROOM = Plan((), fits=False)
DRAIN_STEPS = 4  # a node's free CPU, memory and disk count in these parts of what is needed


def plan(fleet: Fleet, request: Request, reservation: Reservation | None = None) -> Plan:
    """Places what remains of a job, leaving room for another job's reservation."""
    view, remains = view_for(fleet, request, reservation), remains_of(fleet, request)
    orders = orders_for(fleet, view, remains)
    if orders and not any(order.nodes for order in orders):
        return NO_ROOM
    result = attempt(fleet, view, orders, remains.live, request.quota)
    if result.short and request.demand.all_at_once:
        return NO_ROOM
    return Plan(_placements(result.draft, remains), fits=not result.short)


def reserve(fleet: Fleet, request: Request) -> Reservation | None:
    """What the rest of a job would take once the holders nearest to leaving have left.

    Later jobs cannot set a reserved place back, and ties go by what no holder changes. So
    a reservation moves only to a better place, which can happen only so often.
    A request has no name, so the caller replaces `job_name`.
    """
    view, remains, quota = fleet.drained(), remains_of(fleet, request), request.quota
    orders = orders_for(fleet, view, remains)
    if not orders or not all(order.nodes for order in orders):
        return None
    if quota and gpus_wanted(orders) > max(0, quota.limit - quota.held):
        return None
    now = fleet.now()
    drawn = [replace(order, handicaps=_shortages(now, order)) for order in orders]
    result = attempt(fleet, view, drawn, remains.live)
    if result.short:
        return None
    return Reservation(request.job, request.job, _placements(result.draft, remains))


def view_for(fleet: Fleet, request: Request, reservation: Reservation | None) -> View:
    return fleet.now(None if reservation and reservation.job == request.job else reservation)


def _shortages(now: View, order: Order) -> list[tuple[int, int]]:
    """Regret for each part of its CPU, memory and disk that is not free yet."""
    need, nodes = order.need, order.nodes
    amounts = (now.cpu, need.cpu_mhz), (now.memory, need.memory_mib), (now.disk, need.disk_mib)
    regret = PER_BUSY_GPU // DRAIN_STEPS
    return [
        (without(nodes, gauge.at_least(nodes, amount * step // DRAIN_STEPS)), regret)
        for gauge, amount in amounts
        for step in range(1, DRAIN_STEPS + 1)
    ]


def _placements(draft: Draft, remains: Remains) -> tuple[Placement, ...]:
    placements = [draft.placement(pick) for pick in draft.picks]
    if len(remains.needs) > 1:
        turns = {need.group.name: turn for turn, need in enumerate(remains.needs)}
        placements.sort(key=lambda placement: turns[placement.group])
    return tuple(placements)

"""Plans. Making one does not change the fleet."""

import sys
from collections.abc import Sequence

from scheduling.engine.attempt import attempt
from scheduling.engine.draft import Draft
from scheduling.engine.filling import Order
from scheduling.engine.fleet import Fleet
from scheduling.engine.orders import orders_for, within_quota
from scheduling.engine.remains import Remains, remains_of
from scheduling.engine.snapshot.view import View
from scheduling.engine.totals import count_places, is_large
from scheduling.engine.types import Placement, Plan, Quota, Request, Reservation

NO_ROOM = Plan((), fits=False)


def plan(fleet: Fleet, request: Request, reservation: Reservation | None = None) -> Plan:
    """Places what remains of a job, leaving room for another job's reservation."""
    view, remains = view_for(fleet, reservation), remains_of(fleet, request)
    orders = orders_for(fleet, view, remains)
    if orders and is_ruled_out(fleet, view, remains, orders, request.quota):
        return NO_ROOM
    result = attempt(fleet, view, orders, remains.live, request.quota)
    if result.short and request.demand.all_at_once:
        return NO_ROOM
    return Plan(placements_of(result.draft, remains), fits=not result.short)


def view_for(fleet: Fleet, reservation: Reservation | None) -> View:
    return fleet.unreserved(reservation) if reservation else fleet.now()


def is_ruled_out(
    fleet: Fleet, view: View, remains: Remains, orders: Sequence[Order], quota: Quota | None
) -> bool:
    """Whether it is plain, without trying, that the job gets nothing."""
    if not remains.request.demand.all_at_once:
        left = quota.left if quota else sys.maxsize
        return not any(order.nodes and order.need.gpus.count <= left for order in orders)
    if not all(order.nodes for order in orders) or not within_quota(orders, quota):
        return True
    return is_large(orders) and bool(count_places(Draft(fleet, view, remains.live), orders).short)


def placements_of(draft: Draft, remains: Remains) -> tuple[Placement, ...]:
    placements = [draft.placement(pick) for pick in draft.picks]
    if len(remains.needs) > 1:
        turns = {need.group.name: turn for turn, need in enumerate(remains.needs)}
        placements.sort(key=lambda placement: turns[placement.group])
    return tuple(placements)

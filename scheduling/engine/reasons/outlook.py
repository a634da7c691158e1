"""Whether a job that does not fit now ever could. "Never" is said only when it is certain."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from scheduling.engine.bitsets import union
from scheduling.engine.capacity import View
from scheduling.engine.draft import Draft
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.planner import Remains, group_requests, unspread
from scheduling.engine.search import (
    MANY_INSTANCES,
    Attempt,
    GroupRequest,
    attempt,
    count_places,
    is_large,
    usable_nodes,
)

NEVER = "Can never fit on this fleet."
NEVER_WHOLE = "Can never fit on this fleet all at the same time."
BUSY = "Waiting for capacity."
OUT_OF_SERVICE = "Waiting for capacity that is out of service."
UNDECIDED = (
    "Waiting for capacity. The search reached its limit, so it may have missed a way to fit: "
    "use fewer rules or device blocks, or name the models."
)
NOT_FOUND = (
    "Waiting for capacity. No way was found to fit all of it together even on an idle fleet, "
    "though the search does not try every arrangement."
)


class Diagnosis(Struct, frozen=True):
    outlook: Literal["never", "capacity"]
    headline: str
    evidence: Attempt


def diagnose(remains: Remains, now: Attempt) -> Diagnosis:
    """Lifts first the holders, then the cordons and faults, until the job fits."""
    fleet = now.draft.fleet
    if now.draft.undecided:
        return Diagnosis("capacity", UNDECIDED, now)
    if remains.count > MANY_INSTANCES:
        key = "outlook", remains.key
        found = fleet.until_nodes_change(
            key, remains.count, lambda: _without_holders(fleet, remains)
        )
    else:
        found = _without_holders(fleet, remains)
    return found if isinstance(found, Diagnosis) else Diagnosis("capacity", found, now)


def _without_holders(fleet: Fleet, remains: Remains) -> Diagnosis | str:
    """Just the headline, where the fleet as it is now is the better evidence."""
    _, idle = _trial(fleet, fleet.idle(), remains)
    if not idle.short:
        return BUSY
    orders, installed = _trial(fleet, fleet.installed(), remains)
    if not installed.short:
        return UNDECIDED if idle.draft.undecided else OUT_OF_SERVICE
    if installed.draft.undecided:
        return UNDECIDED
    if any(not usable_nodes(installed.draft, order) for order, _ in installed.short):
        return Diagnosis("never", NEVER, installed)
    if installed.ceilings or _is_too_much(remains, orders, installed):
        return Diagnosis("never", NEVER_WHOLE, installed)
    return Diagnosis("capacity", NOT_FOUND, installed)


def _trial(fleet: Fleet, view: View, remains: Remains) -> tuple[list[GroupRequest], Attempt]:
    orders = group_requests(fleet, view, remains)
    if is_large(orders):
        orders = unspread(orders)
        counted = count_places(Draft(fleet, view, remains.live), orders)
        if counted.short:
            return orders, counted
    return orders, attempt(fleet, view, orders, remains.live)


def _is_too_much(remains: Remains, orders: Sequence[GroupRequest], failed: Attempt) -> bool:
    """Whether no other arrangement could have done better."""
    fleet, view = failed.draft.fleet, failed.draft.view
    idle = Draft(fleet, view, remains.live)
    nodes = union(usable_nodes(idle, order) for order in orders)
    is_forced = all(order.one_each and not order.need.distinct for order in orders)
    if is_forced or nodes.bit_count() == 1:
        return True  # there is no choice of node, and the cards of one node are dealt exactly
    alone = (
        failed if len(orders) == 1 else attempt(fleet, view, [order], remains.live)
        for order, _ in failed.short
        if _is_placed_exactly(order.need)
    )
    if any(each.short for each in alone):
        return True
    return bool(count_places(idle, orders).short) and not idle.undecided


def _is_placed_exactly(need: Need) -> bool:
    """With two distinct_property rules, an early pick can bar two later ones."""
    return len({rule.attribute for rule in need.distinct if rule.attribute}) < 2

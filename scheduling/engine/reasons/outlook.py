"""Whether a job that does not fit now ever could. "Never" is said only when it is certain."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from scheduling.engine.attempt import Attempt, attempt
from scheduling.engine.bitsets import members, union
from scheduling.engine.draft import Draft
from scheduling.engine.filling import Order
from scheduling.engine.needs import Need
from scheduling.engine.orders import orders_for
from scheduling.engine.remains import Remains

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
    view = fleet.drained()
    drained = attempt(fleet, view, orders_for(fleet, view, remains), remains.live)
    if not drained.short:
        return Diagnosis("capacity", BUSY, now)
    view = fleet.installed()
    orders = orders_for(fleet, view, remains)
    installed = attempt(fleet, view, orders, remains.live)
    if not installed.short:
        return Diagnosis("capacity", UNDECIDED if drained.draft.undecided else OUT_OF_SERVICE, now)
    if installed.draft.undecided:
        return Diagnosis("capacity", UNDECIDED, now)
    return _when_short_of_hardware(remains, orders, installed)


def _when_short_of_hardware(
    remains: Remains, orders: Sequence[Order], installed: Attempt
) -> Diagnosis:
    fleet, view = installed.draft.fleet, installed.draft.view
    short = [order for order, _ in installed.short]
    if any(not fleet.rankings.rank(view, order.need, order.nodes).served for order in short):
        return Diagnosis("never", NEVER, installed)
    alone = (
        installed if len(orders) == 1 else attempt(fleet, view, [order], remains.live)
        for order in short
        if _is_placed_exactly(order.need)
    )
    if any(each.short for each in alone) or _too_much_in_all(remains, orders, installed.draft):
        return Diagnosis("never", NEVER_WHOLE, installed)
    return Diagnosis("capacity", NOT_FOUND, installed)


def _is_placed_exactly(need: Need) -> bool:
    """With two distinct_property rules, an early pick can bar two later ones."""
    return len({rule.attribute for rule in need.distinct if rule.attribute}) < 2


def _too_much_in_all(remains: Remains, orders: Sequence[Order], failed: Draft) -> bool:
    fleet, view = failed.fleet, failed.view
    nodes = union(fleet.rankings.rank(view, order.need, order.nodes).served for order in orders)
    is_forced = all(order.one_each and not order.need.distinct for order in orders)
    if is_forced or nodes.bit_count() == 1:
        return True  # there is no choice of node, and the cards of one node are dealt exactly
    idle = Draft(fleet, view, remains.live)
    rooms = [idle.room(slot) for slot in members(nodes)]
    has = [(r.cards.free.bit_count(), r.cpu_mhz, r.memory_mib, r.disk_mib, 1) for r in rooms]
    asks = [[len(order.instances) * amount for amount in _amounts(order.need)] for order in orders]
    return any(
        sum(asked) > sum(max(0, amount) for amount in there)
        for asked, there in zip(zip(*asks, strict=True), zip(*has, strict=True), strict=True)
    )


def _amounts(need: Need) -> tuple[int, ...]:
    """GPUs, CPU, memory, disk, and nodes to itself."""
    is_alone = any(rule.whole_job and not rule.attribute for rule in need.distinct)
    return need.gpus.count, need.cpu_mhz, need.memory_mib, need.disk_mib, is_alone

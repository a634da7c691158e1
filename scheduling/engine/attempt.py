"""Places the groups of a job in one view, in an order in which they do not defeat each other."""

import sys
from collections.abc import Sequence

from msgspec import Struct

from scheduling.engine.bitsets import bitset, without
from scheduling.engine.draft import Draft
from scheduling.engine.feasible import candidates, eligible, suited
from scheduling.engine.filling import Order, fill
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.remains import Remains
from scheduling.engine.snapshot.view import View
from scheduling.engine.types import Placement, Quota

MAX_TRIES = 4


class Attempt(Struct, frozen=True):
    draft: Draft
    short: list[tuple[Order, int]]  # each with the number of its instances that found no place


def orders_for(fleet: Fleet, view: View, remains: Remains) -> list[Order]:
    nodes = eligible(fleet, remains.request.only_node)
    if remains.request.demand.system:
        orders = [_system_order(fleet, view, remains, need, nodes) for need in remains.needs]
        return [order for order in orders if order.instances]
    return [
        Order(need, instances, candidates(fleet, view, need, nodes))
        for need in remains.needs
        if (instances := remains.instances(need))
    ]


def _system_order(fleet: Fleet, view: View, remains: Remains, need: Need, nodes: int) -> Order:
    slots, done = fleet.roster.slots, remains.nodes_done(need)
    nodes = without(nodes, bitset(slots[name] for name in done if name in slots))
    for rule in need.distinct:
        if rule.attribute:
            nodes = without(nodes, fleet.attributes.columns[rule.attribute].nodes.get(None, 0))
    wanted = suited(fleet, fleet.drained(), need, nodes).bit_count()
    # A group that runs nowhere waits for its first node.
    instances = [0] * (wanted if done else max(wanted, 1))
    return Order(need, instances, candidates(fleet, view, need, nodes), one_each=True)


def attempt(
    fleet: Fleet,
    view: View,
    orders: Sequence[Order],
    live: Sequence[Placement],
    quota: Quota | None = None,
) -> Attempt:
    """Groups that come up short go first in the next try, and the fullest try is kept."""
    if len(orders) == 1:
        return _try(fleet, view, orders, live, quota)
    orders = sorted(orders, key=_hardest_first)
    best = latest = _try(fleet, view, orders, live, quota)
    for _ in range(MAX_TRIES - 1):
        starved = [order for order, _ in latest.short if order.nodes]
        if all(one is other for one, other in zip(starved, orders, strict=False)):
            break
        names = {order.need.group.name for order in starved}
        orders = starved + [order for order in orders if order.need.group.name not in names]
        latest = _try(fleet, view, orders, live, quota)
        best = max(best, latest, key=lambda each: len(each.draft.picks))
    return best


def _hardest_first(order: Order) -> tuple[int, ...]:
    need = order.need
    shortest_list = min(map(len, need.gpus.allow_lists), default=sys.maxsize)
    return shortest_list, order.nodes.bit_count(), -need.gpus.count, -need.cpu_mhz, -need.memory_mib


def _try(
    fleet: Fleet,
    view: View,
    orders: Sequence[Order],
    live: Sequence[Placement],
    quota: Quota | None,
) -> Attempt:
    draft, short = Draft(fleet, view), []
    if live and not view.counts_holds:
        draft.keep(live)
    allowance = sys.maxsize if quota is None else max(0, quota.limit - quota.held)
    for order in orders:
        each = order.need.gpus.count
        most = allowance // each if each else sys.maxsize
        added = fill(draft, order, live, most) if order.nodes and most else 0
        allowance -= added * each
        if added < len(order.instances):
            short.append((order, len(order.instances) - added))
    return Attempt(draft, short)


def gpus_wanted(orders: Sequence[Order]) -> int:
    return sum(len(order.instances) * order.need.gpus.count for order in orders)

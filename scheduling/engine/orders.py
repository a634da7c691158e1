"""What is wanted of each group, and the nodes that it may go to."""

from collections.abc import Sequence

from msgspec.structs import replace

from scheduling.engine.bitsets import bitset, without
from scheduling.engine.draft import Draft
from scheduling.engine.feasible import candidates, eligible
from scheduling.engine.filling import Order, fill
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.remains import Remains
from scheduling.engine.snapshot.view import View
from scheduling.engine.types import Quota


def orders_for(fleet: Fleet, view: View, remains: Remains) -> list[Order]:
    nodes = eligible(fleet, remains.request.only_node)
    if remains.request.demand.system:
        orders = [_system_order(fleet, view, remains, need, nodes) for need in remains.needs]
        return [order for order in orders if order.instances]
    return [
        Order(need, instances, *candidates(fleet, view, need, nodes))
        for need in remains.needs
        if (instances := remains.instances(need))
    ]


def gpus_wanted(orders: Sequence[Order]) -> int:
    return sum(len(order.instances) * order.need.gpus.count for order in orders)


def within_quota(orders: Sequence[Order], quota: Quota | None) -> bool:
    return quota is None or gpus_wanted(orders) <= quota.left


def unspread(orders: Sequence[Order]) -> list[Order]:
    """Spreads make each instance several times slower to place, and never keep one out."""
    return [replace(order, need=replace(order.need, spreads=())) for order in orders]


def _system_order(fleet: Fleet, view: View, remains: Remains, need: Need, nodes: int) -> Order:
    slots, done = fleet.roster.slots, remains.nodes_done(need)
    nodes = without(nodes, bitset(slots[name] for name in done if name in slots))
    wanted = _nodes_suited(fleet, remains, need, nodes)
    # A group that runs nowhere waits for its first node.
    instances = [0] * (wanted if done else max(wanted, 1))
    return Order(need, instances, *candidates(fleet, view, need, nodes), one_each=True)


def _nodes_suited(fleet: Fleet, remains: Remains, need: Need, nodes: int) -> int:
    """How many would take an instance if they were idle."""
    idle = fleet.idle()
    order = Order(need, (), *candidates(fleet, idle, need, nodes), one_each=True)
    ranking = fleet.rankings.rank(idle, need, order.nodes)
    suited = (ranking.served | ranking.undecided).bit_count() + order.cut_short
    if not any(rule.attribute for rule in need.distinct):
        return suited
    return fill(Draft(fleet, idle, remains.live), replace(order, instances=[0] * suited), suited)

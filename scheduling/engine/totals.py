"""Shows by counting that a job does not fit, which is much quicker than placing it."""

import sys
from collections import Counter
from collections.abc import Sequence

from scheduling.engine import allowance
from scheduling.engine.attempt import Attempt, Ceiling
from scheduling.engine.bitsets import members, union
from scheduling.engine.cards.offer import Offer
from scheduling.engine.draft import Draft
from scheduling.engine.filling import Order
from scheduling.engine.needs import Distinct, Need
from scheduling.engine.ranking import offer_of
from scheduling.engine.snapshot.view import Room

MANY_INSTANCES = 500  # placing this many takes a few milliseconds


def is_large(orders: Sequence[Order]) -> bool:
    return sum(len(order.instances) for order in orders if not order.one_each) > MANY_INSTANCES


def count_places(draft: Draft, orders: Sequence[Order]) -> Attempt:
    """Lists as short the groups that have too few places. None may be, and the job still fail."""
    shortfalls = [found for order in orders if (found := _alone(draft, order))]
    if not shortfalls and len(orders) > 1 and (ceiling := _together(draft, orders)):
        draft.undecided = any(order.cut_short for order in orders)
        shortfalls = [(orders[-1], 1, ceiling)]
    short = [(order, missing) for order, missing, _ in shortfalls]
    return Attempt(draft, short, {order.need.group.name: top for order, _, top in shortfalls})


def _alone(draft: Draft, order: Order) -> tuple[Order, int, Ceiling] | None:
    """How many instances have no place even if no other group takes any."""
    wanted = len(order.instances)
    ranking = draft.fleet.rankings.rank(draft.view, order.need, order.nodes)
    found, rule = _places(draft, order, ranking.served, 0)
    if found == wanted:
        return None
    most = found
    if ranking.undecided:
        most, _ = _places(draft, order, ranking.served, ranking.undecided)
    draft.undecided |= order.cut_short or most == wanted
    return order, wanted - most or wanted - found, Ceiling(ranking.served, rule)


def _together(draft: Draft, orders: Sequence[Order]) -> Ceiling | None:
    """If the groups ask for more in all than their nodes have, or than the job's rules allow."""
    nodes = union(usable_nodes(draft, order) for order in orders)
    instances = sum(len(order.instances) for order in orders)
    for limit in draft.limits(orders[0].need):
        if limit.rule.whole_job and limit.room(nodes) < instances:
            return Ceiling(nodes, limit.rule)
    has = [_supply(draft.room(slot)) for slot in members(nodes)]
    for at, asks in enumerate(zip(*(_demand(order.need) for order in orders), strict=True)):
        asked = sum(len(order.instances) * ask for order, ask in zip(orders, asks, strict=True))
        if asked > sum(amounts[at] for amounts in has if amounts[at] > 0):
            return Ceiling(nodes, None)
    return None


def usable_nodes(draft: Draft, order: Order) -> int:
    """Those whose cards serve one instance, or may."""
    ranking = draft.fleet.rankings.rank(draft.view, order.need, order.nodes)
    return ranking.served | ranking.undecided


def _places(draft: Draft, order: Order, served: int, undecided: int) -> tuple[int, Distinct | None]:
    """No more instances fit than this, with the rule that says so. It stops at those wanted."""
    need, nodes = order.need, served | undecided
    most, rule = len(order.instances), None
    for limit in draft.limits(need):
        if (room := limit.room(nodes)) < most:
            most, rule = room, limit.rule
    if nodes.bit_count() >= most:
        return most, rule
    found = _places_with_cards(draft, need, served)
    found += sum(_places_in(draft.room(slot), need) for slot in members(undecided))
    return (most, rule) if most <= found else (found, None)


def _places_with_cards(draft: Draft, need: Need, nodes: int) -> int:
    machines = draft.fleet.roster.machines
    alike = Counter((draft.room(at), offer_of(need.gpus, machines[at])) for at in members(nodes))
    return sum(
        number * min(_places_in(room, need), _places_among(room.cards.free, offer))
        for (room, offer), number in alike.items()
    )


def _places_in(room: Room, need: Need) -> int:
    pairs = zip(_supply(room), _demand(need), strict=True)
    return min((max(0, has) // asks for has, asks in pairs if asks), default=sys.maxsize)


def _places_among(free: int, offer: Offer) -> int:
    allowance.check()
    wants = [block.want for block in offer.blocks]
    each = (sum((pool & free).bit_count() // want.count for pool in want.pools) for want in wants)
    return min(each, default=sys.maxsize)


def _supply(room: Room) -> tuple[int, int, int, int]:
    return room.cards.free.bit_count(), room.cpu_mhz, room.memory_mib, room.disk_mib


def _demand(need: Need) -> tuple[int, int, int, int]:
    return need.gpus.count, need.cpu_mhz, need.memory_mib, need.disk_mib

"""Places the groups of a job in one view, in an order in which they do not defeat each other."""

import sys
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine.draft import Draft
from scheduling.engine.filling import Order, fill
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Distinct
from scheduling.engine.snapshot.view import View
from scheduling.engine.types import Placement, Quota

MAX_REORDERINGS = 3
# Larger jobs get one try.
MAX_RETRIED_GROUPS = 32
MAX_RETRIED_INSTANCES = 2000


class Ceiling(Struct, frozen=True):
    """The nodes that could take some of a group's instances, and what lets them take no more."""

    nodes: int
    rule: Distinct | None  # None: their room


class Attempt(Struct, frozen=True):
    draft: Draft
    short: list[tuple[Order, int]]  # each with the number of its instances that found no place
    # By group, if places were only counted. The draft is then empty, and more may be short.
    ceilings: Mapping[str, Ceiling] = {}


def attempt(
    fleet: Fleet,
    view: View,
    orders: Sequence[Order],
    live: Sequence[Placement],
    quota: Quota | None = None,
) -> Attempt:
    """The first try that places everything, or else the fullest."""
    allowance = sys.maxsize if quota is None else quota.left
    orders = sorted(orders, key=_hardest_first) if len(orders) > 1 else orders
    best = _try(Draft(fleet, view, live), orders, allowance)
    if best.short and _is_worth_retrying(orders):
        for other in _retries(best, orders, live, allowance):
            best = max(best, other, key=lambda each: len(each.draft.picks))
            if not best.short:
                break
    return best


def _try(draft: Draft, orders: Sequence[Order], allowance: int) -> Attempt:
    short = []
    for order in orders:
        each = order.need.gpus.count
        most = allowance // each if each else sys.maxsize
        added = fill(draft, order, most) if order.nodes and most else 0
        allowance -= added * each
        if added < len(order.instances):
            short.append((order, len(order.instances) - added))
            draft.undecided |= order.cut_short
    return Attempt(draft, short)


def _hardest_first(order: Order) -> tuple[int, ...]:
    need = order.need
    shortest_list = min(map(len, need.gpus.allow_lists), default=sys.maxsize)
    return shortest_list, order.nodes.bit_count(), -need.gpus.count, -need.cpu_mhz, -need.memory_mib


def _is_worth_retrying(orders: Sequence[Order]) -> bool:
    rivals = sum(bool(order.nodes) for order in orders)
    instances = sum(len(order.instances) for order in orders)
    return 1 < rivals <= MAX_RETRIED_GROUPS and instances <= MAX_RETRIED_INSTANCES


def _retries(
    latest: Attempt, orders: Sequence[Order], live: Sequence[Placement], allowance: int
) -> Iterator[Attempt]:
    """Groups that came up short go first. As a last resort, preferences give way to packing."""
    fleet, view, turns = latest.draft.fleet, latest.draft.view, list(orders)
    for _ in range(MAX_REORDERINGS):
        starved = [order for order, _ in latest.short]
        names = {order.need.group.name for order in starved}
        if all(order.need.group.name in names for order in turns[: len(starved)]):
            break
        turns = starved + [order for order in turns if order.need.group.name not in names]
        latest = _try(Draft(fleet, view, live), turns, allowance)
        yield latest
    for turn in (orders, orders[::-1]):
        tight = [replace(order, tight=True) for order in turn]
        yield _try(Draft(fleet, view, live), tight, allowance)

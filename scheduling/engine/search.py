"""The search for places: for one group, for a whole job, and by counting alone for a large one."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine import allowance
from scheduling.engine.bitsets import bitset, members, union, without
from scheduling.engine.capacity import Room, View
from scheduling.engine.card_choice import Choice, Miss, Offer
from scheduling.engine.draft import Draft
from scheduling.engine.feasibility import has_amounts
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Distinct, Need
from scheduling.engine.ranking import Ranking, offer_of
from scheduling.engine.scoring import NodeScores
from scheduling.engine.types import Placement, Quota

MAX_REARRANGING = 100_000  # in one draft; dealing n blocks again counts as n squared

MAX_REORDERINGS = 3
# Larger jobs get one try.
MAX_RETRIED_GROUPS = 32
MAX_RETRIED_INSTANCES = 2000

MANY_INSTANCES = 500  # placing this many takes a few milliseconds


class GroupRequest(Struct, frozen=True):
    """The instances of one group that are wanted, and the nodes that they may go to."""

    need: Need
    instances: Sequence[int]
    nodes: int
    cut_short: bool  # there may be more such nodes beyond its horizon
    one_each: bool = False  # as in a system job
    tight: bool = False  # fill node after node, whatever it prefers
    handicaps: Sequence[tuple[int, int]] = ()  # nodes, and a regret to add to theirs


class Ceiling(Struct, frozen=True):
    """The nodes that could take some of a group's instances, and what lets them take no more."""

    nodes: int
    rule: Distinct | None  # None: their room


class Attempt(Struct, frozen=True):
    draft: Draft
    short: list[
        tuple[GroupRequest, int]
    ]  # each with the number of its instances that found no place
    # By group, if places were only counted. The draft is then empty, and more may be short.
    ceilings: Mapping[str, Ceiling] = {}


def attempt(
    fleet: Fleet,
    view: View,
    orders: Sequence[GroupRequest],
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


def _try(draft: Draft, orders: Sequence[GroupRequest], allowance: int) -> Attempt:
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


def _hardest_first(order: GroupRequest) -> tuple[int, ...]:
    need = order.need
    shortest_list = min(map(len, need.gpus.allow_lists), default=sys.maxsize)
    return shortest_list, order.nodes.bit_count(), -need.gpus.count, -need.cpu_mhz, -need.memory_mib


def _is_worth_retrying(orders: Sequence[GroupRequest]) -> bool:
    rivals = sum(bool(order.nodes) for order in orders)
    instances = sum(len(order.instances) for order in orders)
    return 1 < rivals <= MAX_RETRIED_GROUPS and instances <= MAX_RETRIED_INSTANCES


def _retries(
    latest: Attempt, orders: Sequence[GroupRequest], live: Sequence[Placement], allowance: int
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


def fill(draft: Draft, order: GroupRequest, most: int) -> int:
    """Returns how many it added."""
    places = _Places(draft, order).best_first()
    before = len(draft.picks)
    for instance, (slot, cards) in zip(order.instances[:most], places, strict=False):
        draft.add(order.need, instance, slot, cards)
    return len(draft.picks) - before


class _Places:
    """Each place must be added to the draft before the next is asked for."""

    def __init__(self, draft: Draft, order: GroupRequest) -> None:
        self._draft, self._order, self._need = draft, order, order.need
        self._nodes = order.nodes
        self._scores = NodeScores(draft, order.need, order.nodes)
        for nodes, regret in order.handicaps:
            self._scores.regret.add(nodes, regret)

    def best_first(self) -> Iterator[tuple[int, Sequence[int]]]:
        draft = self._draft
        # Instances of a single block cannot get in each other's way, but earlier groups can.
        contested = draft.contested
        ranking = draft.fleet.rankings.rank(draft.view, self._need, self._nodes)
        served_alone = ranking.served
        self._rank_again(ranking, members(draft.changed & served_alone))
        while True:
            taken = []
            for slot in self._next_round(ranking):
                choice = draft.choice(self._need, slot)
                assert isinstance(choice, Choice)
                taken.append(slot)
                yield slot, choice.cards
            if not taken:
                break
            if self._order.one_each:
                self._nodes = without(self._nodes, bitset(taken))
            self._rank_again(ranking, taken)
        draft.undecided |= bool(ranking.undecided)
        if len(self._need.gpus.blocks) > 1:
            contested = draft.contested
        yield from self._by_rearranging(contested & self._nodes & served_alone)

    def _next_round(self, ranking: Ranking) -> Iterator[int]:
        if self._order.tight:
            return self._scores.take_tightest(ranking, self._draft.changed)
        return self._scores.take_best(ranking)

    def _rank_again(self, ranking: Ranking, slots: Sequence[int]) -> None:
        if not slots:
            return
        ranking.forget(bitset(slots))
        alike: dict[Choice | Miss, int] = {}
        for slot in slots:
            if has_amounts(self._draft.room(slot), self._need):
                choice = self._draft.choice(self._need, slot)
                alike[choice] = alike.get(choice, 0) | 1 << slot
        for choice, nodes in alike.items():
            ranking.file(nodes & self._nodes, choice)

    def _by_rearranging(self, nodes: int) -> Iterator[tuple[int, Sequence[int]]]:
        """Where the job's own picks took the cards that this instance needs."""
        draft = self._draft
        for slot in draft.fleet.roster.by_name.walk(nodes):
            while has_amounts(draft.room(slot), self._need):
                if self._scores.barred >> slot & 1:
                    break
                if draft.rearranging > MAX_REARRANGING:
                    draft.undecided = True
                    return
                if (cards := draft.make_way(self._need, slot)) is None:
                    break
                self._scores.count(slot)
                yield slot, cards
                if self._order.one_each:
                    break


def is_large(orders: Sequence[GroupRequest]) -> bool:
    return sum(len(order.instances) for order in orders if not order.one_each) > MANY_INSTANCES


def count_places(draft: Draft, orders: Sequence[GroupRequest]) -> Attempt:
    """Lists as short the groups that have too few places. None may be, and the job still fail."""
    shortfalls = [found for order in orders if (found := _alone(draft, order))]
    if not shortfalls and len(orders) > 1 and (ceiling := _together(draft, orders)):
        draft.undecided = any(order.cut_short for order in orders)
        shortfalls = [(orders[-1], 1, ceiling)]
    short = [(order, missing) for order, missing, _ in shortfalls]
    return Attempt(draft, short, {order.need.group.name: top for order, _, top in shortfalls})


def _alone(draft: Draft, order: GroupRequest) -> tuple[GroupRequest, int, Ceiling] | None:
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


def _together(draft: Draft, orders: Sequence[GroupRequest]) -> Ceiling | None:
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


def usable_nodes(draft: Draft, order: GroupRequest) -> int:
    """Those whose cards serve one instance, or may."""
    ranking = draft.fleet.rankings.rank(draft.view, order.need, order.nodes)
    return ranking.served | ranking.undecided


def _places(
    draft: Draft, order: GroupRequest, served: int, undecided: int
) -> tuple[int, Distinct | None]:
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

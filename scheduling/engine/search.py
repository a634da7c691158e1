"""The search for places for a job's instances.

`attempt` places a whole job, and tries its groups in other orders if some do not fit. `fill` places
one group. `count_places` can show that a large job does not fit, without placing it.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine import allowance
from scheduling.engine.bitsets import bitset, members, union, without
from scheduling.engine.capacity import Cards, Room, View
from scheduling.engine.card_choice import Choice, Miss, Offer
from scheduling.engine.card_fit import Ranking, offer_of
from scheduling.engine.draft import Draft
from scheduling.engine.feasibility import has_amounts
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Distinct, Need
from scheduling.engine.quotas import affordable
from scheduling.engine.scoring import NodeScores
from scheduling.engine.types import GpuCount, Placement

MAX_REARRANGING = 100_000  # for one draft; reassigning n blocks costs n squared

MAX_REORDERINGS = 3
# A job that is over either of the next two limits gets only one try.
MAX_RETRIED_GROUPS = 32
MAX_RETRIED_INSTANCES = 2000

MANY_INSTANCES = 500  # placing this many takes a few milliseconds


class GroupRequest(Struct, frozen=True):
    """The instances of one group that need a place, and the nodes that they may go to."""

    need: Need
    instances: Sequence[int]
    nodes: int
    truncated: bool  # the search budget left some nodes unexamined
    one_each: bool = False  # at most one instance on each node, as in a system job
    tight: bool = False  # fill one node after another, and ignore preferences
    extra_penalties: Sequence[tuple[int, int]] = ()  # pairs of nodes and a penalty to add


class UpperBound(Struct, frozen=True):
    """The nodes that could take some of a group's instances, and the limit on how many."""

    nodes: int
    rule: Distinct | None  # None if the limit is the nodes' room


class Attempt(Struct, frozen=True):
    draft: Draft
    # The groups that did not fit, each with the number of its instances that found no place.
    short: list[tuple[GroupRequest, int]]
    # Set by `count_places`, for each group. The draft is then empty, and `short` may be incomplete.
    upper_bounds: Mapping[str, UpperBound] = {}


def attempt(
    fleet: Fleet,
    view: View,
    requests: Sequence[GroupRequest],
    live: Sequence[Placement],
    quota_left: GpuCount | None = None,
) -> Attempt:
    """Returns the first try that places every instance, or else the try that places the most."""
    requests = sorted(requests, key=hardest_first) if len(requests) > 1 else requests
    best = _try(Draft(fleet, view, live), requests, quota_left)
    if best.short and _is_worth_retrying(requests):
        for other in _retries(best, requests, live, quota_left):
            best = max(best, other, key=lambda each: len(each.draft.picks))
            if not best.short:
                break
    return best


def _try(draft: Draft, requests: Sequence[GroupRequest], quota_left: GpuCount | None) -> Attempt:
    short = []
    for request in requests:
        before = len(draft.picks)
        if request.nodes and quota_left is not None:
            quota_left = _fill_within(draft, request, quota_left)
        elif request.nodes:
            fill(draft, request, sys.maxsize)
        added = len(draft.picks) - before
        if added < len(request.instances):
            short.append((request, len(request.instances) - added))
            draft.undecided |= request.truncated
    return Attempt(draft, short)


def _fill_within(draft: Draft, request: GroupRequest, left: GpuCount) -> GpuCount:
    """Fills a group within a quota, and returns what is left of it.

    Shares go first to cards that are large enough for the quota to cover them all.
    """
    roster, each = draft.fleet.roster, request.need.gpus
    if not each.share_mib:
        _, most = affordable(roster, request.need, left)
        return left - each.count * (most and fill(draft, request, most))
    together = len(request.instances)
    while request.instances:
        need, most = affordable(roster, request.need, left, min(together, len(request.instances)))
        added = most and fill(draft, replace(request, need=need), most)
        if not added and together == 1:
            break
        picks = draft.picks[len(draft.picks) - added :]
        left -= sum(draft.placement(pick).gpu_count for pick in picks)
        used = bitset(pick.slot for pick in picks) if request.one_each else 0
        request = replace(
            request, instances=request.instances[added:], nodes=without(request.nodes, used)
        )
        together = 1
    return left


def hardest_first(request: GroupRequest) -> tuple[int, ...]:
    need = request.need
    shortest_list = min(map(len, need.gpus.allow_lists), default=sys.maxsize)
    return (
        shortest_list,
        request.nodes.bit_count(),
        -need.gpus.whole_cards,
        -need.gpus.share_mib,
        -need.cpu_mhz,
        -need.memory_mib,
    )


def _is_worth_retrying(requests: Sequence[GroupRequest]) -> bool:
    rivals = sum(bool(request.nodes) for request in requests)
    instances = sum(len(request.instances) for request in requests)
    return 1 < rivals <= MAX_RETRIED_GROUPS and instances <= MAX_RETRIED_INSTANCES


def _retries(
    latest: Attempt,
    requests: Sequence[GroupRequest],
    live: Sequence[Placement],
    quota_left: GpuCount | None,
) -> Iterator[Attempt]:
    """Retries with the groups that did not fit first, and finally with packing over preferences."""
    fleet, view, turns = latest.draft.fleet, latest.draft.view, list(requests)
    for _ in range(MAX_REORDERINGS):
        starved = [request for request, _ in latest.short]
        names = {request.need.group.name for request in starved}
        if all(request.need.group.name in names for request in turns[: len(starved)]):
            break
        turns = starved + [request for request in turns if request.need.group.name not in names]
        latest = _try(Draft(fleet, view, live), turns, quota_left)
        yield latest
    for turn in (requests, requests[::-1]):
        tight = [replace(request, tight=True) for request in turn]
        yield _try(Draft(fleet, view, live), tight, quota_left)


def fill(draft: Draft, request: GroupRequest, most: int) -> int:
    """Adds up to `most` of a group's instances to the draft, and returns how many were added."""
    places = _Places(draft, request).best_first()
    before = len(draft.picks)
    for instance, (slot, cards) in zip(request.instances[:most], places, strict=False):
        draft.add(request.need, instance, slot, cards)
    return len(draft.picks) - before


class _Places:
    """Yields places for one group. The caller must add each to the draft before taking the next."""

    def __init__(self, draft: Draft, request: GroupRequest) -> None:
        self._draft, self._order, self._need = draft, request, request.need
        self._nodes = request.nodes
        self._scores = NodeScores(draft, request.need, request.nodes)
        for nodes, penalty in request.extra_penalties:
            self._scores.penalty.add(nodes, penalty)

    def best_first(self) -> Iterator[tuple[int, Sequence[int]]]:
        draft = self._draft
        # Earlier groups can take an instance's only cards. So can its own group, but only with
        # several blocks or with NVLink, whose pools may overlap.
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
        if len(self._need.gpus.blocks) > 1 or self._need.gpus.nvlink:
            contested = draft.contested
        if not self._need.gpus.share_mib:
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
            ranking.record(nodes & self._nodes, choice)

    def _by_rearranging(self, nodes: int) -> Iterator[tuple[int, Sequence[int]]]:
        """Finds places on nodes where the job's own picks took the cards that an instance needs."""
        draft = self._draft
        for slot in draft.fleet.roster.by_name.walk(nodes):
            while has_amounts(draft.room(slot), self._need):
                if self._scores.barred >> slot & 1:
                    break
                if draft.rearranging > MAX_REARRANGING:
                    draft.undecided = True
                    return
                if (cards := draft.reassign_cards(self._need, slot)) is None:
                    break
                self._scores.count(slot)
                yield slot, cards
                if self._order.one_each:
                    break


def is_large(requests: Sequence[GroupRequest]) -> bool:
    return (
        sum(len(request.instances) for request in requests if not request.one_each) > MANY_INSTANCES
    )


def count_places(draft: Draft, requests: Sequence[GroupRequest]) -> Attempt:
    """Finds the groups that have too few places, by counting alone.

    The counts are upper bounds, so a job with no short group may still fail to fit.
    """
    shortfalls = [found for request in requests if (found := _alone(draft, request))]
    if not shortfalls and len(requests) > 1 and (bound := _together(draft, requests)):
        draft.undecided = any(request.truncated for request in requests)
        shortfalls = [(requests[-1], 1, bound)]
    short = [(request, missing) for request, missing, _ in shortfalls]
    return Attempt(draft, short, {request.need.group.name: top for request, _, top in shortfalls})


def _alone(draft: Draft, request: GroupRequest) -> tuple[GroupRequest, int, UpperBound] | None:
    """How many of a group's instances have no place even if no other group is placed."""
    wanted = len(request.instances)
    ranking = draft.fleet.rankings.rank(draft.view, request.need, request.nodes)
    found, rule = _places(draft, request, ranking.served, 0)
    if found == wanted:
        return None
    most = found
    if ranking.undecided:
        most, _ = _places(draft, request, ranking.served, ranking.undecided)
    draft.undecided |= request.truncated or most == wanted
    return request, wanted - most or wanted - found, UpperBound(ranking.served, rule)


def _together(draft: Draft, requests: Sequence[GroupRequest]) -> UpperBound | None:
    """A bound, if the groups together ask for more than their nodes have or the job allows."""
    nodes = union(usable_nodes(draft, request) for request in requests)
    instances = sum(len(request.instances) for request in requests)
    for limit in draft.limits(requests[0].need):
        if limit.rule.whole_job and limit.room(nodes) < instances:
            return UpperBound(nodes, limit.rule)
    has = [_supply(draft.room(slot)) for slot in members(nodes)]
    for at, asks in enumerate(zip(*(_demand(request.need) for request in requests), strict=True)):
        asked = sum(
            len(request.instances) * ask for request, ask in zip(requests, asks, strict=True)
        )
        if asked > sum(amounts[at] for amounts in has if amounts[at] > 0):
            return UpperBound(nodes, None)
    return None


def usable_nodes(draft: Draft, request: GroupRequest) -> int:
    """The nodes whose cards can serve one instance, or for which that is undecided."""
    ranking = draft.fleet.rankings.rank(draft.view, request.need, request.nodes)
    return ranking.served | ranking.undecided


def _places(
    draft: Draft, request: GroupRequest, served: int, undecided: int
) -> tuple[int, Distinct | None]:
    """An upper bound on the instances that fit, and the distinct rule that sets it, if any.

    The bound is never more than the number of instances requested.
    """
    need, nodes = request.need, served | undecided
    most, rule = len(request.instances), None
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
        number * min(_places_in(room, need), _places_among(room.cards, offer))
        for (room, offer), number in alike.items()
    )


def _places_in(room: Room, need: Need) -> int:
    pairs = zip(_supply(room), _demand(need), strict=True)
    return min((max(0, has) // asks for has, asks in pairs if asks), default=sys.maxsize)


def _places_among(cards: Cards, offer: Offer) -> int:
    allowance.check()
    free, wants = cards.free, [block.want for block in offer.blocks]
    if offer.share_mib:
        return sum(
            cards.memory_left(at) // offer.share_mib for at in members(union(wants[0].pools))
        )
    each = (sum((pool & free).bit_count() // want.count for pool in want.pools) for want in wants)
    return min(each, default=sys.maxsize)


def _supply(room: Room) -> tuple[int, int, int, int]:
    return room.cards.free.bit_count(), room.cpu_mhz, room.memory_mib, room.disk_mib


def _demand(need: Need) -> tuple[int, int, int, int]:
    return need.gpus.whole_cards, need.cpu_mhz, need.memory_mib, need.disk_mib

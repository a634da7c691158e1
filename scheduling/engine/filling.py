"""Adds the instances of one group to a draft, each on the best node left."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from scheduling.engine.bitsets import bitset, members, without
from scheduling.engine.cards.choice import Choice, Miss
from scheduling.engine.draft import Draft
from scheduling.engine.feasible import has_amounts
from scheduling.engine.needs import Need
from scheduling.engine.ranking import Ranking
from scheduling.engine.standings import Standings

MAX_REARRANGING = 100_000  # in one draft; dealing n blocks again counts as n squared


class Order(Struct, frozen=True):
    """The instances of one group that are wanted, and the nodes that they may go to."""

    need: Need
    instances: Sequence[int]
    nodes: int
    cut_short: bool  # there may be more such nodes beyond its horizon
    one_each: bool = False  # as in a system job
    tight: bool = False  # fill node after node, whatever it prefers
    handicaps: Sequence[tuple[int, int]] = ()  # nodes, and a regret to add to theirs


def fill(draft: Draft, order: Order, most: int) -> int:
    """Returns how many it added."""
    places = _Places(draft, order).best_first()
    before = len(draft.picks)
    for instance, (slot, cards) in zip(order.instances[:most], places, strict=False):
        draft.add(order.need, instance, slot, cards)
    return len(draft.picks) - before


class _Places:
    """Each place must be added to the draft before the next is asked for."""

    def __init__(self, draft: Draft, order: Order) -> None:
        self._draft, self._order, self._need = draft, order, order.need
        self._nodes = order.nodes
        self._standings = Standings(draft, order.need, order.nodes)
        for nodes, regret in order.handicaps:
            self._standings.regret.add(nodes, regret)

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
            return self._standings.take_tightest(ranking, self._draft.changed)
        return self._standings.take_best(ranking)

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
                if self._standings.barred >> slot & 1:
                    break
                if draft.rearranging > MAX_REARRANGING:
                    draft.undecided = True
                    return
                if (cards := draft.make_way(self._need, slot)) is None:
                    break
                self._standings.count(slot)
                yield slot, cards
                if self._order.one_each:
                    break

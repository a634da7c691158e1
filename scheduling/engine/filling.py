"""Adds the instances of one group to a draft, each on the best node left."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec import Struct

from scheduling.engine.bitsets import bitset, members, without
from scheduling.engine.cards.choice import Choice, Miss
from scheduling.engine.draft import Draft
from scheduling.engine.feasible import has_amounts
from scheduling.engine.needs import Need
from scheduling.engine.ranking import Ranking
from scheduling.engine.standings import Standings
from scheduling.engine.types import Placement

MAX_REARRANGEMENTS = 64  # in one draft


class Order(Struct, frozen=True):
    """The instances of one group that are wanted, and the nodes that they may go to."""

    need: Need
    instances: Sequence[int]
    nodes: int
    one_each: bool = False  # as in a system job
    handicaps: Sequence[tuple[int, int]] = ()  # nodes, and a regret to add to theirs


def fill(draft: Draft, order: Order, live: Sequence[Placement], most: int) -> int:
    """Returns how many it added."""
    places = _Places(draft, order, live)
    before = len(draft.picks)
    for instance, (slot, cards) in zip(order.instances[:most], places.best_first(), strict=False):
        draft.add(order.need, instance, slot, cards)
    return len(draft.picks) - before


class _Places:
    """Each place must be added to the draft before the next is asked for."""

    def __init__(self, draft: Draft, order: Order, live: Sequence[Placement]) -> None:
        self._draft, self._order, self._need = draft, order, order.need
        self._nodes = order.nodes
        self._standings = standings_of(draft, order.need, order.nodes, live)
        for nodes, regret in order.handicaps:
            self._standings.regret.add(nodes, regret)

    def best_first(self) -> Iterator[tuple[int, Sequence[int]]]:
        draft = self._draft
        ranking = draft.fleet.rankings.rank(draft.view, self._need.gpus, self._nodes)
        changed = members(draft.changed & self._nodes)
        while True:
            self._rank_again(ranking, changed)
            changed = []
            for slot in self._standings.take_best(ranking):
                choice = draft.choice(self._need, slot)
                assert isinstance(choice, Choice)
                changed.append(slot)
                yield slot, choice.cards
            if not changed:
                break
            if self._order.one_each:
                self._nodes = without(self._nodes, bitset(changed))
        draft.undecided |= bool(ranking.undecided)
        yield from self._by_rearranging()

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

    def _by_rearranging(self) -> Iterator[tuple[int, Sequence[int]]]:
        """Where the job's own picks took the cards that this instance needs."""
        draft, need = self._draft, self._need
        # Instances of a single block cannot get in each other's way.
        rivals = (p for p in draft.picks if p.cards and (p.need is not need or len(p.cards) > 1))
        for slot in draft.fleet.roster.by_name.walk(bitset(p.slot for p in rivals) & self._nodes):
            while self._is_open(slot) and (cards := draft.make_way(need, slot)) is not None:
                self._standings.count(slot)
                yield slot, cards
                if self._order.one_each:
                    break

    def _is_open(self, slot: int) -> bool:
        return (
            self._draft.rearrangements < MAX_REARRANGEMENTS
            and has_amounts(self._draft.room(slot), self._need)
            and not self._standings.barred >> slot & 1
        )


def standings_of(draft: Draft, need: Need, nodes: int, live: Iterable[Placement]) -> Standings:
    """With the job's live and drafted instances counted."""
    slots, name = draft.fleet.roster.slots, need.group.name
    placed = [(each.group, slots[each.node]) for each in live if each.node in slots]
    placed += [(pick.need.group.name, pick.slot) for pick in draft.picks]
    standings = Standings(draft.fleet, need, nodes)
    standings.count_other_groups(slot for group, slot in placed if group != name)
    for group, slot in placed:
        if group == name:
            standings.count(slot)
    return standings

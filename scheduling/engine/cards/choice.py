"""The best cards of one node for an instance, and how good they are."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import combinations
from math import comb

from msgspec import Struct

from scheduling.caching import ENTRY, cached
from scheduling.engine import allowance
from scheduling.engine.bitsets import bitset, members, union
from scheduling.engine.cards.matching import Search, SearchLimitError, Want
from scheduling.engine.cards.offer import BlockOffer, Offer
from scheduling.engine.cards.topology import Topology
from scheduling.engine.regret import PER_BUSY_GPU

COMPARED_SETS = 128  # every set of up to nine cards; past that, sets are grown from seeds
SEEDS = 16
GROWTH_STEPS = 8192


class Choice(Struct, frozen=True):
    cards: tuple[int, ...]  # of each block
    taken: int
    regret: int
    fit: tuple[int, ...]  # topology, then packing; lower is better


class Miss(Enum):
    IMPOSSIBLE = "no assignment exists"
    UNDECIDED = "the search was given up"


@cached(32, lambda offer, free, busy: ENTRY * len(offer.blocks))
def choose(offer: Offer, free: int, busy: int) -> Choice | Miss:
    wants = [block.want.within(free) for block in offer.blocks]
    if not all(want.pools for want in wants):
        return Miss.IMPOSSIBLE
    search = Search()
    try:
        cards = search.assign(wants)
    except SearchLimitError:
        return Miss.UNDECIDED
    if cards is None:
        return Miss.IMPOSSIBLE
    # Each step leaves a valid assignment, so running out of steps only costs some polish.
    with suppress(SearchLimitError):
        _improve(offer, cards, free, busy, search)
    taken = union(cards)
    regret = sum(map(_regret, offer.blocks, cards)) + PER_BUSY_GPU * (taken & busy).bit_count()
    return Choice(tuple(cards), taken, regret, _fit(offer.topology, cards, free))


def _improve(offer: Offer, cards: list[int], free: int, busy: int, search: Search) -> None:
    """Each block in turn takes its best set that leaves the later ones a way to be served."""
    blocks = offer.blocks
    order = sorted(range(len(blocks)), key=lambda at: _turn(blocks[at], free))
    taken = 0
    for turn, at in enumerate(order):
        allowance.check()
        later = order[turn + 1 :]
        judge = _Judge(offer.topology, blocks[at], free, busy, taken, [blocks[i] for i in later])
        for candidate in judge.best_first(cards[at]):
            left = free & ~taken & ~candidate
            rest = search.assign([blocks[i].want.within(left) for i in later])
            if rest is not None:
                for index, served in zip([at, *later], [candidate, *rest], strict=True):
                    cards[index] = served
                break
        taken |= cards[at]


def _turn(block: BlockOffer, free: int) -> tuple[int, int, int]:
    """The keenest block goes first, then the one with least choice, then the largest."""
    keenness = max(block.regrets, default=0) - min(block.regrets, default=0)
    spare = (union(block.want.pools) & free).bit_count() - block.want.count
    return -keenness, spare, -block.want.count


class _Judge:
    """Compares the sets that one block could take."""

    def __init__(
        self,
        topology: Topology,
        block: BlockOffer,
        free: int,
        busy: int,
        taken: int,
        later: Sequence[BlockOffer],
    ) -> None:
        self._topology, self._free, self._taken = topology, free & ~taken, taken
        self._want: Want = block.want.within(self._free)
        cards = members(self._free)
        self._regrets = {
            at: PER_BUSY_GPU * (busy >> at & 1) + (block.regrets[at] if block.regrets else 0)
            for at in cards
        }
        keen = [other.regrets for other in later if other.regrets]
        self._missed = {at: sum(max(regrets) - regrets[at] for regrets in keen) for at in cards}

    def best_first(self, fallback: int) -> list[int]:
        sets = {fallback, *(cards for pool in self._want.pools for cards in self._sets_in(pool))}
        return sorted(sets, key=self._cost) if len(sets) > 1 else [fallback]

    def _cost(self, cards: int) -> tuple[object, ...]:
        topology, positions = self._topology, members(cards)
        unlinked, unlinked_distance, distance = topology.span(cards)
        pool = next(pool for pool in self._want.pools if pool & cards)
        return (
            sum(self._regrets[at] for at in positions),
            sum(self._missed[at] for at in positions),
            unlinked,
            unlinked_distance,
            topology.sets_broken(cards, self._free),
            topology.span(cards | self._taken) if self._taken else (),
            distance,
            topology.ties_cut(cards, self._free),
            pool.bit_count(),
            positions,
        )

    def _sets_in(self, pool: int) -> Iterator[int]:
        count = self._want.count
        ranked = sorted(members(pool), key=lambda at: (self._regrets[at], self._missed[at]))
        if self._topology.is_flat and not any(self._regrets.values()):
            yield bitset(ranked[:count])
        elif comb(len(ranked), count) <= COMPARED_SETS:
            yield from map(bitset, combinations(ranked, count))
        else:
            seeds = ranked[: max(1, min(SEEDS, GROWTH_STEPS // (count * len(ranked))))]
            yield from (self._grown(seed, ranked) for seed in seeds)

    def _grown(self, seed: int, pool: list[int]) -> int:
        """Adds, again and again, the card that is nearest to those so far."""
        costs = {at: (self._regrets[at], self._missed[at], 0, 0) for at in pool}
        cards, newest = 1 << seed, seed
        for _ in range(self._want.count - 1):
            del costs[newest]
            links = self._topology.links[newest]
            for at, (regret, missed, unlinked, distance) in costs.items():
                further = self._topology.distance(newest, at)
                costs[at] = regret, missed, unlinked + (~links >> at & 1), distance + further
            newest = min(costs, key=costs.__getitem__)
            cards |= 1 << newest
        return cards


def _regret(block: BlockOffer, cards: int) -> int:
    return sum(block.regrets[at] for at in members(cards)) if block.regrets else 0


def _fit(topology: Topology, cards: Sequence[int], free: int) -> tuple[int, ...]:
    taken = union(cards)
    spans = [topology.span(of_block) for of_block in cards]
    left = (free & ~taken).bit_count()
    return (
        sum(span[0] for span in spans),
        sum(span[1] for span in spans),
        topology.span(taken)[0],
        topology.sets_broken(taken, free),
        left > 0 and free == topology.cards,  # it would break up an empty node
        left,
    )

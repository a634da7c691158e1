"""Chooses the cards of one node that an instance gets.

An Offer says which cards may serve each device block. `choose` first finds any valid assignment by
bipartite matching, and then improves it for affinities and GPU topology.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum
from itertools import combinations
from math import comb
from operator import add

from msgspec import Struct

from gpuledger_agent.wire import Gpu
from scheduling.caching import ENTRY, cached, size_of
from scheduling.engine import allowance
from scheduling.engine.bitsets import bitset, members, union
from scheduling.engine.capacity import Cards
from scheduling.engine.device_blocks import (
    PER_BUSY_GPU,
    PER_DEGRADED_GPU,
    Block,
    GpuNeed,
    KindFilter,
    first_failure,
    penalty_of,
)
from scheduling.engine.machine import Kind, Layout, Machine, Topology
from scheduling.spec.rules.evaluation import gpu_satisfies
from scheduling.spec.types import Affinity

SEARCH_STEPS = 20_000

# Enough to compare every subset of nine cards. In larger pools, sets are grown from seed cards.
COMPARED_SETS = 128
SEEDS = 16
GROWTH_STEPS = 8192


class Want(Struct, frozen=True):
    """A request for `count` cards that all come from one of `pools`, which may overlap."""

    count: int
    pools: tuple[int, ...]

    def within(self, cards: int) -> "Want":
        pools = (pool & cards for pool in self.pools)
        return Want(self.count, tuple(pool for pool in pools if pool.bit_count() >= self.count))


class BlockOffer(Struct, frozen=True):
    """The part of an offer that serves one block."""

    want: Want
    penalties: tuple[int, ...]  # for each position; empty if nothing sets the cards apart
    truncated: bool = False  # a limit was reached, so some pools may be missing


class Offer(Struct, frozen=True, cache_hash=True):
    topology: Topology
    blocks: tuple[BlockOffer, ...]
    share_mib: int = 0


class Choice(Struct, frozen=True):
    cards: tuple[int, ...]  # the set of cards for each block
    taken: int
    penalty: int
    # Lower is better in both.
    topology: tuple[int, ...]
    fit: tuple[int, ...]


class Miss(Enum):
    """Why no cards were chosen."""

    IMPOSSIBLE = "no assignment exists"
    UNDECIDED = "the search was given up"


@cached(32, lambda need, layout: need.size)
def layout_offer(need: GpuNeed, layout: Layout) -> Offer:
    """The offer of every node that has this layout and none of the GPUs that the need names."""
    gpus = layout.examples
    blocks = tuple(_block_offer(block, layout, gpus) for block in need.blocks)
    return Offer(layout.topology, blocks, need.share_mib)


@cached(64, lambda need, machine: need.size)
def node_offer(need: GpuNeed, machine: Machine) -> Offer:
    """The offer of one node, judged on its real GPUs and their UUIDs."""
    blocks = (
        _block_offer(block, machine.layout, machine.gpus)
        if not block.required or block.required <= machine.listed_uuids()
        else BlockOffer(Want(block.count, ()), ())
        for block in need.blocks
    )
    return Offer(machine.layout.topology, tuple(blocks), need.share_mib)


@cached(16, lambda kinds, layout: kinds.size)
def _cards_of_kind(kinds: KindFilter, layout: Layout) -> int:
    return bitset(at for at, kind in enumerate(layout.kinds) if first_failure(kinds, kind) is None)


def _block_offer(block: Block, layout: Layout, gpus: Sequence[Gpu]) -> BlockOffer:
    cards = _cards_of_kind(block.kinds, layout)
    if block.allowed is not None:
        cards &= bitset(at for at, gpu in enumerate(gpus) if gpu.uuid in block.allowed)
    for rule in block.id_rules:
        allowance.check()
        cards = bitset(at for at in members(cards) if gpu_satisfies(rule, gpus[at]))
    pools = layout.models if block.one_model and block.count > 1 else (cards,)
    truncated = False
    if block.nvlink:
        cliques, truncated = layout.topology.cliques
        pools = tuple(dict.fromkeys(pool & each & cards for pool in pools for each in cliques))
    want = Want(block.count, pools).within(cards)
    if not want.pools or not (block.kind_affinities or block.id_affinities or layout.degraded):
        return BlockOffer(want, (), truncated)
    penalties = (
        _penalty_of_kind(block.kind_affinities, kind) + _penalty_of_gpu(block.id_affinities, gpu)
        for kind, gpu in zip(layout.kinds, gpus, strict=True)
    )
    # Penalties are averaged over the block, so an affinity weighs the same for any count of GPUs.
    averaged = (penalty // block.count for penalty in penalties)
    degraded = (PER_DEGRADED_GPU * (layout.degraded >> at & 1) for at in range(len(gpus)))
    return BlockOffer(want, tuple(map(add, averaged, degraded)), truncated)


@cached(8, lambda affinities, kind: size_of(affinities))
def _penalty_of_kind(affinities: tuple[Affinity, ...], kind: Kind) -> int:
    return _penalty_of_gpu(affinities, kind.example)


def _penalty_of_gpu(affinities: tuple[Affinity, ...], gpu: Gpu) -> int:
    allowance.check()
    return sum(penalty_of(each, gpu_satisfies(each.rule, gpu)) for each in affinities)


@cached(32, lambda offer, free, busy: ENTRY * len(offer.blocks))
def choose(offer: Offer, free: int, busy: int) -> Choice | Miss:
    wants = [block.want.within(free) for block in offer.blocks]
    if not all(want.pools for want in wants):
        return _miss(offer)
    matcher = _Matcher()
    try:
        cards = matcher.assign(wants)
    except _SearchLimitError:
        return Miss.UNDECIDED
    if cards is None:
        return _miss(offer)
    # The assignment is valid after every step, so it can still be used if the steps run out.
    with suppress(_SearchLimitError):
        _improve(offer, cards, free, busy, matcher)
    taken = union(cards)
    penalty = sum(map(_penalty, offer.blocks, cards)) + PER_BUSY_GPU * (taken & busy).bit_count()
    left = (free & ~taken).bit_count()
    opens_a_node = left > 0 and free == offer.topology.cards
    fit = int(opens_a_node), left
    return Choice(tuple(cards), taken, penalty, _links(offer.topology, cards, free), fit)


def _miss(offer: Offer) -> Miss:
    return Miss.UNDECIDED if any(block.truncated for block in offer.blocks) else Miss.IMPOSSIBLE


def choose_share(offer: Offer, cards: Cards) -> Choice | Miss:
    """Prefers the shared card with the least memory to spare, and then a card that is free."""
    (block,), whole = offer.blocks, choose(offer, cards.free, cards.busy)
    pool = union(block.want.pools)
    places = (
        (_penalty(block, 1 << at), left, at)
        for at, left in cards.shared
        if left >= offer.share_mib and pool >> at & 1
    )
    best = min(places, default=None)
    if best is None or (isinstance(whole, Choice) and whole.penalty < best[0]):
        return whole
    penalty, left, at = best
    return Choice((1 << at,), 1 << at, penalty, (0, 0, 0, 0), (-1, left, cards.free.bit_count()))


class _SearchLimitError(Exception):
    """The search ran out of steps, so an assignment may or may not exist."""


class _Matcher:
    """An exact search for an assignment of cards to wants, with a limit on its steps.

    Only the choice between pools can take many steps, because that choice is bin packing.
    """

    def __init__(self) -> None:
        self._steps_left = SEARCH_STEPS

    def assign(self, wants: Sequence[Want]) -> list[int] | None:
        """The set of cards for each want, or None if no assignment exists."""
        allowance.check()
        self._steps_left -= sum(want.count for want in wants)
        if self._steps_left < 0:
            raise _SearchLimitError
        taken = _match(wants)
        if taken is None:
            return None
        mixed = [at for at, want in enumerate(wants) if not _in_one_pool(taken[at], want)]
        if not mixed:
            return taken
        return self._try_pools(list(wants), max(mixed, key=lambda at: wants[at].count))

    def _try_pools(self, wants: list[Want], at: int) -> list[int] | None:
        while pools := wants[at].pools:
            want = wants[at]
            found = self.assign([*wants[:at], Want(want.count, pools[:1]), *wants[at + 1 :]])
            if found is not None:
                return found
            # A pool that fails for this want also fails for every equal want.
            wants = [Want(want.count, pools[1:]) if other == want else other for other in wants]
        return None


def _in_one_pool(cards: int, want: Want) -> bool:
    return any(cards & pool == cards for pool in want.pools)


def _match(wants: Sequence[Want]) -> list[int] | None:
    """Bipartite matching by augmenting paths, as if each want could mix its pools."""
    eligible = [union(want.pools) for want in wants]
    taken = [0] * len(wants)
    spare = union(eligible)

    def take_one(at: int, visited: set[int]) -> bool:
        nonlocal spare
        visited.add(at)
        if cards := eligible[at] & spare:
            spare ^= cards & -cards
            taken[at] |= cards & -cards
            return True
        for other in range(len(wants)):
            cards = taken[other] & eligible[at]
            if cards and other not in visited and take_one(other, visited):
                taken[other] ^= cards & -cards
                taken[at] |= cards & -cards
                return True
        return False

    served = all(take_one(at, set()) for at, want in enumerate(wants) for _ in range(want.count))
    return taken if served else None


def _improve(offer: Offer, cards: list[int], free: int, busy: int, matcher: _Matcher) -> None:
    """Gives each block in turn its best set of cards that still lets the later blocks be served."""
    blocks = offer.blocks
    order = sorted(range(len(blocks)), key=lambda at: _choosing_order(blocks[at], free))
    taken = 0
    for turn, at in enumerate(order):
        allowance.check()
        later = order[turn + 1 :]
        ranker = _SetRanker(
            offer.topology, blocks[at], free, busy, taken, [blocks[i] for i in later]
        )
        for candidate in ranker.best_first(cards[at]):
            left = free & ~taken & ~candidate
            rest = matcher.assign([blocks[i].want.within(left) for i in later])
            if rest is not None:
                for index, served in zip([at, *later], [candidate, *rest], strict=True):
                    cards[index] = served
                break
        taken |= cards[at]


def _choosing_order(block: BlockOffer, free: int) -> tuple[int, int, int]:
    """Blocks choose by strongest preference, then by fewest spare cards, then by largest count."""
    preference = max(block.penalties, default=0) - min(block.penalties, default=0)
    spare = (union(block.want.pools) & free).bit_count() - block.want.count
    return -preference, spare, -block.want.count


class _SetRanker:
    """Ranks the sets of cards that one block could take."""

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
        self._penalties = {
            at: PER_BUSY_GPU * (busy >> at & 1) + (block.penalties[at] if block.penalties else 0)
            for at in cards
        }
        with_preferences = [other.penalties for other in later if other.penalties]
        self._cost_to_others = {
            at: sum(max(penalties) - penalties[at] for penalties in with_preferences)
            for at in cards
        }

    def best_first(self, fallback: int) -> list[int]:
        sets = {fallback, *(cards for pool in self._want.pools for cards in self._sets_in(pool))}
        return sorted(sets, key=self._cost) if len(sets) > 1 else [fallback]

    def _cost(self, cards: int) -> tuple[object, ...]:
        topology, positions = self._topology, members(cards)
        unlinked, unlinked_distance, distance = topology.span(cards)
        pool = next(pool for pool in self._want.pools if pool & cards == cards)
        return (
            sum(self._penalties[at] for at in positions),
            sum(self._cost_to_others[at] for at in positions),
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
        ranked = sorted(
            members(pool), key=lambda at: (self._penalties[at], self._cost_to_others[at])
        )
        if self._topology.is_flat and not any(self._penalties.values()):
            yield bitset(ranked[:count])
        elif comb(len(ranked), count) <= COMPARED_SETS:
            yield from map(bitset, combinations(ranked, count))
        else:
            seeds = ranked[: max(1, min(SEEDS, GROWTH_STEPS // (count * len(ranked))))]
            yield from (self._grown(seed, ranked) for seed in seeds)

    def _grown(self, seed: int, pool: list[int]) -> int:
        """Grows a set from one seed card, by repeatedly adding the best and nearest card."""
        costs = {at: (self._penalties[at], self._cost_to_others[at], 0, 0) for at in pool}
        cards, newest = 1 << seed, seed
        for _ in range(self._want.count - 1):
            del costs[newest]
            links = self._topology.links[newest]
            for at, (penalty, cost_to_others, unlinked, distance) in costs.items():
                further = self._topology.distance(newest, at)
                costs[at] = (
                    penalty,
                    cost_to_others,
                    unlinked + (~links >> at & 1),
                    distance + further,
                )
            newest = min(costs, key=costs.__getitem__)
            cards |= 1 << newest
        return cards


def _penalty(block: BlockOffer, cards: int) -> int:
    return sum(block.penalties[at] for at in members(cards)) if block.penalties else 0


def _links(topology: Topology, cards: Sequence[int], free: int) -> tuple[int, ...]:
    taken = union(cards)
    spans = [topology.span(of_block) for of_block in cards]
    return (
        sum(span[0] for span in spans),
        sum(span[1] for span in spans),
        topology.span(taken)[0],
        topology.sets_broken(taken, free),
    )

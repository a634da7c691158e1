"""What one node offers to the blocks of an instance, by position. No UUID is left in it."""

from collections.abc import Sequence

from msgspec import Struct

from gpuledger_agent.wire import Gpu
from scheduling.caching import cached, size_of
from scheduling.engine import allowance
from scheduling.engine.bitsets import bitset, members
from scheduling.engine.cards.blocks import Block, GpuNeed, KindFilter, first_failure
from scheduling.engine.cards.matching import Want
from scheduling.engine.cards.topology import Topology
from scheduling.engine.regret import regret_of
from scheduling.engine.snapshot.layout import Kind, Layout
from scheduling.engine.snapshot.machine import Machine
from scheduling.spec.rules.devices import gpu_satisfies
from scheduling.spec.types import Affinity


class BlockOffer(Struct, frozen=True):
    """The part of an offer that serves one block."""

    want: Want
    regrets: tuple[int, ...]  # of each position; empty if the block has no affinity


class Offer(Struct, frozen=True, cache_hash=True):
    topology: Topology
    blocks: tuple[BlockOffer, ...]


@cached(32, lambda need, layout: need.size)
def plain_offer(need: GpuNeed, layout: Layout) -> Offer:
    """For every node of this layout that has no GPU which the need singles out."""
    gpus = layout.examples
    return Offer(layout.topology, tuple(_block_offer(block, layout, gpus) for block in need.blocks))


@cached(64, lambda need, machine: need.size)
def own_offer(need: GpuNeed, machine: Machine) -> Offer:
    blocks = (
        _block_offer(block, machine.layout, machine.gpus)
        if not block.required or block.required <= machine.listed_uuids()
        else BlockOffer(Want(block.count, ()), ())
        for block in need.blocks
    )
    return Offer(machine.layout.topology, tuple(blocks))


@cached(16, lambda kinds, layout: kinds.size)
def cards_of_kind(kinds: KindFilter, layout: Layout) -> int:
    return bitset(at for at, kind in enumerate(layout.kinds) if first_failure(kinds, kind) is None)


def _block_offer(block: Block, layout: Layout, gpus: Sequence[Gpu]) -> BlockOffer:
    cards = cards_of_kind(block.kinds, layout)
    if block.allowed is not None:
        cards &= bitset(at for at, gpu in enumerate(gpus) if gpu.uuid in block.allowed)
    for rule in block.id_rules:
        allowance.check()
        cards = bitset(at for at in members(cards) if gpu_satisfies(rule, gpus[at]))
    pools = layout.models if block.one_model and block.count > 1 else (cards,)
    want = Want(block.count, pools).within(cards)
    if not want.pools or not (block.kind_affinities or block.id_affinities):
        return BlockOffer(want, ())
    regrets = (
        _regret_of_kind(block.kind_affinities, kind) + _regret(block.id_affinities, gpu)
        for kind, gpu in zip(layout.kinds, gpus, strict=True)
    )
    # Averaged over the block, so that an affinity weighs the same whatever its count.
    return BlockOffer(want, tuple(regret // block.count for regret in regrets))


@cached(8, lambda affinities, kind: size_of(affinities))
def _regret_of_kind(affinities: tuple[Affinity, ...], kind: Kind) -> int:
    return _regret(affinities, kind.example)


def _regret(affinities: tuple[Affinity, ...], gpu: Gpu) -> int:
    allowance.check()
    return sum(regret_of(each, gpu_satisfies(each.rule, gpu)) for each in affinities)

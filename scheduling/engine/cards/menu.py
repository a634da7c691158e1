"""What one node offers to the blocks of an instance, by position. No UUID is left in it."""

from collections.abc import Sequence
from functools import lru_cache

from msgspec import Struct

from gpuledger_agent.wire import Gpu
from scheduling.engine.bitsets import bitset, members, union
from scheduling.engine.cards.blocks import Block, GpuNeed, KindFilter, admits
from scheduling.engine.cards.matching import Want
from scheduling.engine.cards.topology import Topology
from scheduling.engine.regret import regret_of
from scheduling.engine.snapshot.layout import Layout
from scheduling.engine.snapshot.machine import Machine
from scheduling.spec.rules.devices import gpu_satisfies


class Course(Struct, frozen=True):
    """The part of a menu that serves one block."""

    want: Want
    regrets: tuple[int, ...]  # of each position; empty if the block has no affinity


class Menu(Struct, frozen=True, cache_hash=True):
    topology: Topology
    courses: tuple[Course, ...]


@lru_cache(maxsize=16_384)
def plain_menu(need: GpuNeed, layout: Layout) -> Menu:
    """For every node of this layout that has no GPU which the need singles out."""
    examples = {at: kind.example for kind, cards in layout.kinds for at in members(cards)}
    gpus = [examples[position] for position in range(len(examples))]
    return Menu(layout.topology, tuple(_course(block, layout, gpus) for block in need.blocks))


def own_menu(need: GpuNeed, machine: Machine) -> Menu:
    courses = (
        _course(block, machine.layout, machine.gpus)
        if not block.required or block.required <= machine.listed_uuids()
        else Course(Want(block.count, ()), ())
        for block in need.blocks
    )
    return Menu(machine.layout.topology, tuple(courses))


@lru_cache(maxsize=16_384)
def cards_of_kind(kinds: KindFilter, layout: Layout) -> int:
    return union(cards for kind, cards in layout.kinds if admits(kinds, kind))


def _course(block: Block, layout: Layout, gpus: Sequence[Gpu]) -> Course:
    cards = cards_of_kind(block.kinds, layout)
    if block.allowed is not None:
        cards &= bitset(at for at, gpu in enumerate(gpus) if gpu.uuid in block.allowed)
    for rule in block.id_rules:
        cards = bitset(at for at in members(cards) if gpu_satisfies(rule, gpus[at]))
    pools = layout.models if block.one_model and block.count > 1 else (cards,)
    # Nomad accepts a block of no GPUs and never places it.
    want = Want(block.count, pools if block.count else ()).within(cards)
    if not block.affinities or not want.pools:
        return Course(want, ())
    return Course(want, tuple(_regret(block, gpu) // block.count for gpu in gpus))


def _regret(block: Block, gpu: Gpu) -> int:
    return sum(regret_of(each, gpu_satisfies(each.rule, gpu)) for each in block.affinities)

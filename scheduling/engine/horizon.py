"""How much of a fleet one job may have examined, so that no job can stall the engine.

The bounds follow from the job alone, never from a clock or from what happens to be cached, so
that the same state and job still give the same plan. Ordinary jobs come nowhere near them.
"""

from collections.abc import Collection, Iterable

from msgspec import Struct

from scheduling.engine.cards.blocks import GpuNeed
from scheduling.engine.node_tests import MeetsRule, NodeTest

EFFORT = 2_000_000  # about one for each rule judged on a node
EFFORT_OF_A_BLOCK = 16
EFFORT_OF_AN_ID_RULE = 24  # it is judged on each card
LEAST = 16


class Horizon(Struct, frozen=True):
    nodes: int  # on which a group's rules are judged, of those that pass its lookups
    solutions: int  # nodes whose cards are dealt, counting look-alikes as one


def horizon_of(tests: Iterable[NodeTest], gpus: Iterable[GpuNeed]) -> Horizon:
    on_a_node = _effort_of_tests(set(tests))
    on_its_cards = sum(map(_effort_of_cards, set(gpus)))
    return Horizon(*(max(LEAST, EFFORT // (effort or 1)) for effort in (on_a_node, on_its_cards)))


def is_lookup(test: NodeTest) -> bool:
    """Such tests are quick and narrow the search, so they come first and see every node."""
    return not isinstance(test, MeetsRule) or (test.rule.operator == "=" and bool(test.target))


def _effort_of_tests(tests: Collection[NodeTest]) -> int:
    """Any number of `=` and `!=` on one attribute cost one reading of it."""
    return len({test.target if _is_equality(test) else test for test in tests})


def _is_equality(test: NodeTest) -> bool:
    return isinstance(test, MeetsRule) and test.is_equality


def _effort_of_cards(need: GpuNeed) -> int:
    on_ids = sum(len(block.id_rules) + len(block.id_affinities) for block in need.blocks)
    on_kinds = sum(len(block.kind_affinities) for block in need.blocks)
    return EFFORT_OF_A_BLOCK * len(need.blocks) ** 2 + EFFORT_OF_AN_ID_RULE * on_ids + on_kinds

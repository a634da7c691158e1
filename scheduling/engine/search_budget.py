"""How many nodes the search may examine for one job, given what its rules cost to evaluate.

The budget follows from the job alone, never from a clock or from what happens to be cached, so the
same state and job always give the same plan. Ordinary jobs come nowhere near the budget.
"""

import re
from collections.abc import Collection, Iterable

import re2
from msgspec import Struct

from scheduling.caching import cached
from scheduling.engine import allowance
from scheduling.engine.device_blocks import Block, GpuNeed
from scheduling.engine.node_tests import MeetsRule, NodeTest
from scheduling.spec.rules.language import VERSIONS, is_target
from scheduling.spec.rules.values import MAX_PATTERN_MEMORY
from scheduling.spec.types import Rule

STEPS_PER_EFFORT = 5
FREE_STEPS = 32
# Plain text such as a UUID keeps RE2 in one state at a time, so its length costs nothing.
_PLAIN_TEXT = re.compile(r"[\w-]{8,}")

EFFORT = 500_000  # for one job; one simple rule on one node costs about 1
EFFORT_OF_A_BLOCK = 8
EFFORT_OF_A_DEVICE_RULE = 2
CARDS = 8  # a rule on ${device.ids} is judged on each card of a node
LEAST = 16
MAX_LOOKED_UP = 16  # the most attributes that lookups may use, as each is read on every node


class SearchBudget(Struct, frozen=True):
    nodes: int  # how many of the nodes that pass a group's lookups get its other tests
    solutions: int  # for how many equivalence classes and escaped nodes cards are chosen


def budget_of(tests: Iterable[NodeTest], gpus: Iterable[GpuNeed]) -> SearchBudget:
    on_a_node = _effort_of_tests(set(tests))
    on_its_cards = sum(map(_effort_of_cards, set(gpus)))
    return SearchBudget(
        *(max(LEAST, EFFORT // (effort or 1)) for effort in (on_a_node, on_its_cards))
    )


def is_lookup(test: NodeTest) -> bool:
    """Whether a test is quick enough to run first and on every node, to narrow the search."""
    return not isinstance(test, MeetsRule) or (test.rule.operator == "=" and bool(test.target))


def _effort_of_tests(tests: Collection[NodeTest]) -> int:
    """Any number of `=` and `!=` tests on one attribute cost as much as reading it once."""
    readings = len({test.target if _is_equality(test) else test for test in tests})
    return readings + sum(_extra_effort(test.rule) for test in tests if isinstance(test, MeetsRule))


def _is_equality(test: NodeTest) -> bool:
    return isinstance(test, MeetsRule) and test.is_equality


def _effort_of_cards(need: GpuNeed) -> int:
    return EFFORT_OF_A_BLOCK * len(need.blocks) ** 2 + sum(map(_effort_of_rules, need.blocks))


def _effort_of_rules(block: Block) -> int:
    on_ids = (*block.id_rules, *(affinity.rule for affinity in block.id_affinities))
    on_kinds = (*block.kinds.rules, *(affinity.rule for affinity in block.kind_affinities))
    on_a_card = sum(EFFORT_OF_A_DEVICE_RULE + _extra_effort(rule) for rule in on_ids)
    return CARDS * on_a_card + sum(1 + _extra_effort(rule) for rule in on_kinds)


def _extra_effort(rule: Rule) -> int:
    if rule.operator in VERSIONS:
        return rule.right.count(",") // 2
    return pattern_steps(rule) // STEPS_PER_EFFORT


def pattern_steps(rule: Rule) -> int:
    """The RE2 instructions that a rule may run for each character, beyond FREE_STEPS."""
    if rule.operator != "regexp" or is_target(rule.right):
        return 0
    size = _program_size(_PLAIN_TEXT.sub("x", rule.right)) or _program_size(rule.right)
    return max(0, size - FREE_STEPS)


@cached(8)
def _program_size(pattern: str) -> int:
    allowance.check()
    options = re2.Options()
    options.max_mem = MAX_PATTERN_MEMORY  # re2 keeps compiled patterns in its own cache
    options.log_errors, options.never_capture = False, True
    try:
        return int(re2.compile(pattern.encode(errors="replace"), options).programsize)
    except re2.error:
        return 0

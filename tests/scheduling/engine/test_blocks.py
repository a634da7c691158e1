"""Which cards may serve which device blocks."""

import pytest

from gpuledger_agent.wire import Gpu
from scheduling.spec.types import Rule
from tests.scheduling.engine.builders import IDS, Site, block, cards, demand, node, one_of, pin

TWO_MODELS = cards("a", 2, "A100") + cards("a", 2, "T4", first=2)


def contains(*uuids):
    return Rule(IDS, "set_contains", ",".join(uuids))


@pytest.mark.parametrize(
    ("blocks", "given"),
    [
        ([block(), pin("GPU-a0")], "1 0"),
        ([one_of("GPU-a0", "GPU-a1"), one_of("GPU-a1", "GPU-a2"), pin("GPU-a0")], "1 2 0"),
        ([block(2), block(2, model="A100")], "2 3 0 1"),
        ([block(1), block(2), block(1)], "2 0 1 3"),
        ([pin("GPU-a1", "GPU-a2")], "1 2"),
        ([block(2, contains("GPU-a0"), contains("GPU-a3"))], "0 3"),
        ([block(1, contains("GPU-a0", "GPU-a1"), contains("GPU-a1", "GPU-a2"))], "1"),
        ([block(2, Rule(IDS, "!=", "GPU-a0,GPU-x"))], "2 3"),
        ([block(1, Rule(IDS, "regexp", "3$"))], "3"),
        ([one_of("GPU-x", "GPU-a2")], "2"),
        ([block(1, contains("GPU-x", "GPU-a2"))], ""),
        ([pin("GPU-a0"), pin("GPU-a0")], ""),
        ([block(3)], ""),
    ],
)
def test_the_blocks_of_an_instance_are_solved_together(blocks, given):
    uuids = Site(node("a", TWO_MODELS)).uuids(demand(*blocks))
    assert uuids == [f"GPU-a{number}" for number in given.split()]


def test_blocks_are_packed_into_models_when_only_one_way_works():
    site = Site(node("a", cards("a", 6, "A100") + cards("a", 5, "T4", first=6)))
    assert site.plan(demand(block(4), block(3), block(3), block(1))).fits


def test_an_exclusion_on_one_node_says_nothing_of_an_equivalent_node():
    site = Site(node("a", 1), node("b", 1))
    assert site.uuids(demand(block(1, Rule(IDS, "!=", "GPU-a0")))) == ["GPU-b0"]
    assert site.uuids(demand(block(1, Rule(IDS, "!=", "GPU-b0")))) == ["GPU-a0"]


@pytest.mark.parametrize(
    ("slices", "rules", "given"),
    [
        ("any", (), ["MIG-0"]),
        ("named", (), []),
        ("named", (contains("MIG-0"),), ["MIG-0"]),
        ("never", (contains("MIG-0"),), []),
    ],
)
def test_a_slice_goes_only_to_a_block_that_accepts_it(slices, rules, given):
    site = Site(node("a", [Gpu("MIG-0", "A100 MIG")]))
    assert site.uuids(demand(block(1, *rules, slices=slices))) == given

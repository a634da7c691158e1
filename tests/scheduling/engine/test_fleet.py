from dataclasses import fields, replace

import pytest

from gpuledger_agent.wire import Gpu
from scheduling.engine.machine import layout_of, machine_of
from scheduling.engine.memo import JOURNAL_LENGTH
from scheduling.spec.rules.language import DEVICE_TARGETS
from scheduling.spec.types import Rule
from tests.scheduling.engine.builders import Site, block, cards, demand, group, node, pin

EVERYTHING = demand(group(block(), count=20))
CARD = Gpu("GPU-card", "A100")
SLICES = [Gpu(f"MIG-{number}", "A100 MIG", parent="GPU-card") for number in range(2)]


def test_a_held_gpu_is_still_held_when_it_turns_up_on_another_node():
    site = Site(node("a", 2))
    site.submit("J1", demand(pin("GPU-a0")))
    site.remove("a")
    site.put(node("b", cards("a", 2)))

    assert site.uuids(EVERYTHING) == ["GPU-a1"]
    site.end("J1")
    assert site.uuids(EVERYTHING) == ["GPU-a0", "GPU-a1"]


def test_a_hold_may_come_before_its_node():
    site = Site()
    site.occupy("J1", "a", "GPU-a0", cpu=7000)
    site.put(node("a", 3))
    assert site.uuids(demand(group(block(), count=3, cpu=1000))) == ["GPU-a1"]


def test_a_gpu_that_two_nodes_list_is_offered_once_by_the_one_in_service():
    site = Site(node("a", 1), node("b", cards("a", 1)))
    assert site.where(EVERYTHING) == ["a"]
    site.put(node("a", 1, unavailable="stale"))
    assert site.where(EVERYTHING) == ["b"]


def test_a_gpu_with_two_holders_is_free_only_when_both_have_left():
    site = Site(node("a", 1))
    site.occupy("J1", "a", "GPU-a0")
    site.occupy("J2", "a", "GPU-a0")
    site.end("J1")
    assert site.uuids(EVERYTHING) == []
    site.end("J2")
    assert site.uuids(EVERYTHING) == ["GPU-a0"]


def test_removing_a_node_that_was_never_described_changes_nothing():
    site = Site(node("a"))
    site.fleet.remove_node("unknown")
    assert site.where(demand(block())) == ["a"]


@pytest.mark.parametrize(
    "spoiled",
    [
        node("a", [CARD, *SLICES], withheld={"GPU-card": "cordoned"}),
        node("a", [Gpu("GPU-card", "A100", fault="Xid 79"), *SLICES]),
    ],
)
def test_slices_of_a_card_that_is_out_of_service_are_not_offered(spoiled):
    site = Site(spoiled)
    assert site.uuids(EVERYTHING) == []
    assert "MIG-0 is a slice of GPU-card, which is" in site.why(demand(pin("MIG-0"))).reason


def test_slices_of_a_held_card_are_not_offered():
    site = Site(node("a", [CARD]))
    site.submit("J1", demand(block()))
    site.put(node("a", SLICES))

    assert site.uuids(EVERYTHING) == []
    assert "MIG-0 is held by J1" in site.why(demand(pin("MIG-0"))).reason
    site.end("J1")
    assert site.uuids(EVERYTHING) == ["MIG-0", "MIG-1"]


def test_a_card_is_not_offered_while_a_vanished_slice_of_it_is_held():
    site = Site(node("a", [CARD, *SLICES]))
    site.submit("J1", demand(block()))
    site.put(node("a", [CARD]))

    assert site.uuids(EVERYTHING) == []
    site.end("J1")
    assert site.uuids(EVERYTHING) == ["GPU-card"]


def test_a_node_that_shrank_below_its_holds_takes_only_what_needs_none():
    site = Site(node("a", 1))
    site.occupy("J1", "a", cpu=8000)
    site.put(node("a", 1, cpu=4000))
    assert site.where(demand(group(block(), cpu=1))) == []
    assert site.where(demand(block())) == ["a"]


@pytest.mark.parametrize("later_changes", [0, JOURNAL_LENGTH + 1])
def test_remembered_answers_follow_a_change_however_long_ago(later_changes):
    site = Site(*(node(f"n{number:02}", 1, meta={"rack": "r1"}) for number in range(40)))
    wanted = demand(
        group(block(model="H100"), constraints=(Rule("${meta.rack}", "regexp", "[23]$"),))
    )
    site.put(node("n08", 1, meta={"rack": "r2"}))
    assert site.where(wanted) == []
    site.put(node("n07", cards("n07", 1, "H100"), meta={"rack": "r3"}))
    site.put(node("n08", cards("n08", 1, "H100"), meta={"rack": "r2"}))
    for _ in range(later_changes):
        site.put(site.nodes["n00"])
        site.fleet.now()
    assert site.submit("first", wanted).placements[0].node == "n07"
    assert site.where(wanted) == ["n08"]


def test_a_new_node_does_not_inherit_the_answers_of_a_removed_one():
    site, in_dc1 = Site(node("a")), demand(block(), datacenters=("dc1",))
    assert site.where(in_dc1) == ["a"]
    site.remove("a")
    site.put(node("b", datacenter="dc2"))
    assert site.where(in_dc1) == []


def test_pools_are_those_that_some_node_is_in():
    site = Site(node("a", pool="one"), node("b", pool="two"), node("c", pool="two"))
    site.put(node("a", pool="three"))
    site.remove("b")
    assert site.fleet.pools() == {"two", "three"}


def test_cards_that_no_rule_can_tell_apart_are_of_one_kind():
    """Otherwise each node whose agent reads serial numbers would be in a class of its own."""

    def readable(gpu):
        return [each.read(gpu) for each in DEVICE_TARGETS.values()]

    for name in {each.name for each in fields(Gpu)} - {"uuid", "nvlinks", "pcie_distances"}:
        other = replace(CARD, **{name: 7})
        is_alike = len(set(layout_of([CARD, replace(other, uuid="GPU-other")]).kinds)) == 1
        assert is_alike == (readable(other) == readable(CARD)), name


def test_cards_that_are_split_alike_are_equivalent_whatever_their_slices_are_called():
    def split(*profiles):
        slices = [Gpu(f"MIG-{at}", each, parent=CARD.uuid) for at, each in enumerate(profiles)]
        return machine_of(node("a", [CARD, *slices]), 0)

    assert split("1g.5gb", "3g.20gb").layout is split("3g.20gb", "1g.5gb").layout

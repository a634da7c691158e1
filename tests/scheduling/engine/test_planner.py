import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from scheduling.engine.types import Placement, Plan, Quota
from scheduling.spec.types import Rule
from tests.scheduling.engine.builders import Site, block, cards, demand, group, node, one_of, pin

DISTINCT_HOSTS = Rule("", "distinct_hosts", "true")
ONE_A_RACK = Rule("${meta.rack}", "distinct_property", "1")


def site_of_two(gpus):
    return Site(node("a", gpus), node("b", gpus))


def racks():
    places = {"a": "r1", "b": "r1", "c": "r2"}
    return Site(*(node(name, meta={"rack": rack}) for name, rack in places.items()), node("d"))


def test_a_job_is_placed_in_part_unless_it_is_all_at_once():
    site, three = Site(node("a")), group(block(2), count=3)
    part = site.plan(demand(three))
    assert ([each.instance for each in part.placements], part.fits) == ([0, 1], False)
    assert site.plan(demand(three, all_at_once=True)) == Plan((), fits=False)


def test_live_and_finished_instances_are_not_placed_again():
    site, wanted = Site(node("a")), demand(group(block(), count=4))
    site.occupy("job", "gone", "GPU-gone")
    rest = site.plan(wanted, finished=(Placement("g", 2, "a", {}),))
    assert ([each.instance for each in rest.placements], rest.fits) == ([1, 3], True)


def test_planning_changes_nothing():
    site, wanted = Site(node("a"), node("b")), demand(group(block(2), count=3, cpu=3000))
    assert site.plan(wanted) == site.plan(wanted)
    assert not site.fleet.holdings.of_job("job")


def test_a_quota_limits_gpus_and_nothing_else():
    wanted = demand(group(block(2), count=3), group(name="web"))
    result = Site(node("a", 8)).plan(wanted, quota=Quota("vision", limit=5, held=2))
    assert ([each.group for each in result.placements], result.fits) == (["g", "web"], False)


def test_only_node_hides_the_others():
    site = Site(node("a"), node("b"))
    assert site.where(demand(group(block(3), count=2)), only_node="b") == ["b"]
    assert site.where(demand(block()), only_node="unknown") == []


def test_distinct_hosts_covers_all_groups_only_at_job_level():
    site = Site(node("a"), node("b"))
    each = [group(name=name, count=2, constraints=(DISTINCT_HOSTS,)) for name in "xy"]
    assert site.where(demand(*each)) == ["a", "b", "a", "b"]
    assert len(site.where(demand(*each, constraints=(DISTINCT_HOSTS,)))) == 2


def test_distinct_property_counts_live_instances_and_excludes_nodes_without_it():
    site = racks()
    site.occupy("job", "b")
    assert site.where(demand(group(count=4, constraints=(ONE_A_RACK,)))) == ["c"]


def test_a_loose_group_leaves_the_card_that_a_pinned_group_needs():
    wanted = demand(group(block(), name="loose"), group(pin("GPU-a0"), name="pinned"))
    assert Site(node("a", 2)).uuids(wanted) == ["GPU-a1", "GPU-a0"]


def test_cards_are_dealt_again_when_instances_on_one_node_get_in_each_others_way():
    site = Site(node("a", cards("a", 2, "A100") + cards("a", 2, "T4", first=2)))
    assert site.plan(demand(group(block(), block(model="A100"), count=2))).fits


def test_a_group_that_lost_its_only_node_goes_first():
    site = Site(node("a", 1), node("b", 1), node("c", 1))
    lists = {"x": "ac", "y": "ab", "z": "ab"}
    groups = [group(one_of(*(f"GPU-{n}0" for n in lists[name])), name=name) for name in lists]
    assert site.where(demand(*groups))[0] == "c"


def test_instances_are_packed_if_keeping_them_apart_would_leave_some_out():
    wanted = demand(group(block(3), name="x", count=2), group(block(2), name="y", count=3))
    assert site_of_two(6).where(wanted) == ["a", "a", "b", "b", "b"]


def test_a_system_job_runs_once_on_each_node_that_suits_and_on_each_that_joins():
    site = Site(node("a"), node("b", 0), node("c", unavailable="stale"))
    wanted = demand(block(), system=True)
    assert site.submit("job", wanted).fits
    assert site.plan(wanted) == Plan((), fits=True)
    site.put(node("d"))
    assert site.where(wanted) == ["d"]
    assert site.where(wanted, finished=(Placement("g", 0, "d", {}),)) == []


def test_a_system_job_waits_for_a_busy_node_and_for_its_first_node():
    site = site_of_two(1)
    site.occupy("J1", "a", "GPU-a0")
    result = site.plan(demand(block(), system=True))
    assert ([each.node for each in result.placements], result.fits) == (["b"], False)
    assert site.plan(demand(block(2), system=True)) == Plan((), fits=False)


def test_a_system_job_with_distinct_property_is_whole_with_one_for_each_value():
    result = racks().plan(demand(group(constraints=(ONE_A_RACK,)), system=True))
    assert ([each.node for each in result.placements], result.fits) == (["a", "c"], True)


def test_many_instances_go_round_the_nodes():
    site = Site(*(node(f"n{number:03}") for number in range(100)))
    where = site.where(demand(group(block(), count=250)))
    assert Counter(Counter(where).values()) == {3: 50, 2: 50}


def test_the_hash_seed_does_not_bear_on_plans_or_reasons():
    program = """
from tests.scheduling.engine.builders import *
site = Site(*(node(name) for name in {"a", "b", "c", "d"}))
some = one_of("GPU-d1", "GPU-b2", "GPU-b0", "GPU-c3", "GPU-x", "GPU-y")
wanted = demand(group(some, block(), count=6), group(block(2), name="h"))
print(site.plan(wanted), site.why(wanted))
"""
    root = Path(__file__).parents[3]
    outputs = {
        subprocess.check_output(
            [sys.executable, "-c", program], cwd=root, env=os.environ | {"PYTHONHASHSEED": seed}
        )
        for seed in "12"
    }
    assert len(outputs) == 1

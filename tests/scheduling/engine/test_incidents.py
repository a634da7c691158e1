from itertools import permutations

import pytest

from gpuledger_agent.wire import Gpu
from scheduling.engine.types import FunnelStep
from scheduling.spec.types import Group, Rule, Task
from tests.scheduling.engine.builders import Site, block, cards, demand, group, linked, node, pin


def test_incident_1_a_pinned_pair_is_given_in_whatever_order_the_node_lists_it():
    for order in permutations("ABCD"):
        gpus = [Gpu(f"GPU-{letter}", "RTX", index=index) for index, letter in enumerate(order)]
        given = Site(node("a", gpus)).uuids(demand(pin("GPU-C", "GPU-D")))
        assert sorted(given) == ["GPU-C", "GPU-D"]


def test_incident_2_a_job_waits_for_its_pinned_gpu_and_is_told_who_holds_it():
    site, pair = Site(node("a")), demand(pin("GPU-a0", "GPU-a1"))
    site.submit("J1", demand(pin("GPU-a1")))

    assert site.uuids(pair) == []
    assert site.why(pair).reason == (
        "Waiting for capacity. GPU-a1 is held by J1. Ruled out, of 1 node: 1 by GPUs in use."
    )
    site.end("J1")
    assert site.uuids(pair) == ["GPU-a0", "GPU-a1"]


def test_incident_5_two_tasks_get_disjoint_pairs():
    tasks = Task("one", devices=(block(2),)), Task("two", devices=(block(2),))
    [placement] = Site(node("a")).plan(demand(Group("g", tasks))).placements
    assert placement.gpus == {"one": (("GPU-a0", "GPU-a1"),), "two": (("GPU-a2", "GPU-a3"),)}


def test_incident_6_any_two_may_mix_models_but_a_nomad_block_is_told_why_not():
    site = Site(node("a", cards("a", 1, "L4") + cards("a", 1, "T4", first=1)))

    assert site.uuids(demand(block(2, one_model=False))) == ["GPU-a0", "GPU-a1"]
    why = site.why(demand(block(2)))
    assert why.outlook == "never"
    assert "needs 2 GPUs of one model on one node; the most is 1" in why.reason
    assert "A Nomad device block is served from one model" in why.reason


def test_incident_7_the_reason_tells_never_from_busy_and_counts_the_nodes_removed():
    site = Site(
        node("a", cards("a", 1, memory_mib=81559), meta={"rack": "r1"}),
        node("b", cards("b", 1, memory_mib=40960), meta={"rack": "r1"}),
        node("c", meta={"rack": "r2"}),
        node("d"),
    )

    def at_least(memory):
        big = block(1, Rule("${device.attr.memory}", ">=", memory))
        return demand(group(big, constraints=(Rule("${meta.rack}", "=", "r1"),)))

    site.submit("first", at_least("60 GiB"))
    never, busy = site.why(at_least("80 GiB")), site.why(at_least("60 GiB"))

    assert (never.outlook, busy.outlook) == ("never", "capacity")
    assert never.reason.startswith("Can never fit")
    assert "needs 80 GiB; the largest is 79.6 GiB" in never.reason
    assert busy.funnel == (
        FunnelStep("g", "${meta.rack} = r1", 2),
        FunnelStep("g", "${device.attr.memory} >= 60 GiB", 1),
        FunnelStep("g", "GPUs in use", 1),
    )


def test_incident_8_a_job_of_two_gets_a_linked_pair():
    site = Site(node("a", linked(cards("a", 4), (0, 2), (1, 3))))
    assert site.uuids(demand(block(2))) == ["GPU-a0", "GPU-a2"]


def test_incident_10_a_cordoned_gpu_stays_held_and_only_its_neighbours_are_offered():
    site = Site(node("a", 3))
    site.submit("J1", demand(pin("GPU-a0")))
    site.put(node("a", 3, withheld={"GPU-a0": "cordoned (hot)"}))
    assert [hold.placement.uuids for hold in site.fleet.holdings.of_job("J1")] == [["GPU-a0"]]

    site.end("J1")
    assert site.uuids(demand(group(block(), count=3))) == ["GPU-a1", "GPU-a2"]


@pytest.mark.parametrize("flagged", [True, False])
def test_incident_27_slices_are_on_offer_and_their_parent_is_not(flagged):
    parent = Gpu("GPU-split", "A100", mig_enabled=flagged)
    slices = [Gpu(f"MIG-{n}", "A100 MIG 2g.10gb", parent="GPU-split") for n in range(3)]
    site = Site(node("a", [parent, *slices, *cards("a", 3)]))

    given = site.uuids(demand(group(block(), count=7)))
    assert sorted(given) == ["GPU-a0", "GPU-a1", "GPU-a2", "MIG-0", "MIG-1", "MIG-2"]
    assert "GPU-split is in MIG mode" in site.why(demand(pin("GPU-split"))).reason


def test_incident_28_mig_without_slices_is_no_capacity():
    site = Site(node("a", cards("a", 1, mig_enabled=True)))
    assert site.uuids(demand(block())) == []
    assert site.why(demand(block())).funnel == (FunnelStep("g", "having no GPU to offer", 1),)

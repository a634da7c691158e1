import pytest
from msgspec.structs import replace

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.engine.checker import violations
from scheduling.engine.types import Hold, Node, Placement, Quota, Request
from scheduling.spec.rules.language import IDS
from scheduling.spec.types import Demand, DeviceRequest, Group, Rule, Task

GPUS = (
    Gpu("A", "T4"),
    Gpu("B", "T4"),
    Gpu("C", "L4"),
    Gpu("sick", "T4", fault="Xid 79"),
    Gpu("cordoned", "T4"),
    Gpu("empty", "A100", mig_enabled=True),
    Gpu("parent", "A100"),
    Gpu("MIG-1", "A100 MIG", parent="parent"),
    Gpu("MIG-sick", "T4 MIG", parent="sick-parent"),
    Gpu("sick-parent", "T4", fault="Xid 79"),
)
RACK = "${meta.rack}"


def node(name, gpus=(), unavailable="", **meta):
    fingerprint = Fingerprint(Host(100, 100, 100, ("docker",)), gpus)
    description = NodeDescription(name, Labels(meta=meta), fingerprint)
    return Node(description, unavailable, {"cordoned": "cordoned"})


NODES = [node("n1", GPUS, rack="r1"), node("n2", rack="r1"), node("n3"), node("n4", (), "stale")]
PLAIN = Group("g", (Task("t"),), count=2)


def on(name, instance=0, group="g", **resources):
    return Placement(group, instance, name, {}, **resources)


def check(placements, groups=(PLAIN,), own=(), others=(), request=None, **demand):
    holds = [Hold("", "job", "", p) for p in own] + [Hold("", "other", "", p) for p in others]
    asked = Request("job", Demand(groups, **demand), **(request or {}))
    return violations(NODES, holds, asked, placements)


def check_block(uuids, *rules, others=(), request=None, **block):
    device = DeviceRequest(**{"count": len(uuids), "constraints": rules, **block})
    group = Group("g", (Task("t", devices=(device,)),))
    placement = Placement("g", 0, "n1", {"t": (tuple(uuids),)})
    return check([placement], (group,), others=others, request=request)


def allow(uuids, operator="set_contains"):
    return Rule(IDS, operator, uuids)


def test_a_like_card_does_not_stand_in_for_the_pinned_one():
    assert check_block(["A"], allow("A")) == []
    assert check_block(["B"], allow("A")) == ["B fails ${device.ids} set_contains A"]


def test_every_uuid_of_set_contains_must_be_on_the_node():
    assert check_block(["A"], allow("A,Z")) == ["Z is not on n1"]
    assert check_block(["A"], allow("A,Z", "set_contains_any")) == []


def test_lists_intersect_unless_together_they_name_just_enough():
    assert check_block(["A"], allow("A"), allow("B")) == ["A fails ${device.ids} set_contains B"]
    assert check_block(["A", "B"], allow("A"), allow("B")) == []


def test_a_block_is_of_one_model_unless_its_cards_are_named():
    assert check_block(["A", "C"]) == ["A, C are not of one model"]
    assert check_block(["A", "C"], allow("A,B,C")) == ["A, C are not of one model"]
    assert check_block(["A", "C"], allow("A,C")) == []
    assert check_block(["A", "C"], one_model=False) == []


def test_a_block_gets_its_count_and_its_model():
    assert check_block(["A"], count=2) == ["a block of 2 was given 1 GPUs"]
    assert check_block(["A"], model="L4") == ["A is T4, not L4"]


@pytest.mark.parametrize(
    ("uuid", "problem"),
    [
        ("sick", "is unhealthy"),
        ("MIG-sick", "is unhealthy"),
        ("cordoned", "is withheld"),
        ("empty", "is split into MIG slices"),
        ("parent", "is split into MIG slices"),
        ("Z", "is not on n1"),
    ],
)
def test_a_gpu_that_is_not_on_offer_is_caught(uuid, problem):
    assert check_block([uuid]) == [f"{uuid} {problem}"]


def test_a_slice_goes_only_to_a_block_that_takes_one():
    unasked = ["MIG-1 is a MIG slice that was not asked for"]
    assert check_block(["MIG-1"]) == []
    assert check_block(["MIG-1"], allow("MIG-1"), slices="named") == []
    assert check_block(["MIG-1"], slices="named") == unasked
    assert check_block(["MIG-1"], allow("MIG-1"), slices="never") == unasked


def test_a_second_holder_is_caught():
    assert check_block(["A", "A"]) == ["A has two holders"]
    holder = Placement("g", 0, "n1", {"t": (("A",),)})
    assert check_block(["A"], others=[holder]) == ["A has two holders"]


def test_a_card_that_was_split_under_its_holder_offers_no_slice():
    holder = Placement("g", 0, "n1", {"t": (("parent",),)})
    assert check_block(["MIG-1"], others=[holder]) == [
        "MIG-1 is a slice of a card that is held whole"
    ]


def test_a_quota_counts_what_the_team_already_holds():
    assert check_block(["A"], request={"quota": Quota("ml", 2, 1)}) == []
    assert check_block(["A"], request={"quota": Quota("ml", 2, 2)}) == ["ml goes over its quota"]


def test_resources_are_booked_in_full_and_add_up_with_other_jobs():
    groups = (Group("g", (Task("t", memory_mib=60),)),)
    placements = [on("n1", memory_mib=60)]
    assert check(placements, groups, others=[on("n1", memory_mib=40)]) == []
    assert check(placements, groups, others=[on("n1", memory_mib=41)]) == [
        "n1 is short of memory_mib"
    ]
    assert "does not book" in check([on("n1")], groups)[0]


def test_rules_at_every_level_and_drivers_are_read():
    job, group, task = (Rule(RACK, "=", rack) for rack in "abc")
    groups = (Group("g", (Task("t", "podman", constraints=(task,)),), constraints=(group,)),)
    assert check([on("n1")], groups, constraints=(job,)) == [
        "n1 lacks the driver podman",
        *(f"n1 fails {rule}" for rule in (job, group, task)),
    ]


def test_the_node_must_be_eligible():
    assert check([on("n1")], datacenters=("d*",), pool="default") == []
    assert check([on("n1")], datacenters=("dc?", "dc[1]")) == ["n1 is in the wrong datacenter"]
    assert check([on("n1")], pool="training") == ["n1 is in the wrong pool"]
    assert check([on("n1")], request={"only_node": "n2"}) == ["n1 is not n2"]
    assert check([on("n4")]) == ["n4 is stale"]
    assert check([on("n9")]) == ["there is no group g or no node n9"]


def test_distinct_hosts_spans_groups_only_at_job_level():
    rules = (Rule("", "distinct_hosts", "true"),)
    groups = replace(PLAIN, constraints=rules), replace(PLAIN, name="h")
    broken = ["n1 breaks distinct_hosts"]
    assert check([on("n1"), on("n1", group="h")], groups, others=[on("n1")]) == []
    assert check([on("n1"), on("n1", group="h")], groups, constraints=rules) == broken
    assert check([on("n1", 1)], groups, own=[on("n1")]) == broken


def test_distinct_property_counts_live_instances_and_needs_the_attribute():
    one, two = (Rule(RACK, "distinct_property", limit) for limit in "12")
    assert check([on("n2", 1)], own=[on("n1")], constraints=(two,)) == []
    assert check([on("n2", 1)], own=[on("n1")], constraints=(one,)) == [f"n2 breaks {one}"]
    assert check([on("n3")], constraints=(two,)) == [f"n3 breaks {two}"]


def test_an_instance_is_placed_once():
    assert check([on("n1")], own=[on("n2")]) == ["g[0] is placed again"]
    assert check([on("n1")], request={"finished": (on("n2"),)}) == ["g[0] is placed again"]
    assert check([on("n1", 2)]) == ["g has no instance 2"]


def test_a_system_jobs_instances_go_by_node():
    assert check([on("n1"), on("n2")], system=True) == []
    assert check([on("n1")], own=[on("n1")], system=True) == ["g[0] is placed again"]


def test_all_at_once_is_all_that_remains_or_nothing():
    assert check([], all_at_once=True) == []
    assert check([on("n1", 1)], own=[on("n1")], all_at_once=True) == []
    assert check([on("n1")], all_at_once=True) == ["an all_at_once job is placed in part"]

import pytest

from scheduling.engine.reasons.explain import MAX_LENGTH
from scheduling.engine.types import Quota
from scheduling.spec.types import Rule
from tests.scheduling.engine.builders import Site, block, cards, demand, group, node, pin

MEMORY = "${device.attr.memory}"
DISTINCT_HOSTS = (Rule("", "distinct_hosts", "true"),)


def two_nodes():
    return Site(*(node(n, cards(n, 2, memory_mib=81559), meta={"rack": "r1"}) for n in "ab"))


def test_a_job_that_fits_needs_no_reason():
    assert two_nodes().why(demand(block())) is None


def test_an_empty_fleet_is_said_to_be_empty():
    assert "there are no nodes" in Site().why(demand(block())).reason


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        (demand(block(3)), "needs 3 GPUs on one node; the most is 2"),
        (demand(block(2), block(1)), "needs 3 GPUs on one node; the most is 2"),
        (demand(block(1, Rule(MEMORY, ">=", "81920 MiB"))), "needs 80 GiB; the largest is 79.6"),
        (demand(block(1, Rule(MEMORY, ">=", "81560 MiB"))), "81560 MiB; the largest is 81559 MiB"),
        (demand(block(1, Rule(MEMORY, "<", "8 GiB"))), "less than 8 GiB; the smallest is 79.6 GiB"),
        (demand(block(1, Rule("${device.model}", "=", "H100"))), 'model}: found only "A100"'),
        (demand(block(model="H100")), "The other devices are nvidia/gpu/A100."),
        (demand(group(memory=20480)), "node memory: needs 20 GiB; the largest is 16 GiB"),
        (demand(group(driver="podman")), "The driver podman is missing on 2 nodes."),
        (demand(block(), datacenters=("eu-*",)), "2 by datacenter eu-*"),
        (demand(group(constraints=(Rule("${meta.rak}", "=", "r1"),))), 'the meta key "rak"'),
        (demand(pin("GPU-x")), "GPU-x is unknown or missing"),
        (demand(pin("GPU-a0", "GPU-b0")), "the GPUs named are on a and b"),
        (demand(block(2, *pin("GPU-a0").constraints)), "asks for 2, but its lists allow 1 GPU"),
        (
            demand(block(1, Rule("${device.attr.memroy}", ">", "1 GiB"))),
            "No GPU has an attribute ${device.attr.memroy}; the nearest name is " + MEMORY,
        ),
        (demand(group(count=3, constraints=DISTINCT_HOSTS)), "2 by distinct_hosts"),
        (demand(group(block(), count=5)), 'Group "g" has no place for 1 of its 5 instances'),
        (demand(group(block(), count=5), all_at_once=True), "It is all_at_once"),
        (demand(*(group(block(2), name=n) for n in "xyz")), "all at the same time"),
        (demand(*(group(pin("GPU-a0"), name=n) for n in "xy")), "its other instances"),
    ],
)
def test_what_can_never_fit_is_told_why(wanted, said):
    why = two_nodes().why(wanted)
    assert why.outlook == "never"
    assert why.reason.startswith("Can never fit")
    assert said in why.reason


@pytest.mark.parametrize(
    ("only", "said"),
    [
        (node("a", 1, withheld={"GPU-a0": "cordoned (hot)"}), "GPU-a0 is cordoned (hot)."),
        (node("a", cards("a", 1, fault="Xid 79")), "GPU-a0 is faulty (Xid 79)."),
        (node("a", 1, unavailable="stale"), "is stale."),
    ],
)
@pytest.mark.parametrize("wanted", [pin("GPU-a0"), block()])
def test_hardware_that_is_out_of_service_is_named_and_may_come_back(only, wanted, said):
    why = Site(only).why(demand(wanted))
    assert why.outlook == "capacity"
    assert why.reason.startswith("Waiting for capacity that is out of service.")
    assert said in why.reason


@pytest.mark.parametrize("cpu", [5000, 50_000])
def test_the_holder_of_a_pinned_gpu_is_named_even_when_cpu_is_short_too(cpu):
    site = two_nodes()
    site.occupy("J1", "a", "GPU-a0", cpu=5000)
    assert "GPU-a0 is held by J1." in site.why(demand(group(pin("GPU-a0"), cpu=cpu))).reason


def test_a_busy_fleet_shows_how_near_it_is():
    site = two_nodes()
    site.occupy("J1", "a", "GPU-a0")
    site.occupy("J2", "b", cpu=7000)
    assert site.why(demand(group(block(2), cpu=2000))).reason == (
        "Waiting for capacity. "
        "Nearest miss, in node CPU: needs 2000 MHz; the most free on one node is 1000 MHz "
        "(on the node that came nearest). "
        "Ruled out, of 2 nodes: 1 by GPUs in use; 1 by CPU in use."
    )


def test_a_quota_is_a_wait_unless_one_instance_exceeds_it():
    site = two_nodes()
    waits = site.why(demand(block(2)), quota=Quota("vision", limit=2, held=1))
    never = site.why(demand(block(2)), quota=Quota("vision", limit=1, held=0))
    assert (waits.outlook, never.outlook) == ("capacity", "never")
    assert "Team vision has a quota of 2 GPUs and holds 1; the job needs 2 more." in waits.reason


def test_a_job_short_of_both_quota_and_gpus_hears_of_both():
    site = two_nodes()
    site.occupy("J1", "a", "GPU-a0")
    reason = site.why(demand(pin("GPU-a0")), quota=Quota("vision", limit=1, held=1)).reason
    assert "held by J1" in reason
    assert "quota" in reason


def test_a_reason_stays_short_whatever_the_job():
    many = pin(*(f"GPU-{'x' * 200}{number}" for number in range(500)))
    why = two_nodes().why(demand(*(group(many, name=f"g{n}") for n in range(10))))
    assert len(why.reason) <= MAX_LENGTH


def test_a_rule_is_listed_once_with_all_the_nodes_that_it_removed():
    why = two_nodes().why(demand(pin("GPU-a0", "GPU-x")))
    assert [(step.rule, step.removed) for step in why.funnel] == [("the GPUs that it names", 2)]


def test_groups_that_merely_were_not_fitted_together_are_not_called_impossible():
    site = Site(node("a", 3), node("b", 3))
    why = site.why(demand(*(group(block(2), name=name) for name in "xyz")))
    assert why.outlook == "capacity"
    assert "No way was found to fit all of it together" in why.reason


def test_a_job_wide_distinct_property_can_prove_never():
    site = Site(
        *(node(name, meta={"rack": rack}) for name, rack in zip("abcd", "1233", strict=True))
    )
    groups = (group(block(), name=name, count=2) for name in "xy")
    why = site.why(demand(*groups, constraints=(Rule("${meta.rack}", "distinct_property", "1"),)))
    assert why.outlook == "never"
    assert "by distinct_property ${meta.rack}" in why.reason

import pytest

from scheduling.engine.admission import check_admissible
from scheduling.engine.fleet import Fleet
from scheduling.spec.types import JobSpec, Rule, SpecError, Spread
from tests.scheduling.engine.builders import block, demand, group, node

RULES = tuple(Rule("${meta.rack}", "!=", str(number)) for number in range(300))


def patterns(text, number):
    return [Rule("${device.ids}", "regexp", f"{text}{each}") for each in range(number)]


def admit(wanted, named=()):
    fleet = Fleet([node("a", pool="gpu", unavailable="stale")])
    return check_admissible(fleet, JobSpec("short", "job", wanted, "", named_uuids=named))


@pytest.mark.parametrize("pool", ["all", "default", "gpu"])
def test_built_in_pools_and_those_of_any_node_are_known(pool):
    assert admit(demand(block(), pool=pool), named=("GPU-a0",)) is None


def test_an_unknown_pool_is_refused_with_those_there_are():
    with pytest.raises(SpecError, match=r'"gpus"\. Use all, default or gpu\.'):
        admit(demand(block(), pool="gpus"))


def test_an_unknown_uuid_is_refused_by_name():
    with pytest.raises(SpecError, match=r"No node has the GPU GPU-x\."):
        admit(demand(block()), named=("GPU-a0", "GPU-x"))


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        (demand(*(group(name=str(n)) for n in range(100)), constraints=RULES), "each of its 100"),
        (demand(block(1, *patterns("x", 101))), "may have 100 regular expressions"),
        (demand(block(1, *patterns("(.?){900}", 4))), "more than 25,000 steps"),
        (demand(block(), spreads=(Spread("${meta.rack}"),) * 9), "A group may have 8"),
        (
            demand(*(group(name=str(n), spreads=(Spread(f"${{meta.{n}}}"),)) for n in range(25))),
            "on 24 attributes",
        ),
    ],
)
def test_a_job_that_multiplies_its_rules_too_far_is_refused(wanted, said):
    with pytest.raises(SpecError, match=said):
        admit(wanted)


def test_a_system_job_may_not_multiply_into_too_many_allocations():
    fleet = Fleet(node(str(number), 0) for number in range(201))
    wanted = demand(*(group(name=str(number)) for number in range(500)), system=True)
    with pytest.raises(SpecError, match="500 groups on 201 nodes"):
        check_admissible(fleet, JobSpec("nomad", "job", wanted, ""))

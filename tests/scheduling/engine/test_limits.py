"""A search that is given up says so, and is never shown as proof that a job cannot fit."""

from uuid import UUID

from scheduling.engine import search_budget
from scheduling.engine.needs import needs_of
from scheduling.spec.types import Rule
from tests.scheduling.engine.builders import IDS, Site, block, cards, demand, group, node


def of_models(*sizes):
    return [gpu for n, size in enumerate(sizes) for gpu in cards(f"m{n}-", size, f"M{n}")]


def assert_undecided(why):
    assert why.outlook == "capacity"
    assert "The search reached its limit" in why.reason
    assert "the search limit" in [step.rule for step in why.funnel]


def test_many_like_blocks_that_cannot_be_packed_are_refuted_within_the_limit():
    site = Site(node("a", of_models(*[3] * 12)))
    assert site.why(demand(*[block(2)] * 13)).outlook == "never"


def test_a_packing_too_hard_to_decide_is_not_called_impossible():
    site = Site(node("a", of_models(*[21] * 10)))
    blocks = [block(count) for count in (2, 4, 6, 8, 10) * 7]
    assert_undecided(site.why(demand(*blocks)))


def test_a_job_with_too_many_rules_for_the_fleet_sees_part_of_it(monkeypatch):
    monkeypatch.setattr(search_budget, "EFFORT", 1)
    site = Site(*(node(f"far{number:02}") for number in range(30)))

    def named(pattern):
        return demand(group(constraints=(Rule("${node.unique.name}", "regexp", pattern),)))

    assert site.where(named("far05")) == ["far05"]
    assert_undecided(site.why(named("far25")))


def test_a_job_with_too_many_blocks_for_the_fleet_sees_some_kinds_of_node(monkeypatch):
    monkeypatch.setattr(search_budget, "EFFORT", 1)
    site = Site(*(node(f"n{n:02}", cards(f"n{n}-", 1, f"Far{n}")) for n in range(30)))
    assert site.where(demand(block(model="Far5"))) == ["n05"]
    assert_undecided(site.why(demand(block(model="Far25"))))


def budget_with(pattern):
    return needs_of(demand(block(1, Rule(IDS, "regexp", pattern))))[0].budget.solutions


def test_a_pattern_is_charged_for_its_repeats_but_not_for_the_uuids_in_it():
    uuids = "|".join(f"GPU-{UUID(int=number)}" for number in range(100))
    assert budget_with(uuids) == budget_with("^GPU-[0-7]") > 10_000
    assert budget_with("(.?){900}(.?){900}[0-7].{20}z") < 30


def test_lookups_on_very_many_attributes_are_charged_too():
    rules = tuple(Rule(f"${{meta.key{number}}}", "=", "x") for number in range(100))
    assert needs_of(demand(group(constraints=rules)))[0].budget.nodes == 5000

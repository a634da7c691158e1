"""A large job is ruled out by counting, and its cached answers never go out of date."""

from random import Random

import pytest

from scheduling.engine.draft import Draft
from scheduling.engine.planner import group_requests_of, pending_work_of
from scheduling.engine.reservations import reserve
from scheduling.engine.search import attempt, count_places
from scheduling.engine.types import Quota, Request
from scheduling.spec.types import Rule, Spread
from tests.scheduling.engine.builders import IDS, Site, block, demand, group, node
from tests.scheduling.engine.test_properties import fleet_of
from tests.scheduling.engine.worlds import random_world

RACK = "${meta.rack}"


def hundred_nodes():
    return Site(*(node(f"n{n:02}-", 16, meta={"rack": str(n % 2)}) for n in range(100)))


def gang(*blocks, **fields):
    return demand(group(*blocks, **fields), all_at_once=True)


def forbid_placing(monkeypatch):
    monkeypatch.setattr(Draft, "add", lambda *_: pytest.fail("an instance was placed"))


@pytest.mark.parametrize(
    ("wanted", "said"),
    [
        (gang(block(), count=1601), "at least 1 of its 1,601"),
        (
            demand(*(group(block(), name=n, count=801) for n in "xy"), all_at_once=True),
            '"y" has no',
        ),
        (gang(block(3), count=501), "100 by being filled by its other instances"),
        (gang(block(1, Rule(IDS, "regexp", "-[0-5]$")), count=601), "at least 1 of its 601"),
        (gang(cpu=1000, count=100_000, spreads=(Spread(RACK),)), "at least 99,200 of"),
        (
            gang(count=601, constraints=(Rule(RACK, "distinct_property", "300"),)),
            "100 by distinct_property",
        ),
    ],
)
def test_a_job_that_is_too_large_is_answered_without_placing_any_of_it(monkeypatch, wanted, said):
    site = hundred_nodes()
    forbid_placing(monkeypatch)
    assert not site.plan(wanted).fits
    assert reserve(site.fleet, Request("job", wanted), "job") is None
    assert site.why(wanted).outlook == "never"
    assert said in site.why(wanted).reason


def test_a_large_job_that_waits_is_not_placed_again_when_holders_change(monkeypatch):
    site, wanted = hundred_nodes(), gang(block(), count=1600)
    site.occupy("J1", "n00-", "GPU-n00-0")
    site.occupy("J2", "n01-", "GPU-n01-0")
    assert "at least 2 of its 1,600" in site.why(wanted).reason
    reservation = reserve(site.fleet, Request("job", wanted), "job")
    assert len(reservation.placements) == 1600
    forbid_placing(monkeypatch)
    site.end("J1")
    assert not site.plan(wanted).fits
    assert "at least 1 of its 1,600" in site.why(wanted).reason
    assert reserve(site.fleet, Request("job", wanted), "job") == reservation


def test_a_large_job_that_only_its_quota_stops_is_not_placed_to_say_so(monkeypatch):
    site = hundred_nodes()
    forbid_placing(monkeypatch)
    assert "quota" in site.why(gang(block(), count=1000), quota=Quota("vision", 1000, 1)).reason


def test_the_outlook_follows_the_nodes():
    site, wanted = hundred_nodes(), gang(block(), count=1601)
    assert site.why(wanted).outlook == "never"
    site.put(node("new", unavailable="stale"))
    assert "out of service" in site.why(wanted).reason
    site.put(node("new"))
    assert len(site.plan(wanted).placements) == 1601
    site.remove("new")
    assert site.why(wanted).outlook == "never"


def test_counting_never_rules_out_what_can_be_placed():
    for seed in range(500):
        world = random_world(Random(seed))
        fleet = fleet_of(world.nodes, world.holds)
        view, pending = fleet.now(), pending_work_of(fleet, world.request)
        group_requests = group_requests_of(fleet, view, pending)
        if group_requests and not attempt(fleet, view, group_requests, pending.live).short:
            draft = Draft(fleet, view, pending.live)
            assert not count_places(draft, group_requests).short, seed

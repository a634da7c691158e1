"""Blocks that require NVLink. The other property tests also have them, in a share of the seeds."""

from itertools import combinations
from random import Random

from scheduling.engine.checker import block_violations
from scheduling.engine.estimates import estimate_starts
from scheduling.engine.evictions import plan_eviction
from scheduling.engine.planner import plan
from scheduling.engine.reasons.explain import explain
from scheduling.engine.reservations import reserve
from scheduling.engine.types import Request
from tests.scheduling.engine.brute_force import can_place
from tests.scheduling.engine.builders import (
    NOW,
    Site,
    at,
    block,
    cards,
    demand,
    group,
    likes,
    linked,
    node,
)
from tests.scheduling.engine.worlds import World, wired

PAIR = demand(block(2, nvlink=True))


def bridged():
    return Site(node("a", linked(cards("a", 4), (0, 2), (1, 3))), node("unknown", 4))


def with_one_of_each_pair_held():
    site = bridged()
    site.occupy("long", "a", "GPU-a0", ends_at=at(3))
    site.occupy("short", "a", "GPU-a1", ends_at=at(1))
    return site


def test_the_checker_wants_a_link_between_every_two_cards():
    chain = node("a", linked(cards("a", 3), (0, 1), (1, 2))).description
    found = block_violations(block(3, nvlink=True), chain, ["GPU-a2", "GPU-a1", "GPU-a0"])
    assert list(found) == ["GPU-a2 has no known NVLink to GPU-a0"]


def test_it_waits_beside_free_cards_that_are_not_linked():
    site = with_one_of_each_pair_held()
    assert site.plan(demand(block(2))).fits
    assert site.uuids(PAIR) == []
    assert site.why(PAIR).reason == (
        "Waiting for capacity. It takes only GPUs that NVLink joins. Ruled out, of 2 nodes: "
        "1 by having too few GPUs that NVLink joins; 1 by NVLink not joining the free GPUs."
    )
    site.end("short")
    assert site.uuids(PAIR) == ["GPU-a1", "GPU-a3"]


def test_it_can_never_fit_where_too_few_cards_are_linked():
    why = bridged().why(demand(block(3, nvlink=True)))
    assert why.outlook == "never"
    assert "needs 3 GPUs on one node that NVLink joins; the most is 2." in why.reason
    why = Site(node("unknown", 4)).why(PAIR)
    assert why.outlook == "never"
    assert "No NVLink is known between the GPUs that would do." in why.reason


def test_the_guard_the_estimate_and_an_eviction_all_go_by_a_linked_pair():
    site, request = with_one_of_each_pair_held(), Request("job", PAIR, now=NOW)
    [place] = reserve(site.fleet, request, "job").placements
    assert place.uuids == ["GPU-a1", "GPU-a3"]
    assert list(estimate_starts(site.fleet, [request])) == [at(1)]
    eviction = plan_eviction(site.fleet, request, [{"long/g/0/a"}])
    assert eviction.placements[0].uuids == ["GPU-a0", "GPU-a2"]


def test_a_booking_of_unlinked_cards_will_never_do():
    site = bridged()
    site.book("ours", "GPU-a0", "GPU-a1", starts=-1, ends=1)
    reason = site.why(PAIR, booking="ours").reason
    assert reason.startswith("Can never fit on the GPUs of its booking.")
    assert "No NVLink is known" in reason


def test_an_instance_gives_up_the_middle_of_a_chain_so_that_another_fits():
    site = Site(node("a", linked(cards("a", 4), (0, 1), (1, 2), (2, 3))))
    pair = block(2, nvlink=True, affinities=(likes("GPU-a1", "GPU-a2"),))
    assert site.uuids(demand(pair)) == ["GPU-a1", "GPU-a2"]
    assert site.plan(demand(group(pair, count=2))).fits


def test_instances_fill_a_mesh_whenever_they_can():
    for rng in map(Random, range(60)):
        size, count = rng.choice([(2, 3), (2, 3), (3, 2)])
        wanted = demand(group(block(size, nvlink=True), count=count), all_at_once=True)
        world = World([wired(rng, node("a", 6))], [], Request("job", wanted))
        found = plan(world.fleet(), world.request)
        assert world.violations(found.placements) == []
        assert found.fits == can_place(world, count)
        assert found.fits or explain(world.fleet(), world.request).outlook == "never"


def test_wiring_with_too_many_sets_to_list_is_never_called_hopeless():
    # Each card is linked to all but the two others of its three, which makes 3 ** 10 sets of ten.
    pairs = [(one, other) for one, other in combinations(range(30), 2) if one // 3 != other // 3]
    site = Site(node("a", linked(cards("a", 30), *pairs)))
    assert site.plan(demand(block(10, nvlink=True))).fits
    assert "The search reached its limit" in site.why(demand(block(11, nvlink=True))).reason

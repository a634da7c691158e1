"""Shares, time and evictions against the checker and the brute-force placer."""

from collections import Counter
from random import Random

from msgspec.structs import replace

from scheduling.engine.checker import eviction_violations
from scheduling.engine.estimates import estimate_starts
from scheduling.engine.evictions import plan_eviction
from scheduling.engine.planner import plan, proposal_of, still_valid
from scheduling.engine.reasons.explain import explain
from scheduling.engine.reservations import reserve
from scheduling.engine.types import Hold
from tests.scheduling.engine.brute_force import (
    earliest_start,
    fewest_evictions,
    further_placements,
    waiting_instances,
)
from tests.scheduling.engine.builders import NOW
from tests.scheduling.engine.test_properties import for_many_seeds
from tests.scheduling.engine.worlds import busy_world


def victims_of(rng, world):
    """Up to five, of one or two allocations."""
    ids = [hold.allocation for hold in world.holds if hold.preemptible]
    rng.shuffle(ids)
    victims = []
    while ids and len(victims) < 5:
        victims.append({ids.pop() for _ in range(min(len(ids), rng.choice([1, 1, 2])))})
    return victims


def one_instance(world):
    """With no quota, and without the reservations that an estimate takes from the jobs ahead."""
    request = world.request
    demand = replace(request.demand, groups=(replace(request.demand.groups[0], count=1),))
    unbound = replace(request, demand=demand, quota=None, person_quota=None, reservations=())
    return world._replace(request=unbound)


def test_the_random_jobs_share_wait_for_promises_and_evict():
    seen = Counter()
    for rng in map(Random, range(300)):
        world = busy_world(rng)
        fleet, request = world.fleet(), world.request
        placements = plan(fleet, request).placements
        seen["shares"] += any(fleet.holdings.on(uuid) for e in placements for uuid in e.uuids)
        seen["backfills"] += any(fleet.bookings.on(uuid) for e in placements for uuid in e.uuids)
        seen["is kept off"] += (
            bool(why := explain(fleet, request)) and "a booking from" in why.reason
        )
        seen["evicts"] += plan_eviction(fleet, request, victims_of(rng, world)) is not None
    assert min(seen.values()) >= 8, seen


@for_many_seeds
def test_every_plan_passes_the_checker_and_stays_valid(seed):
    world = busy_world(Random(seed))
    fleet, request = world.fleet(), world.request
    found = plan(fleet, request)
    assert world.violations(found.placements) == []
    assert found.fits == (explain(fleet, request) is None)
    valid = still_valid(fleet, request, proposal_of(fleet, request, found), 100)
    assert valid == list(found.placements)


@for_many_seeds
def test_an_allocation_that_could_fit_is_placed(seed):
    world = busy_world(Random(seed))
    if not world.request.demand.all_at_once or len(waiting_instances(world)) == 1:
        placements = plan(world.fleet(), world.request).placements
        assert next(further_placements(world, placements), None) is None


@for_many_seeds
def test_a_fleet_that_has_answered_other_questions_plans_as_a_fresh_one_does(seed):
    rng = Random(seed)
    world, other = busy_world(rng), busy_world(rng).request
    fleet = world._replace(holds=rng.sample(world.holds, len(world.holds))).fleet()
    for request in (world.request, other):
        plan_eviction(fleet, request, victims_of(rng, world))
        reserve(fleet, request, "job")
        for number, placement in enumerate(placements := plan(fleet, request).placements):
            fleet.hold(Hold(f"past-{number}", "past", "past", placement))
        plan(fleet, world.request)
        for number in range(len(placements)):
            fleet.release(f"past-{number}")
    assert plan(fleet, world.request) == plan(world.fleet(), world.request)
    assert reserve(fleet, world.request, "job") == reserve(world.fleet(), world.request, "job")


@for_many_seeds
def test_the_fewest_are_evicted_and_none_in_vain(seed):
    rng = Random(seed)
    world = busy_world(rng)
    fleet, request, victims = world.fleet(), world.request, victims_of(rng, world)
    leaving = victims.pop() if victims and rng.random() < 0.3 else set()
    eviction, later = plan_eviction(fleet, request, victims, leaving), world.without(leaving)
    if eviction is None:
        if len(waiting_instances(world)) == 1 and not plan(fleet, request).fits:
            assert fewest_evictions(later, victims, 1) is None
        return
    problems = eviction_violations(
        later.nodes, later.holds, request, victims, eviction, later.bookings
    )
    assert problems == []
    assert len(eviction.placements) > len(plan(fleet, request).placements)
    if len(request.demand.groups) == 1:
        evicted = sum(victim <= set(eviction.allocations) for victim in victims)
        assert evicted == fewest_evictions(later, victims, len(eviction.placements))


@for_many_seeds
def test_an_estimate_is_the_first_time_that_the_job_fits(seed):
    world = one_instance(busy_world(Random(seed)))
    assert list(estimate_starts(world.fleet(), [world.request])) == [earliest_start(world)]


@for_many_seeds
def test_a_reservation_has_the_places_that_are_free_soonest(seed):
    world = one_instance(busy_world(Random(seed)))
    if world.request.booking or (start := earliest_start(world)) in (None, NOW):
        return
    reservation = reserve(world.fleet(), world.request, "job")
    assert reservation.starts[0] == start
    ended = {hold.allocation for hold in world.holds if hold.ends_at and hold.ends_at <= start}
    then = world.without(ended)._replace(request=replace(world.request, now=start))
    assert then.violations(reservation.placements[:1]) == []

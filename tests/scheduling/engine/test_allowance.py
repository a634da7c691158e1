"""Work that runs out of time leaves the engine's caches correct."""

from contextlib import suppress
from itertools import count
from random import Random

import pytest

from scheduling.engine import allowance
from scheduling.engine.planner import plan
from scheduling.engine.reasons.explain import explain
from scheduling.engine.reservations import reserve
from tests.scheduling.engine.test_properties import fleet_of
from tests.scheduling.engine.worlds import random_world


def answers(fleet, request):
    return plan(fleet, request), explain(fleet, request), reserve(fleet, request, "job")


@pytest.mark.parametrize("first_seed", range(0, 120, 40))
def test_work_that_is_cut_off_at_every_point_ends_with_the_same_answers(monkeypatch, first_seed):
    clock, cuts = count(), 0
    monkeypatch.setattr(allowance, "thread_time", lambda: next(clock))
    monkeypatch.setattr(allowance, "perf_counter", lambda: next(clock))
    monkeypatch.setattr(allowance, "_clock", allowance._Clock())
    for seed in range(first_seed, first_seed + 40):
        world = random_world(Random(seed))
        fleet = fleet_of(world.nodes, world.holds)
        for ticks in count():
            with suppress(allowance.OutOfTime), allowance.limited_to(ticks):
                found = answers(fleet, world.request)
                break
        cuts += ticks
        assert found == answers(fleet_of(world.nodes, world.holds), world.request), seed
    assert cuts > 400

"""The cap on automatic removals."""

import pytest

from scheduling.acting.clusters import default_cap
from tests.acting.fleet import WHOLE, fault, history, states


@pytest.mark.parametrize(("nodes", "cap"), [(1, 1), (19, 1), (20, 2), (1000, 100)])
def test_the_cap_is_a_tenth_and_at_least_one(nodes, cap):
    assert default_cap(nodes) == cap


def test_a_bad_rollout_takes_out_one_node_and_the_longest_waiting_is_next(api, scheduler, cards):
    for name in "n1", "n3", "n2":
        fault(cards[name][0])
    fault(cards["n1"][1])
    assert states(api) == {"n1": "out", "n2": "held_back", "n3": "held_back"}
    [held] = api.items("/findings?open=true&node=n2")
    assert (held["severity"], "`kubectl cordon n2`" in held["next_step"]) == ("critical", True)
    for uuid in cards["n1"]:
        api.post(f"/gpus/{uuid}/clear-fault")
    assert (states(api), scheduler.out) == ({"n2": "held_back", "n3": "out"}, {"n3": WHOLE})
    assert [each["severity"] for each in api.items("/findings?open=true&node=n3")] == ["warning"]


def test_a_node_keeps_its_room_until_it_is_really_back(api, scheduler, cards):
    fault(cards["n1"][0])
    fault(cards["n2"][0])
    states(api)
    scheduler.unreachable = {"n1"}
    api.post(f"/gpus/{cards['n1'][0]}/clear-fault")
    assert states(api) == {"n1": "failing", "n2": "held_back"}


def test_cordons_go_through_with_no_room_even_from_before_the_right(api, scheduler, cards):
    scheduler.may, scheduler.room = False, 0
    api.post("/nodes/n1/cordon")
    api.post(f"/gpus/{cards['n2'][0]}/cordon")
    fault(cards["n3"][0])
    assert set(states(api).values()) == {"not_allowed"}
    scheduler.may = True
    assert states(api) == {"n1": "out", "n2": "out", "n3": "held_back"}
    api.post(f"/gpus/{cards['n3'][0]}/cordon")
    assert set(states(api).values()) == {"out"}


@pytest.mark.parametrize("whose", ["an operator's here", "a person's there"])
def test_a_node_that_someone_chose_to_have_out_uses_no_room(api, scheduler, cards, whose):
    fault(cards["n1"][0])
    fault(cards["n2"][0])
    states(api)
    if whose == "an operator's here":
        api.post("/nodes/n1/cordon")
    else:
        scheduler.theirs = {"n1"}
    assert states(api)["n2"] == "out"
    api.post("/nodes/n1/uncordon")
    scheduler.theirs = set()
    assert states(api) == {"n1": "held_back", "n2": "out"}


def test_a_cordon_on_one_card_lets_no_other_cards_fault_past_the_cap(api, scheduler, cards):
    scheduler.takes_cards, scheduler.room = True, 0
    cordoned, faulty = cards["n1"]
    api.post(f"/gpus/{cordoned}/cordon")
    fault(cordoned)
    assert states(api) == {"n1": "out"}
    fault(faulty)
    assert (states(api), scheduler.out) == ({"n1": "held_back"}, {"n1": [cordoned]})


def test_a_held_back_card_is_not_sent_for_while_a_person_has_its_node_out(api, scheduler, cards):
    """Kubernetes would taint it, which needs room, so it would be returned, and so on for ever."""
    scheduler.takes_cards, scheduler.room = True, 0
    fault(cards["n1"][0])
    scheduler.theirs = {"n1"}
    assert (states(api), history(api)) == ({"n1": "theirs"}, [])
    assert [each["severity"] for each in api.items("/findings?open=true")] == ["warning"]
    scheduler.theirs, scheduler.room = set(), 1
    assert states(api) == {"n1": "out"}


def test_room_from_a_raised_cap_goes_to_the_longest_waiting(api, scheduler, cards):
    scheduler.room = 0
    for name in "n3", "n1":
        fault(cards[name][0])
    scheduler.room = 1
    assert states(api) == {"n1": "held_back", "n3": "out"}


def test_a_dry_run_shows_what_the_cap_would_do(api, scheduler, cards):
    scheduler.dry_run = True
    fault(cards["n1"][0])
    fault(cards["n2"][0])
    assert states(api) == {"n1": "dry_run", "n2": "held_back"}


def test_a_retired_node_stays_out_and_gives_up_its_room(api, scheduler, cards):
    fault(cards["n1"][0])
    fault(cards["n2"][0])
    states(api)
    api.delete("/nodes/n1")
    assert (states(api), sorted(scheduler.out)) == ({"n2": "out"}, ["n1", "n2"])

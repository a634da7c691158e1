"""What is taken out of service in another scheduler, when it returns, and what people are told."""

import pytest

from gpuledger_agent.observation import Watch
from scheduling.acting import outbox
from tests.acting.fleet import WHOLE, fault, history, states
from tests.api_client import gpu_uuid, node
from tests.dashboard.browser import sign_in, text_of
from tests.polled import PolledNode


def test_only_the_bad_cards_are_out_where_the_scheduler_can_do_that(api, scheduler, cards):
    scheduler.takes_cards = True
    first, second = cards["n1"]
    fault(first)
    api.post(f"/gpus/{second}/cordon")
    for request, out in [
        (None, {"n1": sorted(cards["n1"])}),
        (f"/gpus/{first}/clear-fault", {"n1": [second]}),
        ("/nodes/n1/cordon", {"n1": WHOLE}),
        ("/nodes/n1/uncordon", {"n1": [second]}),
        (f"/gpus/{second}/uncordon", {}),
    ]:
        if request:
            api.post(request)
        outbox.send_due()
        assert scheduler.out == out


def test_a_card_takes_its_slices_with_it(api, scheduler):
    scheduler.takes_cards = True
    declared, piece = node("n1", gpus=2), gpu_uuid("piece", "MIG")
    card = declared["gpus"][0]
    card["mig_enabled"] = True
    declared["gpus"].append({"uuid": piece, "model": card["model"], "parent": card["uuid"]})
    api.post("/nodes", {"nodes": [declared]})
    api.post("/nodes/n1/watch", {"override": "kubernetes"})
    api.post(f"/gpus/{card['uuid']}/cordon")
    assert (states(api), scheduler.out) == ({"n1": "out"}, {"n1": [card["uuid"], piece]})


def test_a_node_is_out_during_maintenance(api, scheduler, cards):
    scheduler.room = 0
    api.post("/nodes/n1/maintenance", {"minutes": 5})
    assert states(api) == {"n1": "out"}
    api.delete("/nodes/n1/maintenance")
    assert (states(api), scheduler.out) == ({}, {})


def test_a_faulty_card_that_vanishes_keeps_its_node_out_until_it_is_marked(api, scheduler):
    polled = PolledNode()
    api.post("/nodes/n1/watch", {"override": "kubernetes"})
    fault(polled.uuids[0])
    del polled.gpus[0]
    polled.poll()
    assert states(api) == {"n1": "out"}
    api.post(f"/gpus/{polled.uuids[0]}/mark", {"departure": "sent_away"})
    assert (states(api), scheduler.out) == ({}, {})


def test_a_node_that_is_no_longer_watched_is_returned(api, scheduler, cards):
    fault(cards["n1"][0])
    states(api)
    api.post("/nodes/n1/watch", {"override": "none"})
    assert (states(api), scheduler.out) == ({}, {})


def test_a_cordon_overrides_a_person_who_put_the_node_back(api, scheduler, cards):
    fault(cards["n1"][0])
    states(api)
    scheduler.out.clear()
    assert states(api) == states(api) == {"n1": "put_back"}
    api.post(f"/gpus/{cards['n1'][0]}/cordon")
    assert (states(api), scheduler.out) == ({"n1": "out"}, {"n1": WHOLE})


def test_a_dry_run_records_both_ways_once(api, scheduler, cards):
    scheduler.dry_run = True
    api.post("/nodes/n1/cordon")
    assert states(api) == states(api) == {"n1": "dry_run"}
    assert api.post("/nodes/n1/uncordon")["removal"] is None
    assert history(api) == [("take_out", "dry_run"), ("give_back", "dry_run")]


@pytest.mark.parametrize(("switch", "state"), [("may", "not_allowed"), ("dry_run", "dry_run")])
def test_a_return_waits_while_it_may_not_be_sent(api, scheduler, cards, switch, state):
    api.post("/nodes/n1/cordon")
    states(api)
    setattr(scheduler, switch, not getattr(scheduler, switch))
    assert "will not return by itself" in api.get("/nodes/n1")["removal"]["text"]
    assert api.post("/nodes/n1/uncordon")["removal"]["command"] == "kubectl uncordon n1"
    assert states(api) == states(api) == {"n1": state}
    setattr(scheduler, switch, not getattr(scheduler, switch))
    assert (states(api), scheduler.out) == ({}, {})
    assert history(api) == [("take_out", "done"), ("give_back", state), ("give_back", "done")]


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("nomad", "nomad node eligibility -disable -self"),
        ("kubernetes", "kubectl cordon rack1"),
        ("slurm", "scontrol update NodeName=rack1 State=DRAIN 'Reason={} is faulty: Xid 154: "),
    ],
)
def test_without_the_right_the_finding_gives_the_command(api, name, command):
    polled = PolledNode()
    polled.poll(watches=(Watch(name, (), node_name="rack1"),))
    fault(polled.uuids[0], xid=154)
    [finding] = api.items("/findings?open=true")
    assert finding["next_step"].split("`")[-2].startswith(command.format(polled.uuids[0]))
    assert api.items("/scheduler-actions") == []


def test_the_pages_show_each_action_and_keep_a_reason_as_text(api, scheduler, cards):
    bad, sound = cards["n1"]
    api.post(f"/gpus/{bad}/cordon", {"reason": "<b>loud</b>"})
    states(api)
    browser = sign_in("reader", "viewer")
    for path in "/nodes/n1", f"/gpus/{bad}":
        page = browser.get(path)
        assert "It is out. It returns when" in text_of(page)
        assert "take out of service done It is out." in text_of(page)
        assert b"<b>loud" not in page.content
    assert "Asked of its scheduler" not in text_of(browser.get(f"/gpus/{sound}"))
    assert api.get("/nodes/n1")["cordon_advice"] is None

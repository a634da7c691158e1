"""What answers from agents do to the inventory. The wire itself is tested across processes."""

from dataclasses import replace

import pytest

from audit.models import Event
from inventory.models import Agent
from inventory.polling import poller, schedule, transport
from inventory.polling.transport import Answer
from tests.api_client import gpus_of, node
from tests.inventory.polls import answer, body, card, claim_due, join, present

A, B, C = map(card, "abc")


@pytest.fixture
def polled(api):
    join("n1")
    answer("n1", body(A, B))


def test_a_poll_that_changes_nothing_makes_no_event(api, polled):
    events = Event.objects.count()
    answer("n1", body(A, B))
    assert Event.objects.count() == events
    assert api.get("/nodes/n1")["groups"][0]["uuids"] == sorted([A.uuid, B.uuid])


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ({"error": "The agent could not be reached."}, "could not be reached"),
        ({"body": b'{"agent_version": "1", "error": "Driver Not\\u0000Loaded"}'}, "Driver Not"),
        ({"body": b'{"agent_version": "1"}'}, "no fingerprint"),
        ({"body": b"\xff<html>"}, "could not be read"),
        ({"body": body(A, A)}, A.uuid),
    ],
)
def test_incident_22_a_failed_poll_makes_the_node_stale_and_loses_nothing(
    api, polled, reply, cause
):
    job = api.submit("train")
    answer("n1", **reply)
    shown = api.get("/nodes/n1")
    assert (shown["state"], len(present(api))) == ("stale", 2)
    assert cause in shown["poll_error"]
    assert api.job(job)["state"] == "placed"
    [finding] = api.items("/findings?open=true")
    assert "Affected: train" in finding["summary"]
    waiting = api.submit("next")
    assert "stale" in waiting["reason"]
    answer("n1", body(A, B))
    assert (api.job(waiting)["state"], api.items("/findings?open=true")) == ("placed", [])


def test_three_silent_intervals_make_a_node_stale_with_no_worker_running(api, polled, clock):
    clock(seconds=29)
    assert api.post("/jobs/plan", {"name": "x"})["fits"]
    clock(seconds=2)
    assert api.get("/nodes/n1")["state"] == "stale"
    assert api.submit("train")["state"] == "queued"
    assert api.items("/findings") == []  # we did not ask, so the node is not to blame


def test_a_reply_older_than_the_last_one_applied_is_dropped(api, polled):
    [older], [newer] = poller.number_polls(["n1"]), poller.number_polls(["n1"])
    poller.apply_answers([Answer(newer, body(A, B, C))])
    poller.apply_answers([Answer(older, body(A))])
    assert len(present(api)) == 3


def test_a_reply_for_a_node_retired_meanwhile_is_dropped(api, polled):
    [poll] = poller.number_polls(["n1"])
    api.delete("/nodes/n1")
    poller.apply_answers([Answer(poll, body(A, B))])
    assert (api.get("/nodes/n1")["state"], present(api)) == ("retired", {})


def test_incident_21_an_omitted_gpu_is_missing_and_its_allocation_stays(api, polled):
    job = api.submit("train", uuids=[B.uuid])
    answer("n1", body(A))
    [finding] = api.items("/findings?open=true")
    assert (finding["missing"], finding["allocation"]) == ([B.uuid], job["allocations"][0]["id"])
    api.stop(job)
    [finding] = api.items("/findings?open=true")
    assert finding["allocation"] is None
    assert api.submit("both", gpus=2)["state"] == "queued"
    api.post(f"/gpus/{B.uuid}/cordon", {"reason": "sold"})
    assert api.items("/findings?open=true") == []


def test_incident_20_one_faulty_card_leaves_the_others_usable(api, polled):
    answer("n1", body(replace(A, fault="GPU is lost"), B, unreadable=("index 2: Unknown Error",)))
    assert gpus_of(api.submit("train")) == [B.uuid]
    assert not api.get(f"/gpus/{A.uuid}")["healthy"]
    summaries = " ".join(finding["summary"] for finding in api.items("/findings"))
    assert "GPU is lost" in summaries
    assert "index 2" in summaries


def test_a_node_cannot_take_a_gpu_that_another_has(api, polled):
    join("n2")
    answer("n2", body(B, C))
    assert present(api) == {A.uuid: "n1", B.uuid: "n1", C.uuid: "n2"}
    assert f"{B.uuid} (on n1)" in api.items("/findings?open=true")[0]["summary"]
    answer("n1", body(A))
    answer("n2", body(B, C))
    assert present(api) == {A.uuid: "n1", B.uuid: "n2", C.uuid: "n2"}
    assert api.items("/findings?open=true") == []


def test_an_agents_node_cannot_be_declared(api, polled):
    assert "agent" in api.post("/nodes", {"nodes": [node("n1")]}, 409)["detail"]


def test_each_node_is_due_once_an_interval(api, clock):
    for at in range(20):
        join(f"n{at}")
        Agent.objects.filter(node=f"n{at}").update(number=at * schedule.POLLED_TOGETHER)
    assert len(claim_due()) == 20
    ticks = []
    for _ in range(20):
        clock(seconds=1)
        ticks.append(claim_due())
    assert {sum(f"n{at}" in tick for tick in ticks) for at in range(20)} <= {2, 3}
    assert max(map(len, ticks)) < 10


def test_after_an_outage_the_longest_overdue_go_first_a_batch_at_a_time(api, monkeypatch):
    monkeypatch.setattr(transport, "BATCH_SIZE", 4)
    for at in range(10):
        join(f"n{at}")
    assert schedule.workers_wanted() == 3
    assert claim_due() == ["n0", "n1", "n2", "n3"]


def test_a_backlog_does_not_keep_nodes_that_have_caught_up_from_their_turns(
    api, clock, monkeypatch
):
    monkeypatch.setattr(transport, "BATCH_SIZE", 3)
    for at in range(10):
        join(f"n{at}")
    clock(minutes=5)
    caught_up = claim_due()
    clock(seconds=10)
    assert set(claim_due()) == set(caught_up) == {"n0", "n1", "n2"}
    assert claim_due() == ["n3", "n4", "n5"]


def test_an_answer_that_waited_for_the_database_is_no_fresher_for_it(api, polled, clock):
    [poll] = poller.number_polls(["n1"])
    clock(minutes=5)
    poller.apply_answers([Answer(poll, body(A, B))])
    assert api.get("/nodes/n1")["state"] == "stale"


def test_a_gpus_row_says_when_it_is_absent_or_only_last_known(api, polled, clock):
    def health():
        rows = {row["uuid"]: row for row in api.items("/gpus")}
        assert list(rows.values()) == api.export("gpus.jsonl")
        return [(rows[gpu.uuid]["healthy"], rows[gpu.uuid]["node_state"]) for gpu in (A, B, C)]

    answer("n1", body(A, replace(C, fault="GPU is lost")))
    assert health() == [(True, "ready"), (False, "ready"), (False, "ready")]
    clock(minutes=1)
    assert health() == [(True, "stale"), (False, "stale"), (False, "stale")]

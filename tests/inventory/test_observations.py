"""Containers and processes from an agent that is not trusted, and who is told of them."""

import re

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from gpuledger_agent.observation import Assignment, Observation, Process, Watch, Workload
from gpuledger_agent.wire import Health, Reading
from inventory.models import LastObservation, Node, Telemetry
from inventory.polling import poller
from inventory.polling.transport import Answer
from inventory.readers import reply
from inventory.signals import nodes_observed
from tests.inventory.polls import HOST, answer, body, card, encode, join, present

A, B, STRANGER = map(card, "abx")
QUIET = Observation()


def running(*processes, **fields):
    return Observation((Workload("w", processes=processes, **fields),))


def stored():
    return LastObservation.objects.get().observation


@pytest.fixture(autouse=True)
def signals(db):
    def receive(names, changed, **signal):
        sent.append((names, changed))

    sent = []
    join("n1")
    nodes_observed.connect(receive)
    yield sent
    nodes_observed.disconnect(receive)


def test_receivers_are_told_of_every_poll_and_of_which_need_a_look(signals, clock):
    def is_news(*gpus, observation=QUIET):
        answer("n1", body(*gpus, observation=observation))
        names, changed = signals.pop()
        assert names == ["n1"]
        return changed == ["n1"]

    busy = running(Process(7, A.uuid))
    assert [is_news(A), is_news(A), is_news(A, B), is_news(A, B)] == [True, False, True, False]
    assert [is_news(A, B, observation=busy), is_news(A, B)] == [True, True]
    answer("n1", error="It is down.")
    assert [is_news(A, B), is_news(A, B)] == [True, False]
    clock(seconds=31)
    assert is_news(A, B)
    [poll] = poller.number_polls(["n1"])
    poller.apply_answers([Answer(poll, body(A, B, observation=QUIET))], by_hand=True)
    assert (signals, Node.objects.get().observed_at) == ([(["n1"], ["n1"])], poll.sent_at)


def test_receivers_are_told_since_when_a_node_went_unobserved(clock):
    def receive(lapsed, **signal):
        lapses.append(lapsed)

    lapses = []
    nodes_observed.connect(receive)  # weakly, so until this test ends
    for seconds in 0, 10, 31:
        last = Node.objects.get().observed_at
        clock(seconds=seconds)
        answer("n1", body(A, observation=QUIET))
    assert lapses == [{}, {}, {"n1": last}]


def test_an_older_agent_observes_nothing(signals):
    answer("n1", encode({"agent_version": "0", "fingerprint": {"host": HOST}}))
    node = Node.objects.get()
    assert (node.state, node.observed_at, signals) == ("ready", None, [])


def test_new_readings_cost_no_parse_and_no_write_of_the_rest(monkeypatch, clock):
    def poll(load):
        parts = {"observation": running(Process(7, A.uuid)), "health": (Health(A.uuid, 0),)}
        answer("n1", body(A, B, readings=(Reading(A.uuid, load),), **parts))

    clock(seconds=301 - timezone.now().timestamp() % 300)  # so that no step of history ends
    poll(10)
    for name in ("read_fingerprint", "read_observation", "read_health"):
        monkeypatch.delattr(reply, name)
    with CaptureQueriesContext(connection) as queries:
        poll(90)
    writes = [each["sql"] for each in queries if re.search('INSERT|UPDATE "', each["sql"])]
    written = {each.split('"')[1] for each in writes}
    assert written == {"inventory_agent", "inventory_node", "inventory_telemetry"}
    assert not any("fingerprint_json" in each["sql"] for each in queries)
    assert Telemetry.objects.get().readings[A.uuid].utilisation == 90


def test_odd_names_are_cleaned_and_fail_nothing():
    process = Process(7, A.uuid, name="a\0b\x1b[2J\udcff\\ud800 é😀", user="u" * 999)
    answer("n1", body(A, observation=running(process)))
    [kept] = stored().workloads[0].processes
    assert (kept.name, kept.user, stored().complete) == ("a b [2J?\\ud800 é😀", "u" * 200, True)


def test_a_node_cannot_speak_of_other_nodes_gpus():
    join("n2")
    answer("n2", body(STRANGER))

    def naming(*uuids):
        processes = tuple(Process(7, each) for each in uuids)
        return Observation(
            (Workload("w", processes=processes, access=uuids, denied=uuids, requested=uuids),),
            unlisted=dict.fromkeys(uuids, "Unknown Error"),
            watches=(Watch("slurm", (Assignment("slurm", "1", "j", {"": uuids}),)),),
        )

    readings, health = (Reading(STRANGER.uuid, 5),), (Health(STRANGER.uuid, xids={79: 1}),)
    answer(
        "n1", body(A, observation=naming(A.uuid, STRANGER.uuid), readings=readings, health=health)
    )
    assert stored() == naming(A.uuid)
    assert Telemetry.objects.get(node="n1").readings == {}
    assert Node.objects.get(name="n2").gpus.get().fault == ""


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ({"workloads": [{"id": 3}]}, "could not be read"),
        ("none", "could not be read"),
        (Observation((Workload("w"), Workload("w"))), "twice"),
        ({"workloads": [{"id": str(at)} for at in range(5001)]}, "the limit is 5,000"),
    ],
)
def test_a_bad_observation_is_a_blind_spot_and_the_fingerprint_stands(api, bad, cause):
    answer("n1", body(A, observation=Observation(watches=(Watch("slurm", ()),))))
    answer("n1", body(A, B, observation=bad))
    assert (api.get("/nodes/n1")["state"], len(present(api))) == ("ready", 2)
    blind = stored()
    assert (blind.complete, set(blind.unlisted)) == (False, {A.uuid, B.uuid})
    assert cause in blind.blind_spots[0]
    assert [(each.scheduler, each.assignments) for each in blind.watches] == [("slurm", None)]


def test_the_processes_of_a_lost_card_are_unknown():
    answer("n1", body(card("a", fault="GPU is lost"), B, observation=QUIET))
    assert stored().unlisted == {A.uuid: "GPU is lost"}


@pytest.mark.parametrize(
    ("observation", "utilisation", "is_idle"),
    [
        (QUIET, None, True),
        (running(Process(7, A.uuid)), 0, True),
        (running(Process(7, A.uuid)), 1, False),
        (running(Process(7, A.uuid)), None, False),
        (running(Process(7, A.uuid, "graphics")), 0, True),
        (running(Process(7, A.uuid, "graphics")), 95, False),
        (Observation(unlisted={A.uuid: "Insufficient Permissions"}), None, False),
        (Observation(complete=False), None, False),
        (None, None, False),
    ],
)
def test_what_counts_as_idle(observation, utilisation, is_idle):
    answer("n1", body(A, observation=observation, readings=(Reading(A.uuid, utilisation),)))
    assert (A.uuid in Telemetry.objects.get().idle_since) == is_idle


def test_idleness_restarts_after_a_gap_and_its_end_is_news(signals, clock, settings):
    def idle_since(utilisation, after):
        clock(seconds=after)
        readings = (Reading(A.uuid, utilisation),)
        answer("n1", body(A, observation=running(Process(7, A.uuid)), readings=readings))
        return Telemetry.objects.get().idle_since.get(A.uuid)

    settings.IDLE_SECONDS = 40
    first = idle_since(0, after=0)
    assert idle_since(0, after=10) == first
    assert idle_since(0, after=60) >= first + 70
    assert (idle_since(50, after=10), signals[-1][1]) == (None, [])
    assert len({idle_since(0, after=15) for _ in range(4)}) == 1
    assert (idle_since(50, after=10), signals[-1][1]) == (None, ["n1"])

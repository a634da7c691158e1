"""Containers that an agent read as they started, and that were gone before a poll came."""

from dataclasses import replace

import pytest
from django.urls import reverse

from audit.models import Event
from gpuledger_agent.news import Cursor, Sighting
from gpuledger_agent.observation import KUBERNETES, NOMAD, SLURM, Assignment, Watch
from gpuledger_agent.starts.outbox import Outbox
from inventory.models import Agent, Node
from scheduling.models import EarlySighting
from scheduling.verification import early_sightings, triggers
from tests.polled import allocation_id, container


class Lookout:
    """The real outbox, with sightings that the test makes up."""

    def __init__(self, node):
        self._node, self.outbox = node, Outbox()

    def saw(self, *workloads, **fields):
        for each in workloads:
            self.outbox.add(Sighting(each, **fields))
        return self

    def news(self):
        return self.outbox.news_after(Cursor.parse(Agent.objects.get().heard))

    def poll(self, *running, **fields):
        self._node.poll(*running, news=self.news(), **fields)


@pytest.fixture
def lookout(node):
    return Lookout(node)


@pytest.fixture
def job(api, node):
    return api.submit("short", uuids=node.uuids[:1])


def test_a_wrong_container_that_has_gone_is_drift(node, lookout, job, verdict, found):
    lookout.saw(container("blink", job, node.uuids[1:2])).poll()
    assert verdict(job) == ("drift", "access")
    [finding] = found()
    assert (finding["missing"], finding["unexpected"]) == (node.uuids[:1], node.uuids[1:2])
    assert "container blink" in finding["evidence"][0]


@pytest.mark.parametrize(("card", "expected"), [(0, "verified"), (1, "drift")])
def test_an_allocation_that_was_released_first_still_gets_its_verdict(
    api, node, lookout, job, now_of, found, offered, clock, card, expected
):
    lookout.saw(container("blink", job, [node.uuids[card]]))
    api.finish(job)
    assert now_of(job)["ended_at"]
    lookout.poll()
    assert now_of(job)["verdict"] == expected
    assert all(map(offered, node.uuids))
    wrong = [allocation_id(job)] * (expected == "drift")
    clock(minutes=9)
    lookout.poll(container("other"))
    assert [each["allocation"] for each in found("mismatch")] == wrong
    assert now_of(job)["verdict"] == expected
    clock(minutes=2)
    triggers.sweep()
    assert not found("mismatch")


def test_a_sound_container_of_the_past_verifies_nothing_now_but_is_the_last_word(
    api, node, lookout, job, now_of, found
):
    lookout.saw(container("blink", job, node.uuids[:1])).poll()
    assert now_of(job)["verdict"] == "unverified"
    api.finish(job)
    lookout.poll()
    assert now_of(job)["ended_at"]
    assert now_of(job)["verdict"] == "verified"
    assert not found()


def test_short_containers_one_after_another_keep_their_allocation(
    node, lookout, job, now_of, clock
):
    for number in range(4):
        lookout.saw(container(f"step-{number}", job, node.uuids[:1])).poll()
        clock(seconds=25)
    assert not now_of(job)["ended_at"]
    clock(seconds=40)
    lookout.poll()
    assert now_of(job)["ending"] == "gone"


def test_a_sound_container_does_not_hide_a_wrong_one(node, lookout, job, now_of, found):
    wrong, sound = container("a", job, node.uuids[1:2]), container("b", job, node.uuids[:1])
    lookout.saw(wrong, sound).poll(sound)
    assert (now_of(job)["verdict"], now_of(job)["ever_drifted"]) == ("verified", True)
    assert found("mismatch")[0]["quiet_since"]


def test_a_helper_beside_the_container_with_the_gpus_is_not_accused(node, lookout, job, found):
    lookout.saw(container("helper", job), beside=(container("main", job, node.uuids[:1]),)).poll()
    assert not found()


def test_news_that_comes_twice_counts_once_and_a_lost_reply_loses_nothing(node, lookout, found):
    lookout.saw(container("first", access=node.uuids[:1])).news()  # this reply never arrives
    lookout.saw(container("second", access=node.uuids[:1])).outbox.note_missed(3)
    news = lookout.news()
    node.poll(news=news)
    node.poll(news=news)
    assert [each["count"] for each in found("unmanaged")] == [2]
    assert Agent.objects.get().missed_starts == 3
    assert lookout.news() is None


def test_a_stray_of_the_past_is_a_notice_and_holds_nothing(api, node, lookout, found, offered):
    api.post("/allow-list", {"field": "image", "pattern": "probe:*"})
    stray = container("blink", access=node.uuids[:1], uses=node.uuids[:1])
    lookout.saw(stray, container("allowed", access=node.uuids, image="probe:1")).poll()
    [finding] = found()
    assert (finding["kind"], finding["severity"]) == ("unmanaged", "notice")
    assert "could reach" in finding["summary"]
    assert offered(node.uuids[0])


def test_a_container_with_the_id_of_a_long_ended_allocation_is_a_stray(
    api, node, lookout, job, now_of, found, clock
):
    api.finish(job)
    clock(seconds=20)
    lookout.saw(container("late", job, node.uuids[1:2])).poll()
    assert now_of(job)["verdict"] == "unverified"
    assert [each["kind"] for each in found()] == ["unmanaged"]


def test_another_schedulers_job_is_recorded_and_judged(api, node, lookout, found):
    given = Assignment(SLURM, "7", "quick", {"": tuple(node.uuids[:1])}, user="ana")
    work = container("slurm-7", access=node.uuids[1:2], scheduler=SLURM, scheduler_id="7")
    lookout.saw(work, watch=Watch(SLURM, (given,))).poll(watches=(Watch(SLURM, ()),))
    [allocation] = api.items("/allocations")
    assert (allocation["job_name"], allocation["verdict"]) == ("quick", "drift")
    assert allocation["ended_at"]
    assert [each["kind"] for each in found()] == ["mismatch"]
    assert not any(each["allocation"] for each in api.items("/gpus"))


def test_a_pod_that_was_verified_until_it_left_ends_as_verified(api, node, clock):
    watch = Watch(KUBERNETES, (Assignment(KUBERNETES, "7", "pod", {"": tuple(node.uuids[:1])}),))
    work = container("main", access=node.uuids[:1], scheduler=KUBERNETES, scheduler_id="7")
    node.poll(work, watches=(watch,))
    node.poll(watches=(watch,))
    clock(seconds=25)
    node.poll(watches=(Watch(KUBERNETES, ()),))
    assert [each["verdict"] for each in api.items("/allocations")] == ["verified"]


def test_a_container_that_could_no_longer_be_read_ends_as_unverified(api, node, job, now_of):
    node.poll(container("main", job, node.uuids[:1]))
    node.poll(container("main", job, None, access_error="It is paused."))
    api.finish(job)
    node.poll()
    assert (now_of(job)["verdict"], now_of(job)["ever_verified"]) == ("unverified", True)


def test_a_flood_adds_a_few_findings_and_then_no_events(node, lookout, job, found):
    def flood(round):
        for at in range(50):
            stray = container(f"s{round}-{at}", access=node.uuids[2:], image=f"i{round}-{at}")
            lookout.saw(stray, container(f"w{round}-{at}", job, node.uuids[1:2]))
        lookout.poll()
        return Event.objects.count()

    assert flood(1) == flood(2)
    assert [each["count"] for each in found()] == [100, 100]


def test_the_node_says_what_its_agent_missed(api, node, lookout, admin_client):
    def page():
        return admin_client.get(reverse("node", args=[node.name])).text

    assert api.get("/nodes/n1")["starts"] is None
    assert "only when it is polled" in page()
    lookout.outbox.note_missed(1200)
    lookout.outbox.note_error("It has run out of <watches>.")
    lookout.poll()
    starts = api.get("/nodes/n1")["starts"]
    assert (starts["missed"], starts["error"]) == (1200, "It has run out of <watches>.")
    assert "missed 1,200 containers" in page()
    assert "run out of &lt;watches&gt;" in page()


def test_a_sighting_that_cannot_be_read_is_counted_and_holds_up_nothing(node, lookout, found):
    news = lookout.saw(container("good", access=node.uuids[:1])).news()
    node.poll(news=replace(news, sightings=({"workload": 7}, *news.sightings)))
    assert len(found()) == Agent.objects.get().missed_starts == 1
    assert lookout.news() is None


def test_a_stray_that_is_started_again_under_its_id_is_reported_again(node, lookout, found, clock):
    for run in 1, 2:
        lookout.saw(container("cron", access=node.uuids[:1], started=run)).poll()
        assert [each["count"] for each in found("unmanaged")] == [run]
        clock(minutes=15)
        triggers.sweep()
        assert not found()


def test_a_stray_that_a_poll_has_shown_is_not_counted_again(api, node, lookout, clock):
    stray = container("brief", access=node.uuids[:1])
    node.poll(stray)
    clock(seconds=1)
    lookout.saw(stray, seconds_ago=2).poll()
    assert [(e["count"], bool(e["closed_at"])) for e in api.items("/findings")] == [(1, True)]


def test_a_poll_that_was_sent_before_the_allocation_began_loses_no_sighting(
    api, node, lookout, verdict, clock
):
    slow = node.send()
    clock(seconds=1)
    job = api.submit("short", uuids=node.uuids[:1])
    wrong = container("blink", job, node.uuids[1:2])
    lookout.saw(wrong).poll(wrong, sent=slow)
    node.poll()
    assert verdict(job) == ("drift", "access")


def test_sightings_that_no_mirror_claims_are_bounded_and_counted(node, lookout, monkeypatch):
    monkeypatch.setattr(early_sightings, "MAX_KEPT", 3)
    Node.objects.update(mirror="site", mirror_kind="nomad")
    tasks = [
        container(id, access=node.uuids[:1], scheduler=NOMAD, scheduler_id=id) for id in "abcde"
    ]
    lookout.saw(*tasks).poll()
    assert sorted(each.sighting.workload.id for each in EarlySighting.objects.all()) == [*"cde"]
    assert Agent.objects.get().missed_starts == 2

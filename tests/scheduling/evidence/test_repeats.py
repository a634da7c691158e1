"""Repeats of one thing are one finding with a count."""

from itertools import count

import pytest

from audit.models import Event
from scheduling.models import Finding, Occupation
from scheduling.verification.triggers import sweep
from tests.api_client import listing
from tests.dashboard.browser import sign_in, text_of
from tests.polled import container, process

_ids = count()


def box(gpus, image="ci/build:{}", computes=True):
    id = next(_ids)
    return container(f"c{id}", access=gpus, uses=gpus * computes, image=image.format(id))


def rows():
    return [model.objects.count() for model in (Finding, Event, Occupation)]


CHURN = {
    "on one card": lambda uuids: [box(uuids[:1]) for _ in range(8)],
    "on each card": lambda uuids: [box([uuid]) for uuid in uuids * 2],
    "that only reach": lambda uuids: [box(uuids, computes=False) for _ in range(8)],
    "of ever new images": lambda uuids: [box([uuid], "image{}") for uuid in uuids * 2],
    "on the host": lambda uuids: [process(f"tmp{next(_ids)}", uses=uuids[:1]) for _ in range(8)],
}


@pytest.mark.parametrize("strays", CHURN)
def test_churning_strays_stop_adding_rows_and_close_when_they_end(node, found, clock, strays):
    for turn in range(16):
        before = rows()
        node.poll(*CHURN[strays](node.uuids))
        assert turn < 8 or rows() == before
        clock(seconds=10)
    assert sum(Finding.objects.values_list("count", flat=True)) == 16 * 8
    node.poll()
    assert found() == []


def test_the_count_is_shown_and_an_acknowledgement_covers_repeats(api, node, found, offered):
    a = node.uuids[0]
    node.poll(box([a]), box([a]))
    api.post(f"/findings/{found()[0]['id']}/acknowledge")
    node.poll(box([a]))
    [finding] = api.items("/findings")
    assert (finding["count"], finding["acknowledged_by"], offered(a)) == (3, "token:ops", False)
    assert "in use by containers of ci/build" in api.submit("train", uuids=[a])["reason"]
    assert "3 times" in text_of(sign_in("vic", "viewer").get(f"/findings/{finding['id']}"))


def test_another_image_or_another_card_is_another_finding(node, found):
    a, b, *_ = node.uuids
    node.poll(box([a]), box([b]), box([a], "miner"))
    assert [each["count"] for each in found()] == [1, 1, 1]


def test_one_of_several_that_starts_to_compute_is_told_apart(node, found):
    idle, other = (container(id, access=node.uuids) for id in ("c1", "c2"))
    node.poll(idle, other)
    node.poll(idle, container("c2", access=node.uuids, uses=node.uuids[:1]))
    assert {e["workload"]: e["severity"] for e in found()} == {"c1": "notice", "c2": "warning"}


def test_the_latest_repeat_is_adopted_or_allowed(api, node, found):
    a, b, *_ = node.uuids
    node.poll(box([a]), box([b]))
    node.poll(latest := box([a]), box([b]))
    [on_a] = (each for each in found() if each["gpus"] == [a])
    assert api.post(f"/findings/{on_a['id']}/adopt")["binding"] == f"adopted:{latest.id}"
    api.post("/allow-list", {"field": "image", "pattern": "ci/build:*"})
    assert found() == []


def test_one_that_keeps_coming_back_stays_open_until_it_has_stayed_away(node, found, clock):
    def come_and_go():
        node.poll(box(node.uuids, computes=False))
        node.poll()
        return rows()

    come_and_go()
    assert found() == []
    *_, third, _, fifth = (come_and_go() for _ in range(4))
    [finding] = found()
    assert (third, finding["count"], bool(finding["quiet_since"])) == (fifth, 5, True)
    clock(minutes=11)
    sweep()
    assert found("unmanaged") == []
    clock(hours=2)
    come_and_go()
    assert Finding.objects.filter(kind="unmanaged").count() == 2


def test_a_mismatch_that_comes_back_is_the_same_finding(api, node):
    job = api.submit("train", uuids=node.uuids[:1])
    for uuid in node.uuids[1::-1] * 3:
        api.report(job, listing(uuid))
    [finding] = api.items("/findings")
    assert (finding["count"], bool(finding["closed_at"])) == (3, True)


def test_one_that_restarts_to_compute_is_not_hidden_by_its_successor(node, found):
    successor = container("c2", access=node.uuids)
    node.poll(container("c1", access=node.uuids))
    node.poll(successor)
    node.poll(successor, container("c1", access=node.uuids, uses=node.uuids[:1]))
    assert {e["workload"]: e["severity"] for e in found()} == {"c1": "warning", "c2": "notice"}


def test_acknowledging_all_skips_one_that_reopened_after_the_list_was_drawn(node, found):
    a, b, *_ = node.uuids
    operator, staying = sign_in("olga", "operator"), box([b])
    node.poll(box([a]), staying)
    node.poll(staying)
    [form] = operator.get("/findings").context["actions"]
    node.poll(box([a]), staying)
    operator.post(f"/actions/{form.name}", form.initial)
    assert {e["gpus"][0]: bool(e["acknowledged_at"]) for e in found()} == {a: False, b: True}


RESTLESS = {
    "from card to card": lambda uuids, turn: [box([uuids[turn % 2]])],
    "on and off": lambda uuids, turn: [box([uuid]) for uuid in uuids if turn % 2],
    "by turns": lambda uuids, turn: [box(uuids[:1], ("build", "test")[turn % 2])],
}


@pytest.mark.parametrize("strays", RESTLESS)
def test_gpus_that_go_off_and_on_offer_stop_adding_events(node, clock, offered, strays):
    for turn in range(20):
        before = Event.objects.count()
        node.poll(*RESTLESS[strays](node.uuids, turn))
        assert turn < 12 or Event.objects.count() == before
        clock(seconds=10)
    assert not all(map(offered, node.uuids))
    node.poll()
    assert all(map(offered, node.uuids))
    kinds = Event.objects.values_list("kind", flat=True)
    assert kinds.filter(kind="gpu.occupied").count() == kinds.filter(kind="gpu.vacated").count()


def test_a_waiting_job_gets_a_restless_gpu_as_soon_as_it_is_free(api, node):
    a = node.uuids[0]
    for _ in range(6):
        node.poll()
        node.poll(box([a]))
    job = api.submit("train", uuids=[a])
    assert job["state"] == "queued"
    node.poll()
    assert api.job(job)["state"] == "placed"

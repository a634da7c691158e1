"""What is sent, and when. Polls are 10 s apart, so the hold-off is 40 s and the group wait 20 s."""

import pytest

from audit import trail
from gpuledger.integrations.alerts import collecting
from gpuledger.integrations.mirrors import sync
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_agent.news import Cursor, News, Sighting
from inventory.health import maintenance
from tests.api_client import listing
from tests.polled import PolledNode, container


@pytest.fixture
def node(db, monkeypatch):
    monkeypatch.setattr(maintenance.poller, "poll_nodes", lambda *_, **__: None)
    return PolledNode()


def test_a_mismatch_is_sent_with_its_next_step_and_link_and_then_its_closing(
    api, routed, wait, settings
):
    settings.PUBLIC_URL = "https://gpus.example.org"
    a, b, *_ = api.add_node()
    job = api.submit("train", uuids=[a])
    api.report(job, listing(b))
    (finding,) = api.items("/findings")
    wait(20)
    assert routed.titles == ["critical: mismatch on n1"]
    for part in (finding["summary"], finding["next_step"]):
        assert part in routed.bodies[0]["message"]
    assert f"https://gpus.example.org/findings/{finding['id']}" in routed.bodies[0]["message"]
    api.report(job, listing(a))
    wait(60)
    wait(3600)
    assert routed.titles[1:] == ["closed: mismatch on n1"]
    assert [each["type"] for each in routed.bodies] == ["failure", "success"]


@pytest.mark.parametrize(("cards", "severity"), [((1,), "critical"), ((0, 1), "warning")])
def test_a_container_that_is_heard_of_after_its_job_has_ended_is_still_sent(
    api, node, routed, wait, cards, severity
):
    job = api.submit("blink", uuids=node.uuids[:1])
    api.finish(job)
    gone = container("blink", job, [node.uuids[each] for each in cards])
    node.poll(news=News(Cursor("a", 1), (Sighting(gone, number=1, seconds_ago=1),)))
    for _ in range(3):
        wait(20)
        node.poll()
    assert routed.titles == [f"{severity}: mismatch on n1"]


def fail_fast(api, name, given, seen):
    """As a container does that checks its GPUs before it starts work."""
    job = api.submit(name, uuids=[given])
    api.report(job, listing(seen))
    api.stop(job)


def test_jobs_that_get_the_wrong_gpus_and_stop_at_once_are_still_sent(api, routed, wait):
    a, b, c, _ = api.add_node()
    for name, given in (("train", a), ("tune", b)):
        fail_fast(api, name, given, c)
        wait(1)
    wait(20)
    assert routed.titles == ["critical: 2 mismatch findings on n1"]
    assert "Critical, and over already" in routed.bodies[0]["message"]
    wait(60)
    wait(3600)
    assert routed.titles[1:] == ["closed: 2 mismatch findings on n1"]


def test_a_brief_mismatch_that_comes_back_is_not_called_closed(api, routed, wait):
    a, b, *_ = api.add_node()
    job = api.submit("train", uuids=[a])
    for seen in (b, a, b):
        api.report(job, listing(seen))
        wait(1)
    wait(20)
    wait(3600)
    assert routed.titles == ["critical: mismatch on n1"]


@pytest.mark.parametrize("read_in_time", [True, False])
def test_incident_26_a_brief_mismatch_in_maintenance_is_not_sent(
    api, node, routed, wait, read_in_time
):
    job = api.submit("train", uuids=node.uuids[:1])
    api.post("/nodes/n1/maintenance", {"minutes": 30})
    api.report(job, listing(node.uuids[1]))
    api.stop(job)
    if read_in_time:
        wait(1)
    api.delete("/nodes/n1/maintenance")
    wait(600)
    assert routed.titles == []


def test_a_rack_going_dark_is_one_message_and_its_return_another(routed, wait, monkeypatch):
    monkeypatch.setattr(collecting, "BATCH", 7)
    rack = [PolledNode(f"r{at:02}", gpus=1) for at in range(20)]
    for change in (PolledNode.fail, PolledNode.poll):
        for each in rack:
            change(each)
            wait(0.5)
        for _ in range(40):
            wait(2)
    assert routed.titles == [
        "warning: 20 hardware findings on 20 nodes",
        "closed: 20 hardware findings on 20 nodes",
    ]
    assert all(each.name in routed.bodies[0]["message"] for each in rack)


def test_one_missed_poll_is_no_message_though_critical_and_though_others_leave(
    api, node, routed, wait
):
    api.submit("train")
    PolledNode("dead").fail()
    wait(55)
    node.fail()
    assert "critical" in {each["severity"] for each in api.items("/findings?open=true")}
    wait(10)
    node.poll()
    wait(600)
    assert routed.titles == ["warning: hardware on dead"]


def test_a_flapping_node_stops_paging_and_closes_once_it_is_steady(node, routed, wait):
    for _ in range(12):
        node.fail()
        wait(120)
        node.poll()
        wait(120)
    assert [each.split(":")[0] for each in routed.titles] == ["warning", "closed", "warning"]
    wait(3600)
    assert routed.titles[3:] == ["closed: hardware on n1"]


def test_strays_of_one_image_that_come_and_go_are_one_alert(node, routed, wait):
    for at in range(8):
        node.poll(container(f"try-{at}", access=node.uuids[:1], uses=node.uuids[:1]))
        wait(140)
        node.poll()
        wait(70)
    assert [each.split(":")[0] for each in routed.titles] == ["warning", "closed", "warning"]


def test_unlike_strays_that_come_and_go_stop_paging_until_one_stays(node, routed, wait):
    def stray(name):
        for _ in range(2):
            node.poll(container(name, access=node.uuids[:1], uses=node.uuids[:1], image=name))
            wait(70)

    for at in range(8):
        stray(f"try-{at}")
        node.poll()
        wait(70)
    assert routed.titles.count("warning: unmanaged on n1") == 3
    stray("stays")
    wait(900)
    assert routed.titles.count("warning: unmanaged on n1") == 4


def test_a_new_route_replays_nothing_but_hears_of_what_gets_worse(api, node, hook, add_route, wait):
    a, b, c, _ = node.uuids
    job = api.submit("train", uuids=[a])
    api.report(job, listing(a, b))
    wait(1)
    add_route(hook.url)
    api.report(job, listing(a, b, c))
    wait(120)
    assert hook.titles == []
    api.report(job, listing(b))
    wait(20)
    assert hook.titles == ["critical: mismatch on n1"]


def test_an_acknowledged_finding_is_not_sent_until_it_gets_worse(api, routed, wait):
    a, b, *_ = api.add_node()
    job = api.submit("train", uuids=[a])
    api.report(job, listing(a, b))
    api.post(f"/findings/{api.items('/findings')[0]['id']}/acknowledge")
    wait(120)
    assert routed.titles == []
    api.report(job, listing(b))
    wait(20)
    assert routed.titles == ["critical: mismatch on n1"]


def test_only_a_change_for_the_worse_is_sent_again(api, routed, wait):
    a, b, c, _ = api.add_node()
    job = api.submit("train", uuids=[a])
    for seen in ([a, b], [a, b, c], [b], [a, b], [b]):
        api.report(job, listing(*seen))
        wait(60)
    assert routed.titles == ["warning: mismatch on n1", "critical: mismatch on n1"]
    assert "Now critical, was warning" in routed.bodies[1]["message"]


def test_incident_26_no_alert_fires_in_maintenance(api, node, routed, wait):
    job = api.submit("train", uuids=node.uuids[:1])
    node.fail()
    api.post("/nodes/n1/maintenance", {"minutes": 30})
    node.fail()
    api.report(job, listing(node.uuids[1]))
    wait(600)
    api.delete("/nodes/n1/maintenance")
    wait(30)
    assert routed.titles == []
    wait(30)
    assert routed.titles == ["critical: mismatch on n1"]


def test_routes_choose_by_kind_severity_and_team(api, node, add_route, new_hook, wait):
    job = api.submit("train", team="vision")
    a, b, *_ = api.add_node("n2")
    other = api.submit("talk", team="speech", uuids=[a])
    filters = {
        "kind": {"kinds": ["mismatch"]},
        "severity": {"severity": "critical"},
        "vision": {"teams": ["vision"]},
        "speech": {"teams": ["speech"], "kinds": ["hardware"]},
    }
    hooks = {name: new_hook() for name in filters}
    for name, chosen in filters.items():
        add_route(hooks[name].url, name, **chosen)
    assert job["allocations"][0]["node"] == "n1"
    node.fail()
    api.report(other, listing(a, b))
    wait(60)
    assert {name: each.titles for name, each in hooks.items()} == {
        "kind": ["warning: mismatch on n2"],
        "severity": ["critical: hardware on n1"],
        "vision": ["critical: hardware on n1"],
        "speech": [],
    }


@pytest.mark.parametrize("ending", ["recovers", "is removed"])
def test_a_failing_mirror_is_sent_and_closed(root, routed, wait, ending):
    root.post("/mirrors", {"name": "prod", "url": routed.address})  # it takes no GET
    root.post("/mirrors/prod/sync", status=409)
    wait(60)
    assert root.get("/mirrors/prod")["error"] in routed.bodies[0]["message"]
    if ending == "recovers":
        with trail.write_transaction():
            sync._note_error(Mirror.objects.get(), "")
    else:
        root.delete("/mirrors/prod")
    wait(60)
    assert routed.titles == [
        f"{state}: mirror prod cannot be synced" for state in ("warning", "closed")
    ]


def test_a_brief_mismatch_is_sent_though_it_first_opened_in_maintenance(api, node, routed, wait):
    own, other, *_ = node.uuids
    job = api.submit("train", uuids=[own])
    api.post("/nodes/n1/maintenance", {"minutes": 30})
    api.report(job, listing(other))
    api.report(job, listing(own))
    api.delete("/nodes/n1/maintenance")
    wait(600)
    assert routed.titles == []
    api.report(job, listing(other))
    api.stop(job)
    wait(120)
    assert routed.titles[:1] == ["critical: mismatch on n1"]


def test_a_route_that_was_added_since_it_first_opened_is_told(api, node, add_route, hook, wait):
    own, other, *_ = node.uuids
    job = api.submit("train", uuids=[own])
    api.report(job, listing(other))
    api.report(job, listing(own))
    wait(60)
    add_route(hook.url)
    api.report(job, listing(other))
    wait(120)
    assert hook.titles == ["critical: mismatch on n1"]


def test_a_degraded_card_is_sent_and_then_its_recovery(api, routed, wait):
    [uuid] = api.add_node(gpus=1)
    for state in ("Active", "Not Active"):
        api.post("/nodes/n1/import", f"uuid, clocks_event_reasons.hw_slowdown\n{uuid}, {state}\n")
        wait(60)
        wait(3600)
    assert routed.titles == ["warning: degraded on n1", "closed: degraded on n1"]

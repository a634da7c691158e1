"""Receivers that are slow, that have limits, or that will not take a message."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from apprise.plugins import N_MGR

from gpuledger.integrations.alerts import outbox, tasks, transport
from gpuledger.integrations.alerts.models import Message
from scheduling.models import Finding
from tests.dashboard.browser import last_event, sign_in, text_of
from tests.polled import PolledNode
from tests.story.processes import until

OUTBOX = "/admin/alerts/message/"


def states():
    return list(Message.objects.order_by("id").values_list("state", flat=True))


def test_a_receiver_that_takes_five_seconds_gets_one_delivery(routed, wait):
    routed.gate.clear()
    PolledNode().fail()
    threading.Thread(
        target=lambda: until(lambda: routed.bodies) and threading.Timer(5, routed.gate.set).start()
    ).start()
    wait(60)
    wait(60)
    assert (routed.titles, states()) == (["warning: hardware on n1"], ["sent"])


@pytest.mark.django_db(transaction=True)
def test_receivers_that_hang_leave_most_threads_to_polls(add_route, hook, clock, monkeypatch):
    for number in range(12):
        add_route(hook.url, f"route-{number}")
    PolledNode().fail()
    clock(seconds=60)
    monkeypatch.setattr(tasks.send_alert, "apply_async", lambda ids, **_: None)
    tasks.dispatch_alerts()
    hook.gate.clear()
    with ThreadPoolExecutor(12) as pool:
        sends = [pool.submit(tasks.send_alert, id) for id in outbox.due_messages()]
        until(lambda: len(hook.bodies) + sum(each.done() for each in sends) >= 12)
        waiting = len(hook.bodies)
        hook.gate.set()
    assert (waiting, len(outbox.due_messages())) == (6, 6)


@pytest.mark.parametrize("letter", ["x", "語", "_"])
@pytest.mark.parametrize(
    ("url", "address", "field", "limit"),
    [
        (f"discord://{'1' * 18}/{'a' * 64}", "{}", "content", 2000),
        ("gchat://space/key/token", "{}/{{workspace}}", "text", 4000),
        (f"tgram://123456789:{'a' * 35}/1", "{}/", "text", 4096),
        ("mmost://{host}/token", "", "text", 4000),
        ("ntfy://{host}/topic?mode=private", "", "message", 4096),
    ],
    ids=["Discord", "Google Chat", "Telegram", "Mattermost", "ntfy"],
)
def test_a_long_message_is_cut_to_the_services_limit_and_says_so(
    add_route, hook, wait, monkeypatch, url, address, field, limit, letter
):
    if address:
        monkeypatch.setattr(
            N_MGR[url.partition(":")[0]], "notify_url", address.format(hook.address)
        )
    add_route(url.format(host=f"127.0.0.1:{hook.server_port}"))
    for number in range(5):
        PolledNode(f"n{number}").fail()
    for finding in Finding.objects.all():
        Finding.objects.filter(pk=finding.pk).update(
            summary=letter * 600, next_step=f"{finding.pk}{letter * 500}"
        )
    wait(60)
    (body,) = hook.bodies
    text = body[field]
    assert len(text.encode() if url.startswith("ntfy") else text) <= limit
    assert "http://testserver/findings" in text.replace("\\", "")
    assert "The link has the rest" in text
    assert states() == ["sent"]


@pytest.mark.parametrize(("letter", "is_cut"), [("x", False), ("🔥", True)])
def test_teams_gets_all_that_its_limit_of_28_kb_allows(hook, monkeypatch, letter, is_cut):
    def post_here(url, **options):
        return requests.request("POST", hook.address, **options)

    monkeypatch.setattr(requests, "post", post_here)
    message = Message(title="[gpuledger] warning", body=letter * 7000, severity="warning")
    transport.send(f"workflows://127.0.0.1:{hook.server_port}/workflow/signature", message)
    sent = json.dumps(hook.bodies)
    assert len(sent) < 28_000
    assert (message.body not in sent, "The link has the rest" in sent) == (is_cut, is_cut)


@pytest.mark.parametrize("status", [400, 413, 422])
def test_a_refused_message_is_dropped_and_blocks_nothing(root, routed, wait, status):
    routed.status = status
    PolledNode("first").fail()
    wait(60)
    assert f"HTTP status {status}" in root.get("/alert-routes/ops")["error"]
    assert f"HTTP status {status}" in last_event("route.dropped").reason
    routed.status = 200
    PolledNode("second").fail()
    wait(60)
    assert routed.titles == ["warning: hardware on first", "warning: hardware on second"]
    assert states() == ["dropped", "sent"]


def test_what_was_refused_is_told_again_in_an_hour_if_it_stands(routed, wait):
    routed.status = 400
    PolledNode("stays").fail()
    (goes := PolledNode("goes")).fail()
    wait(60)
    routed.status = 200
    goes.poll()
    wait(60)
    wait(3600)
    assert routed.titles[1:] == ["closed: hardware on goes", "warning: hardware on stays"]
    assert "Warning: " in routed.bodies[-1]["message"]


def test_a_new_url_hears_of_what_the_old_one_refused(root, routed, new_hook, wait):
    routed.status, mended = 400, new_hook()
    PolledNode().fail()
    wait(60)
    root.call("PATCH", "/alert-routes/ops", {"url": mended.url})
    wait(20)
    assert mended.titles == ["warning: hardware on n1"]


@pytest.mark.parametrize("status", [403, 500])
def test_a_message_that_alone_fails_gives_way_to_the_next(routed, wait, status):
    routed.status_for = lambda body: status if "first" in body["title"] else 200
    for name in ("first", "second"):
        PolledNode(name).fail()
        wait(60)
    for _ in range(4):
        wait(60)
    assert routed.titles[-1] == "warning: hardware on second"
    assert states() == ["dropped", "sent"]


def test_several_messages_that_alone_fail_give_way_too(routed, wait):
    routed.status_for = lambda body: 403 if "barred" in body["title"] else 200
    barred = PolledNode("barred")
    for happen in (barred.fail, barred.poll, PolledNode("other").fail):
        happen()
        wait(60)
    for _ in range(4):
        wait(300)
    assert routed.titles[-1] == "warning: hardware on other"
    assert states() == ["dropped", "dropped", "sent"]


def test_a_finding_that_was_closed_when_its_message_was_dropped_is_told_if_it_returns(routed, wait):
    routed.status = 503
    (node := PolledNode()).fail()
    wait(60)
    node.poll()
    routed.status = 400
    wait(10)
    assert states() == ["dropped"]
    routed.status = 200
    node.fail()
    wait(60)
    assert states() == ["dropped", "sent"]
    assert routed.titles[-1] == "warning: hardware on n1"


def test_nothing_is_dropped_while_every_message_fails(routed, wait):
    routed.status = 500
    for name in ("first", "second"):
        PolledNode(name).fail()
        wait(60)
    for _ in range(10):
        wait(300)
    routed.status, tries = 200, len(routed.titles)
    wait(300)
    assert routed.titles[tries:] == ["warning: hardware on first", "warning: hardware on second"]


def test_removing_a_route_keeps_its_messages(root, routed, add_route, wait):
    node = PolledNode()
    node.fail()
    wait(60)
    node.poll()
    routed.status = 503
    wait(60)
    root.delete("/alert-routes/ops")
    assert states() == ["sent", "dropped"]
    page = text_of(sign_in("admin", "admin").get(OUTBOX))
    assert "warning: hardware on n1 ops (removed)" in page
    assert add_route(routed.url)["waiting"] == 0


def test_a_new_url_clears_the_old_ones_error(root, routed, new_hook):
    routed.status, admin = 404, sign_in("admin", "admin")
    root.post("/alert-routes/ops/test", status=409)
    root.call("PATCH", "/alert-routes/ops", {"severity": "notice"})
    assert "HTTP status 404" in text_of(admin.get("/"))
    assert root.call("PATCH", "/alert-routes/ops", {"url": new_hook().url})["error"] is None
    assert "HTTP status 404" not in text_of(admin.get("/"))


def test_the_old_urls_late_refusal_is_not_held_against_the_new_one(
    root, routed, new_hook, wait, monkeypatch
):
    routed.status, mended, deliver = 400, new_hook(), outbox.deliver

    def edit_meanwhile(route, message):
        monkeypatch.setattr(outbox, "deliver", deliver)
        root.call("PATCH", "/alert-routes/ops", {"url": mended.url})
        return deliver(route, message)

    monkeypatch.setattr(outbox, "deliver", edit_meanwhile)
    PolledNode().fail()
    wait(60)
    assert (mended.titles, states()) == (["warning: hardware on n1"], ["sent"])

from gpuledger.integrations.alerts import collecting, messages, outbox, tasks
from gpuledger.integrations.alerts.models import Alert, Message, Route
from gpuledger.integrations.alerts.selectors import failing_routes
from tests.api_client import listing
from tests.dashboard.browser import last_event
from tests.polled import PolledNode
from tests.story.conftest import *  # noqa: F403
from tests.story.processes import until


def test_a_failure_is_shown_and_retried_ever_later_and_nothing_overtakes(root, routed, wait):
    node, routed.status = PolledNode(), 503
    node.fail()
    wait(60)
    node.poll()
    for _ in range(100):
        wait(1)
    assert routed.titles == ["warning: hardware on n1"] * 5  # after 0, 5, 15, 35 and 75 s
    assert [each.error for each in failing_routes()] == ["It answered with HTTP status 503."]
    assert root.get("/alert-routes/ops")["waiting"] == 2
    assert [each["kind"] for each in root.export("events.jsonl")].count("route.failed") == 1
    routed.status = 200
    wait(60)
    assert routed.titles[5:] == ["warning: hardware on n1", "closed: hardware on n1"]
    assert failing_routes() == []


def test_two_workers_collect_compose_and_send_once(routed, clock):
    PolledNode().fail()
    twins = [Route.objects.get(), Route.objects.get()]
    clock(seconds=60)
    for step in (collecting.collect, messages.compose):
        for route in twins:
            step(route)
    for id in outbox.due_messages() * 2:
        outbox.send_message(id)
    assert len(routed.bodies) == Message.objects.get().tries == 1


def test_a_claim_keeps_others_off_until_it_runs_out(routed, wait, monkeypatch):
    PolledNode().fail()
    with monkeypatch.context() as killed:
        killed.setattr(outbox, "send_message", outbox._claim)
        wait(60)
    wait(50)
    assert routed.titles == []
    wait(10)
    assert routed.titles == ["warning: hardware on n1"]


def test_a_message_is_given_up_after_a_day_and_old_rows_go(routed, wait):
    node, routed.status = PolledNode(), 404
    PolledNode("stays").fail()
    node.fail()
    wait(60)
    node.poll()
    wait(86_400)
    tasks.prune_alerts()
    assert [each.state for each in Message.objects.order_by("id")] == ["dropped", "waiting"]
    assert "gave up on 1 " in last_event("route.dropped").summary
    wait(31 * 86_400)
    tasks.prune_alerts()
    assert Message.objects.get().title.endswith("hardware on stays")  # news again
    assert Alert.objects.get().node == "stays"


def test_what_still_stands_is_sent_again_after_its_message_was_given_up(routed, wait):
    routed.status = 503
    PolledNode().fail()
    wait(60)
    wait(86_400)
    tasks.prune_alerts()
    routed.status, tries = 200, len(routed.titles)
    wait(60)
    assert routed.titles[tries:] == ["warning: hardware on n1"]


def test_with_nothing_to_say_a_tick_writes_nothing(api, routed, wait, django_assert_num_queries):
    api.add_node()
    with django_assert_num_queries(5) as queries:
        tasks.dispatch_alerts()
    assert all(each["sql"].startswith("SELECT") for each in queries)


def test_a_hanging_route_delays_no_other_and_kill_9_loses_nothing(site, new_hook):
    hanging, failing, working = new_hook(), new_hook(), new_hook()
    hanging.gate.clear()
    failing.status = 500
    site.up(GPULEDGER_POLL_SECONDS="0.2")
    api = site.api("root", "admin")
    for name, url in (("a", f"{hanging.url}?rto=600"), ("b", failing.url), ("c", working.url)):
        api.post("/alert-routes", {"name": name, "url": url})
    a, b, *_ = api.add_node()
    api.report(api.submit("train", uuids=[a]), listing(b))
    until(lambda: hanging.bodies and working.bodies and api.get("/alert-routes/b")["error"])
    assert api.get("/alert-routes/a")["error"] is None  # it is still on its first try
    site.server.kill()
    first_log, failing.status = site.server.output, 200
    site.up(port=site.port)
    until(lambda: api.get("/alert-routes/b")["sent_at"])
    assert set(failing.titles) == {"critical: mismatch on n1"}
    assert api.get("/alert-routes/a")["waiting"] == 1
    assert "s3cret" not in first_log + site.server.output

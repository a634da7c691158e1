"""An operator stops a drifting allocation in a real Nomad, from its finding."""

import httpx
import pytest

from scheduling.acting import outbox
from scheduling.spec.handover.versions import PIN_FIX
from tests.api_client import Api, listing
from tests.dashboard.browser import act, offered, sign_in, text_of
from tests.nomad.mirrored import A, B
from tests.story.processes import until


@pytest.fixture
def wrong(cluster):
    """Nomad's allocation, which was pinned to A and is said to have B, and its finding."""
    [given] = cluster.run("train", ("ids", "set_contains", A), extra='namespace = "vision"')
    cluster.rig.set_status([given], "running")
    cluster.give(given, B)
    cluster.sync()
    [finding] = cluster.findings()
    return given, finding


@pytest.fixture
def mismatch(cluster):
    """Nomad's allocation, which has A and reports B, and its finding."""
    [given] = cluster.run("train", ("ids", "set_contains", A))
    cluster.rig.set_status([given], "running")
    cluster.allow("stop")
    cluster.sync()
    report(cluster, B)
    return given, cluster.findings()[0]


def report(cluster, uuid):
    cluster.api.report(cluster.api.get(f"/jobs/{cluster.live()[0]['job']}"), listing(uuid))


def desired_status(cluster, given):
    return cluster.rig.api("GET", f"/v1/allocation/{given.id}")["DesiredStatus"]


def outcome(cluster, action):
    outbox.send_due()
    return cluster.api.get(f"/scheduler-actions/{action['id']}")


def test_without_the_right_the_finding_gives_the_command(cluster, wrong):
    given, finding = wrong
    assert f"`nomad alloc stop -namespace=vision {given.id}`" in finding["next_step"]
    assert PIN_FIX in finding["next_step"]
    refusal = cluster.api.post(f"/findings/{finding['id']}/stop", status=409)
    assert "next step has the command" in str(refusal)
    page = sign_in("ops", "operator").get(f"/findings/{finding['id']}")
    assert "stop-allocation" not in offered(page)
    outbox.send_due()
    assert cluster.front.writes == []


def test_an_operator_stops_it_once_with_the_least_policy(cluster, wrong):
    (given, finding), _ = wrong, cluster.allow("stop")
    path = f"/findings/{finding['id']}"
    Api("dev", "submitter").post(f"{path}/stop", status=403)
    assert "same GPUs" in str(cluster.api.post(f"{path}/restart", status=409))
    action = cluster.api.post(f"{path}/stop", {"reason": "wrong card"})
    assert cluster.api.post(f"{path}/stop")["id"] == action["id"]
    done = outcome(cluster, action)
    assert (done["state"], done["reason"]) == ("done", "wrong card")
    assert cluster.front.writes == [f"POST /v1/allocation/{given.id}/stop"]
    until(lambda: desired_status(cluster, given) == "stop")


def test_the_findings_page_stops_it_and_shows_the_result(cluster, wrong):
    (given, finding), _ = wrong, cluster.allow("stop")
    operator, path = sign_in("ops", "operator"), f"/findings/{finding['id']}"
    assert {"stop-allocation", "restart-allocation"} & set(offered(operator.get(path))) == {
        "stop-allocation"
    }
    assert "Nomad is being asked" in text_of(act(operator, "stop-allocation", finding["id"]))
    outbox.send_due()
    assert f"Nomad is stopping allocation {given.id}" in text_of(operator.get(path))


def test_a_dry_run_records_it_and_sends_nothing(cluster, wrong):
    cluster.allow("stop", dry_run=True)
    action = cluster.api.post(f"/findings/{wrong[1]['id']}/stop")
    assert (outcome(cluster, action)["state"], cluster.front.writes) == ("dry_run", [])


def test_a_token_that_lacks_the_capability_is_named_and_it_goes_on_later(cluster, wrong, clock):
    cluster.api.call("PATCH", "/mirrors/prod", {"may": ["stop"]})
    action = cluster.api.post(f"/findings/{wrong[1]['id']}/stop")
    failed = outcome(cluster, action)
    assert (failed["state"], "alloc-lifecycle" in failed["result"]) == ("waiting", True)
    cluster.allow("stop")
    clock(seconds=31)
    assert outcome(cluster, action)["state"] == "done"


def test_a_stop_whose_answer_was_lost_spares_the_replacement(cluster, wrong, clock):
    (given, finding), _ = wrong, cluster.allow("stop")

    def lose_the_answer(request):
        if request.method == "POST":
            cluster.rig.wait(cluster.front.client.send(request).json()["EvalID"], "vision")
            return httpx.Response(502)
        return None

    cluster.front.answer = lose_the_answer
    action = cluster.api.post(f"/findings/{finding['id']}/stop")
    assert outcome(cluster, action)["state"] == "waiting"
    clock(seconds=31)
    assert outcome(cluster, action)["result"] == f"Allocation {given.id} has stopped in Nomad."
    assert len(cluster.front.writes) == 1


def test_a_restart_that_outlasts_its_request_is_not_sent_again(cluster, mismatch, clock):
    given, finding = mismatch

    def show_the_restart(path, content):
        if cluster.front.writes and path.startswith("/v1/allocation/"):
            content["TaskStates"]["main"]["Events"] = [{"Type": "Restart Signaled", "Time": 1}]

    cluster.front.answer = lambda request: httpx.Response(504) if request.method == "POST" else None
    cluster.front.edit = show_the_restart
    action = cluster.api.post(f"/findings/{finding['id']}/restart")
    assert outcome(cluster, action)["state"] == "waiting"
    clock(seconds=31)
    assert "has begun to restart" in outcome(cluster, action)["result"]
    assert cluster.front.writes == [f"POST /v1/client/allocation/{given.id}/restart"]


def test_one_that_has_ended_meanwhile_is_not_restarted(cluster, mismatch):
    action = cluster.api.post(f"/findings/{mismatch[1]['id']}/restart")
    cluster.rig.set_status([mismatch[0]], "complete")
    assert (outcome(cluster, action)["state"], cluster.front.writes) == ("refused", [])


def test_an_allocation_that_nomad_has_on_another_node_is_left_running(cluster, mismatch):
    cluster.front.edit = lambda path, content: content.update(NodeID="another")
    action = cluster.api.post(f"/findings/{mismatch[1]['id']}/stop")
    assert (outcome(cluster, action)["state"], cluster.front.writes) == ("refused", [])


def test_one_that_was_mended_meanwhile_is_left_running(cluster, mismatch):
    action = cluster.api.post(f"/findings/{mismatch[1]['id']}/stop")
    report(cluster, A)
    assert (outcome(cluster, action)["state"], cluster.front.writes) == ("superseded", [])

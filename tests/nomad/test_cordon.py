"""A bad card leaves service in a real Nomad, whose token has the least policy for that."""

import json
import shlex
import subprocess

import httpx
import pytest

from gpuledger.integrations.nomad import eligibility
from scheduling.acting import outbox
from tests.acting.fleet import fault
from tests.api_client import node
from tests.nomad.clients import node_id
from tests.nomad.mirrored import LEAST_POLICY, A, B, gpu_job, least_policy
from tests.nomad.server import nomad_binary

N1 = f"/v1/node/{node_id('n1')}"


class Killed(BaseException):
    """Nothing in the worker handles it, as with a real kill."""


@pytest.fixture
def prod(cluster):
    cluster.allow("cordon")
    cluster.sync()
    return cluster


def settled(cluster):
    """Whether n1 is eligible in Nomad once the worker has caught up, and what the ledger says."""
    cluster.sync()
    outbox.send_due()
    removal = cluster.api.get("/nodes/n1")["removal"]
    is_eligible = cluster.rig.api("GET", N1)["SchedulingEligibility"] == "eligible"
    return is_eligible, removal and removal["state"]


def drain(cluster, spec, **fields):
    cluster.rig.api("POST", f"{N1}/drain", {"DrainSpec": spec, **fields})


def reboot(cluster):
    """It adds an event to the few that Nomad keeps."""
    cluster.rig.set_node_status("n1", "down")
    cluster.rig.set_node_status("n1", "ready")


def run_by_hand(cluster, command):
    variables = {"NOMAD_ADDR": cluster.rig.url, "NOMAD_TOKEN": cluster.rig.token}
    program, *arguments = shlex.split(command)
    assert program == "nomad"
    subprocess.run([nomad_binary(), *arguments], env=variables, check=True, capture_output=True)


def test_a_faulty_card_gets_no_new_work_until_its_fault_is_cleared(prod):
    [running] = prod.run("running")
    fault(A)
    assert settled(prod) == (False, "out")
    assert prod.rig.plan(prod.rig.parse(gpu_job("new")))
    assert prod.rig.api("GET", f"/v1/allocation/{running.id}")["DesiredStatus"] == "run"
    prod.api.post(f"/gpus/{A}/clear-fault")
    assert settled(prod) == (True, None)
    assert not prod.rig.plan(prod.rig.parse(gpu_job("new")))
    assert prod.front.writes == [f"POST {N1}/eligibility"] * 2
    done = [(e["kind"], e["state"], e["result"]) for e in prod.api.items("/scheduler-actions")]
    assert sorted(done) == [
        ("give_back", "done", "n1 is eligible in Nomad."),
        ("take_out", "done", "gpuledger made n1 ineligible in Nomad."),
    ]


def test_without_the_right_only_gets_are_sent_and_the_findings_command_works(cluster):
    cluster.sync()
    fault(A)
    assert (settled(cluster), cluster.front.writes) == ((True, "not_allowed"), [])
    [finding] = cluster.findings()
    run_by_hand(cluster, finding["next_step"].split("`")[-2])
    cluster.allow("cordon")
    assert settled(cluster) == (False, "theirs")


def test_a_dry_run_sends_only_gets_until_it_is_turned_off(prod):
    prod.allow("cordon", dry_run=True)
    prod.api.post(f"/gpus/{A}/cordon")
    assert (settled(prod), prod.front.writes) == ((True, "dry_run"), [])
    prod.allow("cordon", dry_run=False)
    assert settled(prod) == (False, "out")


def test_the_cap_is_a_tenth_of_the_nodes_and_can_be_raised(prod):
    nodes = [node(f"m{at}", gpus=1) for at in range(19)]
    prod.rig.add_nodes(nodes)
    prod.sync()

    def ineligible():
        outbox.send_due()
        return sum(
            e["SchedulingEligibility"] != "eligible" for e in prod.rig.api("GET", "/v1/nodes")
        )

    for each in nodes[:5]:
        fault(each["gpus"][0]["uuid"])
    assert ineligible() == 2
    prod.allow("cordon", max_removals=4)
    assert ineligible() == 4


def test_a_card_that_nomad_itself_finds_unhealthy_leaves_its_node_eligible(prod):
    sick = node("n1")
    sick["gpus"][0]["healthy"] = False
    prod.rig.add_nodes([sick])
    assert settled(prod) == (True, None)
    assert prod.api.get(f"/gpus/{A}")["fault"]


def test_a_node_that_a_person_made_ineligible_first_stays_so(prod):
    prod.rig.set_eligible("n1", False)
    fault(A)
    assert settled(prod) == (False, "theirs")
    prod.api.post(f"/gpus/{A}/clear-fault")
    assert (settled(prod), prod.front.writes) == ((False, None), [])


def test_a_person_who_gets_in_between_our_read_and_our_write_keeps_the_node(prod):
    def get_in_first(request):
        if request.method == "POST":
            prod.rig.set_eligible("n1", False)

    prod.front.answer = get_in_first
    prod.api.post("/nodes/n1/cordon")
    assert settled(prod) == (False, "theirs")
    prod.api.post("/nodes/n1/uncordon")
    assert settled(prod) == (False, None)


@pytest.mark.parametrize("how", ["drain", "toggle"])
def test_a_node_that_a_person_took_over_unseen_is_not_returned(prod, how):
    prod.api.post("/nodes/n1/cordon")
    assert settled(prod) == (False, "out")
    if how == "drain":
        drain(prod, {"Deadline": -1})
    else:
        prod.rig.set_eligible("n1", True)
        prod.rig.set_eligible("n1", False)
    prod.api.post("/nodes/n1/uncordon")
    outbox.send_due()
    assert (settled(prod), len(prod.front.writes)) == ((False, None), 1)


def test_the_end_of_a_persons_drain_does_not_put_a_bad_card_back(prod):
    fault(A)
    settled(prod)
    drain(prod, {"Deadline": -1})
    assert settled(prod) == (False, "theirs")
    drain(prod, None, MarkEligible=True)
    assert settled(prod) == (False, "out")


def test_a_person_who_puts_a_node_back_is_not_fought_until_another_card_fails(prod):
    fault(A)
    settled(prod)
    prod.rig.set_eligible("n1", True)
    assert settled(prod) == settled(prod) == (True, "put_back")
    fault(B)
    assert settled(prod) == (False, "out")


def test_a_node_stays_ours_through_reboots_and_is_taken_out_again_after_a_purge(prod):
    fault(A)
    settled(prod)
    for _ in range(eligibility.EVENTS_KEPT):
        reboot(prod)
        assert settled(prod) == (False, "out")
    prod.rig.purge_node("n1")
    prod.add_node()
    assert settled(prod) == (False, "out")
    prod.api.post(f"/gpus/{A}/clear-fault")
    assert settled(prod) == (True, None)


def test_a_node_is_left_out_if_nomad_has_dropped_events_that_we_never_saw(prod):
    prod.api.post("/nodes/n1/cordon")
    settled(prod)
    drain(prod, {"Deadline": -1})
    drain(prod, None)
    for _ in range(eligibility.EVENTS_KEPT):
        reboot(prod)
    assert "Drain" not in json.dumps(prod.rig.api("GET", N1)["Events"])
    prod.api.post("/nodes/n1/uncordon")
    assert settled(prod) == (False, None)


def test_a_token_that_may_not_write_is_shown_and_heals(prod, clock):
    prod.rig.set_policy(prod.policy, LEAST_POLICY)
    fault(A)
    assert settled(prod) == (True, "failing")
    [finding] = prod.findings()
    assert (finding["severity"], "write" in finding["next_step"]) == ("critical", True)
    prod.rig.set_policy(prod.policy, least_policy("cordon"))
    clock(seconds=31)
    assert settled(prod) == (False, "out")
    assert [each["severity"] for each in prod.findings()] == ["warning"]


def test_an_outage_is_outlasted(prod, clock):
    prod.front.answer = lambda request: httpx.Response(500, text="No cluster leader")
    prod.api.post("/nodes/n1/cordon")
    outbox.send_due()
    assert "No cluster leader" in prod.api.get("/nodes/n1")["removal"]["text"]
    prod.front.answer = None
    clock(seconds=31)
    assert settled(prod) == (False, "out")


def test_a_change_whose_answer_was_lost_is_still_ours(prod):
    def lose_the_answer(request):
        if request.method == "GET":
            return None
        prod.front.answer = None
        prod.front.client.send(request)
        return httpx.Response(502)

    prod.front.answer = lose_the_answer
    prod.api.post("/nodes/n1/cordon")
    assert settled(prod) == (False, "out")
    prod.api.post("/nodes/n1/uncordon")
    assert settled(prod) == (True, None)


@pytest.mark.parametrize("was_sent", [True, False])
def test_a_worker_that_is_killed_as_it_sends_is_taken_over(prod, clock, monkeypatch, was_sent):
    def die(*arguments, send=eligibility._set):
        if was_sent:
            send(*arguments)
        raise Killed

    prod.api.post("/nodes/n1/cordon")
    with monkeypatch.context() as patch:
        patch.setattr(eligibility, "_set", die)
        with pytest.raises(Killed):
            outbox.send_due()
    clock(seconds=outbox.CLAIM.total_seconds())
    assert (settled(prod), len(prod.front.writes)) == ((False, "out"), 1)
    prod.api.post("/nodes/n1/uncordon")
    assert settled(prod) == (True, None)


def test_a_node_that_is_retired_with_its_bad_card_stays_ineligible(prod):
    fault(A)
    settled(prod)
    prod.api.delete("/nodes/n1")
    outbox.send_due()
    assert prod.rig.api("GET", N1)["SchedulingEligibility"] == "ineligible"
    assert not settled(prod)[0]


def test_a_mirror_that_has_a_node_out_is_removed_only_by_force(prod):
    prod.api.post("/nodes/n1/cordon")
    settled(prod)
    refusal = prod.api.delete("/mirrors/prod", status=409)["detail"]
    prod.api.delete("/mirrors/prod?force=true")
    assert "removal.abandoned" in {each["kind"] for each in prod.api.export("events.jsonl")}
    run_by_hand(prod, refusal.split("`")[1])
    assert prod.rig.api("GET", N1)["SchedulingEligibility"] == "eligible"

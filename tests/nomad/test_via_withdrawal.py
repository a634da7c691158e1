"""Nomad stays the authority on its cards, and nodes and cards die."""

from dataclasses import replace

import pytest

from gpuledger.integrations.nomad.handover import outbox
from tests.api_client import gpus_of, node
from tests.nomad.handed import endings, is_registration, live, states
from tests.nomad.mirrored import A, B, gpu_job
from tests.nomad_jobs import nomad_job
from tests.polled import PolledNode


def with_port(text):
    return text.replace("count = 1", 'network {\nport "http" { static = 8080 }\n}', 1)


def take(handed, *uuids):
    """Nomad gives these cards to a job of its own."""
    rule = ("ids", "set_contains", ",".join(uuids))
    return handed.cluster.run("theirs", rule, gpus=len(uuids))


def test_a_card_that_is_given_away_before_sending_is_not_sent(handed):
    job = handed.submit()
    [first] = gpus_of(job)
    take(handed, first)
    job = handed.sync(job)
    assert (endings(job), handed.registrations()) == (["withdrawn"], [])
    assert f"{first} is given to another job by Nomad" in job["handovers"][0]["summary"]
    [theirs] = handed.in_nomad(handed.sync(job))
    assert theirs.uuids == live(job)[0]["gpus"] != [first]
    assert (handed.most_holders(), handed.cluster.findings()) == (1, [])


@pytest.mark.parametrize("type", ["service", "batch"])
def test_a_card_that_is_given_away_as_we_send_costs_only_its_instance(handed, type):
    job = handed.submit(count=2, type=type)
    lost, kept = (each["gpus"] for each in job["allocations"])

    def race(request):
        if is_registration(request) and lost[0] in request.content.decode():
            handed.front.answer = None
            take(handed, *lost)

    handed.front.answer = race
    handed.sync()
    [sibling] = handed.in_nomad(job)
    assert (sibling.uuids, endings(handed.sync(job))) == (kept, ["withdrawn"])
    handed.sync()
    handed.rig.stop("theirs")
    job = handed.sync(job)
    assert sorted(e.uuids for e in handed.in_nomad(job)) == sorted(e["gpus"] for e in live(job))
    assert sibling in handed.in_nomad(job)
    assert (len(handed.ever_placed(job)), handed.most_holders()) == (2, 1)


def test_what_nomad_does_not_place_in_time_goes_to_another_node(handed, clock):
    handed.rig.run(with_port(gpu_job("theirs", gpus=0)))
    handed.sync()
    job = handed.sync(handed.api.post("/jobs?via=prod", with_port(nomad_job("train"))))
    handed.cluster.add_node("n2")
    assert states(handed.sync(job)) == ["placing"]
    clock(minutes=11)
    handed.sync(job)
    job = handed.sync(job)
    assert "did not place it in time" in job["handovers"][0]["summary"]
    assert "port collision" in job["handovers"][0]["summary"]
    assert handed.nomad_job(job, 0)["Stop"]
    assert [each.node for each in handed.in_nomad(job)] == ["n2"]


def test_a_service_whose_node_dies_is_placed_anew_and_not_there_again(handed):
    job = handed.running()
    handed.cluster.add_node("n2")
    handed.rig.set_node_status("n1", "down")
    handed.sync()
    handed.sync()
    handed.rig.set_node_status("n1", "ready")
    job = handed.sync(job)
    assert (endings(job), [each.node for each in handed.in_nomad(job)]) == (["withdrawn"], ["n2"])


def test_a_batch_job_whose_node_dies_fails_and_is_not_run_again(handed):
    job = handed.running(type="batch")
    handed.rig.set_node_status("n1", "down")
    handed.sync()
    handed.rig.set_node_status("n1", "ready")
    job = handed.sync(job)
    assert (job["state"], endings(job), len(handed.ever_placed(job))) == ("failed", ["lost"], 1)


def test_a_service_whose_card_dies_is_placed_again_only_once_it_has_ended(handed):
    job = handed.running(pin=[A, B])
    [dying] = gpus_of(job)
    sick = node("n1")
    next(each for each in sick["gpus"] if each["uuid"] == dying)["healthy"] = False
    handed.rig.add_nodes([sick])
    handed.sync()
    job = handed.sync(job)
    assert (states(job), len(job["allocations"])) == (["stopping"], 1)
    handed.let_stop(job)
    handed.sync()
    assert outbox.due_mirrors() == ["prod"]
    [theirs] = handed.in_nomad(handed.sync(job))
    assert {*theirs.uuids, dying} == {A, B}


def test_a_service_that_fails_just_before_its_card_is_seen_to_die_is_placed_anew(handed):
    polled = PolledNode("n2", gpus=2)
    handed.cluster.add_node("n2", gpus=2)
    handed.sync()
    job = handed.running(pin=polled.uuids)
    handed.report(job, "failed")
    assert states(handed.sync(job)) == ["stopping"]
    polled.gpus = [replace(e, fault="lost") if e.uuid in gpus_of(job) else e for e in polled.gpus]
    polled.poll()
    job = handed.sync(job)
    assert (job["state"], endings(job), len(live(job))) == ("placed", ["withdrawn"], 1)


def test_a_job_that_is_all_at_once_is_withdrawn_whole(handed):
    job = handed.submit(count=4, extra="all_at_once = true")
    take(handed, A)
    job = handed.sync(job)
    assert (job["state"], endings(job), handed.registrations()) == ("queued", ["withdrawn"] * 4, [])


def test_a_job_is_not_sent_to_evict_another(handed):
    path = "/v1/operator/scheduler/configuration"
    usual = handed.rig.api("GET", path)["SchedulerConfig"]
    handed.rig.run(with_port(gpu_job("theirs", gpus=0, extra="priority = 10")))
    handed.rig.api("POST", path, usual | {"PreemptionConfig": {"ServiceSchedulerEnabled": True}})
    try:
        job = handed.sync(handed.api.post("/jobs?via=prod", with_port(nomad_job("train"))))
    finally:
        handed.rig.api("POST", path, usual)
    assert ("would evict" in job["handovers"][0]["error"], handed.registrations()) == (True, [])

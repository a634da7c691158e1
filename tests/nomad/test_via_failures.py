"""Crashes, lost answers, outages and revoked rights neither lose a job nor run it twice."""

import json
from contextlib import suppress
from itertools import count

import httpx
import pytest

from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.handover import departures
from tests.nomad.handed import endings, is_registration, is_start, live, states
from tests.nomad.mirrored import LEAST_POLICY, gpu_job
from tests.nomad.server import NomadError
from tests.story.processes import until


class Crash(BaseException):
    pass


def crashes(handed, monkeypatch, step):
    """Syncs, and dies just before or after one of its requests about a job, if it has so many."""
    steps = count()

    def dying(call, path_at):
        def send(client, *arguments, **query):
            counts = arguments[path_at].startswith("/v1/job")
            if counts and next(steps) == step:
                raise Crash
            response = call(client, *arguments, **query)
            if counts and next(steps) == step:
                raise Crash
            return response

        return send

    with monkeypatch.context() as patch:
        patch.setattr(Client, "get", dying(Client.get, 0))
        patch.setattr(Client, "write", dying(Client.write, 2))
        try:
            handed.sync()
        except Crash:
            return True
    return False


def sends(request, is_meant):
    return is_registration(request) and is_meant(json.loads(request.content))


def lose_answers(handed, is_meant):
    """Nomad gets those registrations, and its answers to them are lost."""
    handed.front.answer = lambda request: (
        sends(request, is_meant) and handed.front.client.send(request) and httpx.Response(504)
    )


def test_a_crash_at_any_step_of_sending_runs_the_job_once(handed, monkeypatch):
    # Around the plan, the registration and the start, and after the reads that follow those two.
    for step in 1, 2, 3, 5, 6, 7, 13:
        job = handed.submit(f"job-{step}", type="batch")
        assert crashes(handed, monkeypatch, step)
        handed.report(handed.sync(job), "complete")
        assert (handed.sync(job)["state"], len(handed.ever_placed(job))) == ("complete", 1)
    assert len(handed.api.items("/allocations")) == len(handed.starts()) == 7


def test_a_crash_at_any_step_of_stopping_still_stops_the_job(handed, monkeypatch):
    for step in 5, 6, 7, 13:  # after the reads, around the stop, and after the reads that follow
        job = handed.api.stop(handed.running(f"job-{step}"))
        assert crashes(handed, monkeypatch, step)
        assert len(live(handed.sync(job))) == len(handed.let_stop(job)) == 1
        assert (endings(handed.sync(job)), len(handed.ever_placed(job))) == (["stopped"], 1)


def test_a_job_that_finishes_while_its_answer_is_lost_is_not_sent_again(handed):
    lose_answers(handed, is_start)
    job = handed.sync(handed.submit(type="batch"))
    assert "504" in job["handovers"][0]["error"]
    handed.settle()
    handed.report(job, "complete")
    job = handed.sync(job)
    assert (job["state"], job["handovers"][0]["error"]) == ("complete", None)
    assert (len(handed.starts()), len(handed.api.items("/allocations"))) == (1, 1)


def test_a_registration_that_arrives_after_the_stop_is_stopped(handed):
    handed.front.answer = lambda request: is_registration(request) and httpx.Response(504)
    job = handed.api.stop(handed.sync(handed.submit()))
    handed.front.answer = None
    assert states(handed.sync(job)) == ["stopping"]
    handed.rig.api("POST", "/v1/jobs", handed.registrations()[0])
    handed.sync()
    assert (endings(handed.sync(job)), handed.ever_placed(job)) == (["stopped"], [])
    assert handed.nomad_job(job)["Stop"]


def test_a_start_that_arrives_after_the_stop_starts_nothing(handed):
    handed.front.answer = lambda each: sends(each, is_start) and httpx.Response(504)
    job = handed.api.stop(handed.sync(handed.submit()))
    handed.sync()
    assert endings(handed.sync(job)) == ["stopped"]
    with pytest.raises(NomadError, match="Enforcing job modify index"):
        handed.rig.api("POST", "/v1/jobs", handed.starts()[0])


def test_a_job_that_has_our_id_and_is_not_ours_is_left_alone(handed):
    job = handed.submit()
    id = job["handovers"][0]["nomad_job"]
    handed.rig.run(gpu_job(id, gpus=0))
    before = handed.nomad_job(job, 0)["JobModifyIndex"]
    handed.sync()
    job = handed.sync(job)
    assert (endings(job), states(job)) == (["withdrawn"], ["ended", "placing"])
    assert handed.nomad_job(job, 0)["JobModifyIndex"] == before


def test_an_outage_is_shown_and_heals(handed):
    running, unsent = handed.running(), handed.submit("next")
    handed.front.answer = lambda request: httpx.Response(502)
    handed.cluster.sync(status=409)
    for job in map(handed.api.job, (running, unsent)):
        assert ("502" in job["handovers"][0]["error"], len(live(job))) == (True, 1)
    assert handed.cluster.findings() == []
    handed.front.answer = None
    for job in map(handed.sync, (running, unsent)):
        assert (job["handovers"][0]["error"], len(handed.in_nomad(job))) == (None, 1)


@pytest.mark.parametrize("what", ["policy", "right"])
def test_a_stop_waits_for_a_revoked_right_and_gives_the_command(handed, what):
    job = handed.api.stop(handed.running())
    if what == "policy":
        handed.rig.set_policy(handed.cluster.policy, LEAST_POLICY)
    else:
        handed.api.call("PATCH", "/mirrors/prod", {"may": []})
    [handover] = handed.sync(job)["handovers"]
    assert f"`nomad job stop -namespace=default {handover['nomad_job']}`" in handover["error"]
    assert not handed.nomad_job(job)["Stop"]
    handed.cluster.allow("place")
    assert handed.sync(job)["handovers"][0]["error"] is None
    assert handed.nomad_job(job)["Stop"]


def test_a_job_that_the_mirror_no_longer_allows_fails_unsent(handed):
    job = handed.submit()
    handed.cluster.allow("place", drivers=["podman"])
    job = handed.sync(job)
    assert (job["state"], live(job), handed.registrations()) == ("failed", [], [])
    assert "does not allow the driver" in job["handovers"][0]["summary"]


def test_a_batch_job_that_runs_and_is_erased_while_its_answer_is_lost_is_not_run_again(handed):
    lose_answers(handed, is_start)
    job = handed.sync(handed.submit(type="batch"))
    handed.front.answer = None
    handed.settle()
    handed.report(job, "complete")
    handed.collect_garbage(jobs_left=0)
    job = handed.sync(job)
    assert (job["state"], endings(job), len(handed.starts())) == ("failed", ["lost"], 1)
    for late in handed.registrations():  # as if a proxy sent each again
        with suppress(NomadError):
            handed.rig.api("POST", "/v1/jobs", late)
        handed.settle()
        assert handed.in_nomad(job) == []
    handed.rig.stop(job["handovers"][0]["nomad_job"])


def test_a_batch_job_whose_start_does_not_arrive_outlives_nomads_garbage_collection(handed):
    handed.front.answer = lambda each: sends(each, is_start) and httpx.Response(504)
    job = handed.sync(handed.submit(type="batch"))
    handed.front.answer = None
    handed.rig.set_status(handed.cluster.run("other", type="batch"), "complete")
    handed.collect_garbage(jobs_left=1)
    assert handed.in_nomad(job) == []
    handed.report(handed.sync(job), "complete")
    assert (handed.sync(job)["state"], len(handed.ever_placed(job))) == ("complete", 1)


def test_an_instance_that_nomad_has_forgotten_does_not_stop_the_others(handed):
    job = handed.running(type="batch", count=2)
    first, second = handed.in_nomad(job)
    handed.rig.set_status([first], "complete")
    handed.collect_garbage(jobs_left=1)
    job = handed.sync(job)
    assert (job["state"], endings(job), handed.in_nomad(job)) == ("placed", ["lost"], [second])


def test_a_proxys_404_ends_nothing(handed):
    job = handed.sync(handed.submit())
    handed.report(job, "running")
    handed.front.answer = lambda each: "/v1/job/" in each.url.path and httpx.Response(404)
    assert "404" in handed.sync(job)["handovers"][0]["error"]
    handed.front.answer = None
    assert states(handed.sync(job)) == ["running"]


def test_a_job_whose_token_is_refused_gives_its_cards_back_and_waits(handed, clock, monkeypatch):
    monkeypatch.setattr(departures, "MAX_REFUSALS", 1)
    job = handed.submit()
    handed.rig.set_policy(handed.cluster.policy, LEAST_POLICY)
    assert "submit-job" in handed.sync(job)["handovers"][0]["error"]
    clock(minutes=11)
    job = handed.sync(job)
    assert (endings(job), "submit-job" in job["handovers"][0]["summary"]) == (["withdrawn"], True)
    handed.cluster.allow("place")
    assert states(handed.sync(job)) == ["ended", "placing"]


def test_a_job_that_nomad_keeps_refusing_fails_and_lets_the_next_one_run(
    handed, clock, monkeypatch
):
    monkeypatch.setattr(departures, "MAX_REFUSALS", 2)
    job, waiting = handed.submit("refused", gpus=4), handed.submit("next")
    refusal = httpx.Response(500, text="used task driver is not allowed")
    handed.front.answer = lambda each: "gpuledger-refused" in each.url.path and refusal
    for _ in range(2):
        assert refusal.text in handed.sync(job)["handovers"][-1]["error"]
        clock(minutes=21)
        job = handed.sync(job)
    assert (job["state"], endings(job)) == ("failed", ["withdrawn", "lost"])
    assert f"{refusal.text}. That was try 2 of 2." in job["handovers"][-1]["summary"]
    assert states(handed.sync(waiting)) == ["placing"]


def test_a_new_url_must_lead_to_the_cluster_that_has_our_jobs(handed):
    def move_to(url, token=handed.cluster.token):
        handed.api.call("PATCH", "/mirrors/prod", {"url": url, "token": token})

    job = handed.running()
    handed.cluster.add_node("n2")
    handed.sync()
    handed.front.answer = lambda each: httpx.Response(200, json=[], headers={"X-Nomad-Index": "1"})
    move_to(handed.front.url + "/other")
    assert "which may still run: train." in handed.cluster.sync(status=409)["detail"]
    job = handed.api.job(job)
    assert (states(job), "Change the URL" in job["handovers"][0]["error"]) == (["running"], True)

    move_to(handed.rig.url)
    assert [(e["state"], e["error"]) for e in handed.sync(job)["handovers"]] == [("running", None)]

    handed.front.answer = None
    handed.rig.stop(job["handovers"][0]["nomad_job"])
    until(lambda: handed.rig.api("PUT", "/v1/system/gc") or not handed.ever_placed(job))
    handed.rig.purge_node("n1")
    move_to(handed.front.url)
    assert live(handed.sync(job)) == []


def test_a_stop_in_nomad_that_comes_between_two_reads_is_a_stop(handed):
    job = handed.sync(handed.submit())
    handed.report(job, "running")

    def stop(request):
        if request.url.path.endswith("/evaluations"):
            handed.front.answer = None
            handed.rig.api("DELETE", request.url.path.removesuffix("/evaluations"))
            handed.settle()

    handed.front.answer = stop
    assert handed.sync(job)["state"] == "stopped"

"""Crashes, lost answers, outages and revoked rights neither lose a job nor run it twice."""

from itertools import count

import httpx
import pytest

from gpuledger.integrations.nomad.client import Client
from tests.nomad.handed import endings, is_registration, live, states
from tests.nomad.mirrored import LEAST_POLICY, gpu_job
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


def test_a_crash_at_any_step_of_sending_runs_the_job_once(handed, monkeypatch):
    for step in range(10):  # a plan, a registration and three reads
        job = handed.submit(f"job-{step}", type="batch")
        assert crashes(handed, monkeypatch, step)
        handed.report(handed.sync(job), "complete")
        assert (handed.sync(job)["state"], len(handed.ever_placed(job))) == ("complete", 1)
    assert len(handed.api.items("/allocations")) == len(handed.registrations()) == 10


def test_a_crash_at_any_step_of_stopping_still_stops_the_job(handed, monkeypatch):
    for step in 5, 6, 7, 13:  # after the reads, around the stop, and after the reads that follow
        job = handed.api.stop(handed.running(f"job-{step}"))
        assert crashes(handed, monkeypatch, step)
        assert len(live(handed.sync(job))) == len(handed.let_stop(job)) == 1
        assert (endings(handed.sync(job)), len(handed.ever_placed(job))) == (["stopped"], 1)


def test_a_job_that_finishes_while_its_answer_is_lost_is_not_sent_again(handed):
    def lose(request):
        return (
            is_registration(request) and handed.front.client.send(request) and httpx.Response(504)
        )

    handed.front.answer = lose
    job = handed.sync(handed.submit(type="batch"))
    assert "504" in job["handovers"][0]["error"]
    handed.settle()
    handed.report(job, "complete")
    job = handed.sync(job)
    assert (job["state"], job["handovers"][0]["error"]) == ("complete", None)
    assert (len(handed.registrations()), len(handed.api.items("/allocations"))) == (1, 1)


def test_a_registration_that_arrives_after_the_stop_is_stopped(handed):
    handed.front.answer = lambda request: is_registration(request) and httpx.Response(504)
    job = handed.api.stop(handed.sync(handed.submit()))
    handed.front.answer = None
    assert states(handed.sync(job)) == ["stopping"]
    handed.rig.api("POST", "/v1/jobs", handed.registrations()[0])
    handed.sync()
    handed.let_stop(job)
    assert (endings(handed.sync(job)), handed.in_nomad(job)) == (["stopped"], [])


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


def test_a_batch_job_that_nomad_may_have_run_and_forgotten_is_not_sent_again(handed, clock):
    handed.front.answer = lambda request: is_registration(request) and httpx.Response(504)
    job = handed.sync(handed.submit(type="batch"))
    handed.front.answer = None
    clock(hours=5)
    job = handed.sync(job)
    assert (job["state"], live(job), len(handed.registrations())) == ("failed", [], 1)


def test_an_instance_that_nomad_has_forgotten_does_not_stop_the_others(handed):
    job = handed.running(type="batch", count=2)
    first, second = handed.in_nomad(job)
    handed.rig.set_status([first], "complete")

    def is_collected():
        handed.rig.api("PUT", "/v1/system/gc")
        return len(handed.rig.api("GET", "/v1/jobs")) == 1

    until(is_collected)
    job = handed.sync(job)
    assert (job["state"], endings(job), handed.in_nomad(job)) == ("placed", ["lost"], [second])


def test_a_proxys_404_ends_nothing(handed):
    job = handed.sync(handed.submit())
    handed.report(job, "running")
    handed.front.answer = lambda each: "/v1/job/" in each.url.path and httpx.Response(404)
    assert "404" in handed.sync(job)["handovers"][0]["error"]
    handed.front.answer = None
    assert states(handed.sync(job)) == ["running"]


def test_a_job_that_nomad_will_not_take_gives_its_cards_back(handed, clock):
    job = handed.submit()
    handed.rig.set_policy(handed.cluster.policy, LEAST_POLICY)
    assert "submit-job" in handed.sync(job)["handovers"][0]["error"]
    clock(minutes=11)
    job = handed.sync(job)
    assert (endings(job), "submit-job" in job["handovers"][0]["summary"]) == (["withdrawn"], True)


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

"""A job that is handed over, from its submission to its end."""

import pytest

from scheduling.tasks import enforce_deadlines
from tests.api_client import gpus_of
from tests.nomad.handed import endings, live, states
from tests.nomad.mirrored import A, B, C, D
from tests.nomad_jobs import nomad_job


def test_nomad_runs_it_on_our_cards_as_one_record(handed):
    job = handed.submit(gpus=2, pin=[B, D])
    assert (job["via"], gpus_of(job), states(job)) == ("prod", sorted([B, D]), ["sending"])
    assert states(handed.sync(job)) == ["placing"]
    [theirs] = handed.in_nomad(job)
    assert theirs.uuids == sorted([B, D])
    indexes = [each["JobModifyIndex"] for each in handed.registrations() if each["EnforceIndex"]]
    assert indexes == [0, handed.nomad_job(job)["CreateIndex"]]

    handed.report(job, "running")
    assert states(handed.sync(job)) == ["running"]
    assert [each["id"] for each in handed.api.items("/allocations")] == [live(job)[0]["id"]]
    assert [each["id"] for each in handed.api.items("/jobs")] == [job["id"]]
    assert (len(handed.registrations()), handed.cluster.findings()) == (2, [])


def test_each_instance_of_a_service_is_a_group_of_one_job(handed):
    job = handed.running(count=3)
    assert [each["Count"] for each in handed.nomad_job(job)["TaskGroups"]] == [1, 1, 1]
    ours = sorted(each["gpus"] for each in job["allocations"])
    assert sorted(each.uuids for each in handed.in_nomad(job)) == ours


def test_nomad_reruns_a_finished_batch_group_when_another_is_taken_out(handed):
    """That is why each instance of a batch job is a job of its own."""
    job = handed.rig.parse(nomad_job("theirs", type="batch"))
    job["TaskGroups"] = [job["TaskGroups"][0] | {"Name": name} for name in ("done", "unwanted")]
    done, _ = handed.rig.run(job).allocations
    handed.rig.set_status([done], "complete")
    del job["TaskGroups"][1]
    assert "done" in [each.group for each in handed.rig.run(job).allocations]


def test_instances_that_wait_follow_as_cards_come_free(handed):
    job = handed.running(type="batch", gpus=2, count=3)
    first, _ = handed.in_nomad(job)
    handed.rig.set_status([first], "complete")
    handed.sync()
    handed.sync()
    assert first.uuids in [each.uuids for each in handed.in_nomad(job)]
    handed.report(job, "complete")
    job = handed.sync(job)
    assert (job["state"], [each["exit_code"] for each in job["allocations"]]) == (
        "complete",
        [0] * 3,
    )
    assert (len(handed.ever_placed(job)), states(job)) == (3, ["ended"] * 3)
    assert not handed.nomad_job(job)["Stop"]
    assert len(handed.api.items("/allocations")) == 3


@pytest.mark.parametrize("type", ["batch", "service"])
def test_work_that_fails_by_itself_fails_its_job(handed, type):
    job = handed.running(type=type)
    handed.report(job, "failed")
    job = handed.sync(job)
    assert (job["state"], job["allocations"][0]["exit_code"]) == ("failed", 1)
    assert len(handed.ever_placed(job)) == 1


def test_stopping_here_stops_it_in_nomad_and_frees_the_cards_once_it_has_ended(handed):
    job = handed.running(gpus=4)
    after = handed.submit("after")
    assert states(handed.api.stop(job)) == ["stopping"]
    job = handed.sync(job)
    assert handed.nomad_job(job)["Stop"]
    assert handed.registrations()[-1]["EnforceIndex"]
    assert (len(live(job)), handed.api.job(after)["state"]) == (1, "queued")

    handed.let_stop(job)
    job = handed.sync(job)
    assert (job["state"], endings(job), states(job)) == ("stopped", ["stopped"], ["ended"])
    assert handed.api.job(after)["state"] == "placed"


def test_a_job_that_is_stopped_before_it_is_sent_never_reaches_nomad(handed):
    job = handed.api.stop(handed.submit())
    assert (live(job), states(job)) == ([], ["ended"])
    handed.sync()
    assert handed.registrations() == []


@pytest.mark.parametrize(("purge", "listed"), [("false", 2), ("true", 1)])
def test_stopping_any_of_it_in_nomad_stops_all_of_it(handed, purge, listed):
    job = handed.running(type="batch", gpus=2, count=3)
    handed.rig.api("DELETE", f"/v1/job/{job['handovers'][0]['nomad_job']}", purge=purge)
    handed.sync()
    job = handed.sync(job)
    assert (job["state"], len(live(job))) == ("stopped", listed)
    assert len(handed.let_stop(job)) == listed
    job = handed.sync(job)
    assert (endings(job), len(handed.ever_placed(job))) == (["stopped"] * 2, listed)


def test_a_time_limit_stops_it_in_nomad(handed, clock):
    job = handed.running(query="&time_limit=2h&start_within=30m")
    clock(hours=1)
    enforce_deadlines()
    assert handed.api.job(job)["state"] == "placed"
    clock(hours=1)
    enforce_deadlines()
    assert handed.sync(job)["state"] == "failed"
    assert handed.nomad_job(job)["Stop"]


def test_a_forced_release_stops_it_and_keeps_its_cards_off_offer_meanwhile(handed):
    job = handed.running(gpus=4)
    handed.api.post(f"/allocations/{live(job)[0]['id']}/release", {"reason": "stuck"})
    handed.sync()
    after = handed.sync(handed.submit("after"))
    assert (handed.nomad_job(job)["Stop"], after["state"]) == (True, "queued")
    handed.let_stop(job)
    assert handed.sync(after)["state"] == "placed"


def test_only_nomad_says_how_it_ended(handed):
    job = handed.running()
    handed.api.post(f"/allocations/{live(job)[0]['id']}/finish", {"exit_code": 0}, status=409)


def test_replacing_a_job_stops_the_old_one(handed):
    old = handed.running(pin=[A])
    assert handed.submit(pin=[A])["reused"]
    new = handed.sync(handed.submit(query="&replace=true", pin=[C]))
    assert handed.nomad_job(old)["Stop"]
    assert [each.uuids for each in handed.in_nomad(new)] == [[C]]


def test_preemptible_work_gives_way_and_waits_again(handed, clock):
    low = handed.running("low", "&preemptible=true", gpus=4, extra="priority = 10")
    high = handed.submit("high", extra="priority = 90")
    clock(seconds=61)
    handed.sync()
    enforce_deadlines()
    handed.sync()
    handed.let_stop(low)
    handed.sync()
    low, high = handed.sync(low), handed.api.job(high)
    assert (low["state"], endings(low), states(high)) == ("queued", ["preempted"], ["placing"])


def test_a_mirror_with_jobs_is_removed_only_by_force(handed):
    job, waiting = handed.running(gpus=4), handed.submit("next")
    refusal = handed.api.delete("/mirrors/prod", status=409)["detail"]
    assert f"nomad job stop -namespace=default {job['handovers'][0]['nomad_job']}" in refusal
    assert "next waits" in refusal
    handed.api.delete("/mirrors/prod?force=true")
    assert [handed.api.job(each)["state"] for each in (job, waiting)] == ["stopped"] * 2
    assert (handed.cluster.live(), handed.nomad_job(job)["Stop"]) == ([], False)

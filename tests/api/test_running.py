"""The server's side of `gpuledger run`: terms, leases, deadlines and report URLs."""

import os

import pytest
from django.test import Client
from django.utils import timezone

from scheduling.lifecycle.deadlines import enforce_deadlines
from scheduling.lifecycle.leases import count_a_tick
from scheduling.models import Allocation
from tests.api_client import Api, listing
from tests.nomad_jobs import nomad_job


def run(api, job=None, query="", status=200):
    job = job or {"name": "python"}
    return api.post(f"/jobs?run={os.urandom(16).hex()}{query}", job, status)


def tick(clock, seconds):
    for _ in range(seconds):
        clock(seconds=1)
        count_a_tick()
        enforce_deadlines()


@pytest.mark.parametrize(
    "job", [{"name": "x"}, nomad_job("x"), {"runtime_constraints": {}}], ids=["short", "hcl", "arv"]
)
def test_each_run_of_any_form_is_a_new_job_on_its_node(api, job):
    api.add_node("n1"), api.add_node("n2")
    jobs = [run(api, job, "&node=n2&unix_user=ada") for _ in range(2)]
    plain = api.post("/jobs", job)
    assert len({each["id"] for each in (*jobs, plain)}) == 3
    assert {(each["allocations"][0]["node"], each["unix_user"]) for each in jobs} == {("n2", "ada")}


def test_a_retry_of_one_run_is_the_same_job(api):
    first, again = (api.post(f"/jobs?run={'k' * 16}", {"name": "x"}) for _ in range(2))
    assert first["id"] == again["id"]


@pytest.mark.parametrize(
    ("job", "query", "status", "cause"),
    [
        ({"name": "x", "count": 2}, "", 422, "one instance of one task"),
        (nomad_job("x", tasks=("a", "b")), "", 422, "one instance of one task"),
        ({"name": "x"}, "&launch=true", 422, "no image and no command"),
        ({"name": "x"}, "&node=n9", 404, "no node named n9"),
        ({"name": "x"}, "&unix_user=%1B", 422, "printable"),
        ({"name": "x"}, "&time_limit=0s", 422, "from 1s"),
        ({"name": "x", "start_within": "soon"}, "", 422, "with units"),
    ],
)
def test_bad_terms_are_refused_and_leave_no_job(api, job, query, status, cause):
    assert cause in run(api, job, query, status)["detail"]
    assert api.items("/jobs") == []


def test_a_lease_lasts_only_while_it_is_renewed(api, clock):
    api.add_node(gpus=1)
    placed, renewed, waiting = run(api), run(api), run(api)
    for _ in range(13):
        assert api.post(f"/jobs/{renewed['id']}/renew")["ended"] == ""
        tick(clock, 5)
    states = [api.job(each)["state"] for each in (placed, renewed, waiting)]
    assert states == ["stopped", "placed", "stopped"]
    standing = api.post(f"/allocations/{placed['allocations'][0]['id']}/renew")
    assert "did not renew the lease" in standing["ended"]


def test_a_server_that_was_down_gives_holders_time_to_renew(api, clock):
    api.add_node()
    alive, dead = run(api), run(api)
    clock(hours=5)
    tick(clock, 25)
    api.post(f"/allocations/{alive['allocations'][0]['id']}/renew")
    tick(clock, 10)
    assert (api.job(alive)["state"], api.job(dead)["state"]) == ("placed", "stopped")


def test_what_an_agent_has_seen_running_does_not_depend_on_its_lease(api, clock):
    api.add_node()
    job = run(api)
    Allocation.objects.update(seen_at=timezone.now())
    tick(clock, 65)
    assert api.job(job)["state"] == "placed"


def test_a_start_deadline_ends_jobs_that_have_not_started(api, clock):
    a, b = api.add_node(gpus=2)
    unstarted, reported = (api.submit(each, uuids=[each], start_within="10m") for each in (a, b))
    queued = api.post("/jobs?start_within=10m", nomad_job("queued", pin=[b]))
    api.report(reported, listing(b))
    clock(minutes=9)
    tick(clock, 1)
    assert len(api.items("/jobs?live=true")) == 3
    tick(clock, 60)
    states = [api.job(each)["state"] for each in (unstarted, reported, queued)]
    assert states == ["failed", "placed", "failed"]


def test_a_time_limit_counts_from_placement_and_frees_the_gpus(api, clock):
    api.add_node(gpus=1)
    first = api.submit("first", time_limit="1h30m")
    request = {
        "runtime_constraints": {
            "cuda": {"device_count": 1, "driver_version": "11.0", "hardware_capability": "7.0"}
        },
        "scheduling_parameters": {"max_run_time": 60},
    }
    second = api.submit("second", time_limit=60)
    assert api.post("/jobs", request)["time_limit"] == 60
    clock(minutes=90)
    tick(clock, 2)
    assert (api.job(first)["state"], api.job(second)["state"]) == ("failed", "placed")
    clock(minutes=1)
    tick(clock, 1)
    assert api.job(second)["state"] == "failed"


def test_a_report_url_is_good_for_one_live_allocations_reports_alone(api):
    a, b = api.add_node(gpus=2)
    job, other = api.submit("one", uuids=[a]), api.submit("other")
    [own], [others] = job["allocations"], other["allocations"]
    url = own["env"]["GPULEDGER_REPORT_URL"]
    key = url.partition("key=")[2]

    def post(target, text, **headers):
        return Client(headers=headers).post(target, text, "text/plain")

    assert post(url, listing(a)).json()["verdict"] == "verified"
    wrong = post(url, listing(b))
    assert (wrong.status_code, wrong.json()["missing"]) == (409, [a])
    assert post(url, "Failed to initialize NVML: Unknown Error").status_code == 409
    assert post(url, "").status_code == 422
    assert post(url.replace(own["id"], others["id"]), listing(b)).status_code == 403
    assert (
        post(url.replace("check", "finish"), "{}", Authorization=f"Bearer {key}").status_code == 401
    )
    assert key not in str(Api("eve", "viewer").job(job))
    assert key not in str([api.export(f"{each}.jsonl") for each in ("allocations", "events")])
    assert key not in str(api.stop(job))
    assert post(url, listing(a)).status_code == 409


def test_only_a_jobs_owners_may_launch_or_renew_it(api):
    api.add_node()
    job = api.post("/jobs", nomad_job("secretive"))
    path = f"/allocations/{job['allocations'][0]['id']}"
    assert api.get(f"{path}/launch")["env"] == {"API_KEY": "a-job-secret"}
    stranger = Api("eve", "submitter")
    stranger.get(f"{path}/launch", 403)
    stranger.post(f"{path}/renew", status=403)
    stranger.post(f"/jobs/{job['id']}/renew", status=403)


def test_an_operator_forces_a_release_with_a_reason(api):
    api.add_node()
    owner = Api("ada", "submitter")
    path = f"/allocations/{owner.submit('stuck')['allocations'][0]['id']}"
    owner.post(f"{path}/release", {"reason": "Mine."}, 403)
    api.post(f"{path}/release", {}, 422)
    assert api.post(f"{path}/release", {"reason": "It hangs."})["ended_at"]
    assert "It hangs." in owner.post(f"{path}/renew")["ended"]


def test_a_request_is_not_served_by_a_run_that_vanished(api):
    api.add_node()
    request = {"runtime_constraints": {}}
    first = api.post("/jobs", request)
    api.finish(first)
    assert api.post("/jobs", request)["reused"]
    Allocation.objects.update(exit_code=None)
    assert not api.post("/jobs", request)["reused"]

"""A request is never answered with a job that is failing or stopping."""

from dataclasses import replace

import pytest

from tests.api.test_reuse import gpu, request
from tests.polled import PolledNode, allocation_id, container

ARVADOS = request(gpu())
SHORT = {"name": "train"}


@pytest.fixture
def node(db):
    node = PolledNode()
    node.gpus = [replace(each, cuda_version="12.4") for each in node.gpus]
    node.poll()
    return node


def running(api, node, body, query=""):
    job = api.post(f"/jobs{query}", body)
    node.poll(container("c1", job, access=job["allocations"][0]["gpus"]))
    assert api.job(job)["allocations"][0]["verdict"] == "verified"
    return job


@pytest.mark.parametrize("body", [ARVADOS, SHORT])
def test_a_run_that_has_failed_is_not_reused_before_the_next_poll(api, node, body):
    job = running(api, node, body)
    assert api.finish(job, exit_code=1)["stopping_since"]
    retry = api.post("/jobs", body)
    assert (retry["reused"], retry["state"]) == (False, "placed")
    assert retry["allocations"][0]["gpus"] != job["allocations"][0]["gpus"]
    node.poll()
    assert (api.job(job)["state"], api.job(retry)["state"]) == ("failed", "placed")
    assert api.job(job)["allocations"][0]["ended_at"]


def test_a_run_that_has_succeeded_serves_its_content_but_frees_its_name(api, node):
    by_content = running(api, node, ARVADOS)
    api.finish(by_content)
    assert api.post("/jobs", ARVADOS)["id"] == by_content["id"]
    by_name = running(api, node, SHORT)
    api.finish(by_name)
    assert not api.post("/jobs", SHORT)["reused"]
    assert api.job(by_name)["state"] == "complete"


def test_a_run_whose_container_has_gone_is_not_reused(api, node):
    running(api, node, ARVADOS)
    running(api, node, SHORT)
    node.poll()
    assert not api.post("/jobs", ARVADOS)["reused"]
    assert "is failing" in api.post("/jobs", SHORT, 409)["detail"]


def test_a_run_that_has_lost_its_gpus_is_not_reused(api, node):
    job = running(api, node, ARVADOS)
    api.report(job, "Failed to initialize NVML: Unknown Error")
    assert not api.post("/jobs", ARVADOS)["reused"]


def test_a_run_past_its_time_limit_is_not_reused(api, node, clock):
    for body in ARVADOS, SHORT:
        api.post("/jobs?time_limit=1m", body)
        assert api.post("/jobs?time_limit=1m", body)["reused"]
    clock(minutes=2)
    assert not api.post("/jobs?time_limit=1m", ARVADOS)["reused"]
    api.post("/jobs?time_limit=1m", SHORT, 409)


def test_a_job_with_a_failed_instance_is_replaced_only_on_request(api):
    api.add_node()
    body = {**SHORT, "count": 3}
    job = api.post("/jobs", body)
    api.finish(job, instance=0)
    assert api.post("/jobs", body)["reused"]
    api.finish(job, exit_code=1, instance=1)
    assert "is failing" in api.post("/jobs", body, 409)["detail"]
    assert not api.post("/jobs?replace=true", body)["reused"]
    assert api.job(job)["state"] == "stopped"


def test_the_same_run_key_gives_the_same_job_however_it_fares(api, node):
    query = f"?run={'k' * 20}"
    job = running(api, node, SHORT, query)
    api.finish(job, exit_code=1)
    assert allocation_id(api.post(f"/jobs{query}", SHORT)) == allocation_id(job)

"""Arvados container requests: which are the same, and which job serves one."""

import pytest

from tests.api_client import Api, gpus_of, listing

CUDA = {"device_count": 1, "driver_version": "11.0", "hardware_capability": "9.0"}
NO_CUDA = {"device_count": 0, "driver_version": "", "hardware_capability": ""}


def request(block=None, **fields):
    return {
        "container_image": "cuda:12",
        "command": ["train"],
        "runtime_constraints": {"vcpus": 1, "ram": 2**28, **(block or {})},
        **fields,
    }


def gpu(*targets, count=1, version="11.0"):
    block = {"device_count": count, "driver_version": version, "hardware_target": list(targets)}
    return {"gpu": {"stack": "cuda", **block}}


@pytest.fixture
def uuids(api):
    return api.add_node(card={"compute_capability": "9.0", "cuda_version": "12.4"})


def forced(api, **fields):
    return api.post("/jobs", request({"cuda": CUDA}, use_existing=False, **fields))


def served_by(api, **fields):
    return api.post("/jobs", request({"cuda": CUDA}, **fields))["id"]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ({"cuda": CUDA}, {"cuda": CUDA}, True),
        ({"cuda": NO_CUDA}, {"cuda": CUDA}, False),
        ({"cuda": CUDA}, None, False),
        (None, {"cuda": NO_CUDA}, True),
        ({"cuda": {**NO_CUDA, "driver_version": "11.0"}}, None, True),
        (gpu("9.0"), {"cuda": CUDA}, True),
        (gpu("9.0", count=2), gpu("9.0"), False),
        (gpu("9.0"), gpu("8.0"), False),
        (gpu("8.0", "9.0"), gpu("9.0", "8.0"), True),
        (gpu("9.0", version="11"), gpu("9.0"), True),
    ],
)
def test_the_gpu_request_is_part_of_the_identity(api, uuids, first, second, same):
    earlier, later = api.post("/jobs", request(first)), api.post("/jobs", request(second))
    assert (later["id"] == earlier["id"], later["reused"]) == (same, same)


def test_a_reused_job_takes_no_second_gpu(api, uuids):
    first = api.post("/jobs", {"container_request": request({"cuda": CUDA})})
    again = api.post("/jobs", request({"cuda": CUDA}, name="another name", priority=900))
    assert gpus_of(again) == gpus_of(first)
    assert sum(card["allocation"] is not None for card in api.items("/gpus")) == 1


def test_use_existing_false_makes_a_job_that_others_may_reuse(api, uuids):
    first, second = forced(api), forced(api)
    api.finish(second)
    assert first["id"] != second["id"] == served_by(api)
    assert forced(api)["id"] not in (first["id"], second["id"])


def test_complete_then_running_then_locked_then_queued(api, uuids):
    api.submit("filler")
    locked, running, complete = forced(api), forced(api), forced(api)
    api.report(running, listing(*gpus_of(running)))
    api.post("/nodes/n1/cordon")
    queued = forced(api, priority=900)
    assert queued["state"] == "queued"
    assert served_by(api) == running["id"]
    api.stop(running)
    assert served_by(api) == locked["id"]
    api.report(locked, listing(*gpus_of(locked)))
    api.finish(complete)
    assert served_by(api) == complete["id"]


def test_the_run_that_finished_first_is_reused(api, uuids):
    older, younger = forced(api), forced(api)
    api.finish(younger)
    api.finish(older)
    assert served_by(api) == younger["id"]


def test_the_run_with_most_progress_is_reused(api, uuids):
    older, younger = forced(api), forced(api)
    for job, progress in ((older, 0.3), (younger, 0.7)):
        api.post(f"/allocations/{job['allocations'][0]['id']}/progress", {"progress": progress})
    assert served_by(api) == younger["id"]


def test_failed_stopped_and_unwanted_runs_give_way_to_a_queued_one(api, uuids):
    api.finish(forced(api), exit_code=1)
    api.stop(forced(api))
    assert forced(api, priority=0)["state"] == "placed"
    api.post("/nodes/n1/cordon")
    forced(api, priority=1)
    urgent = forced(api, priority=900)
    assert served_by(api) == urgent["id"]


def test_a_run_that_ever_drifted_is_not_reused(api, uuids):
    job = forced(api)
    api.report(job, listing(*uuids))
    assert api.report(job, listing(*gpus_of(job)))["verdict"] == "verified"
    api.finish(job)
    assert served_by(api) != job["id"]


def test_reuse_stays_within_a_team(api, uuids):
    vision = served_by(Api("a", "submitter", "vision"))
    assert served_by(Api("b", "submitter", "vision")) == vision
    assert served_by(Api("c", "submitter", "speech")) != vision


def test_an_urgent_request_raises_the_priority_of_the_job_that_it_shares(api):
    calm = api.post("/jobs", request({"cuda": CUDA}, priority=1))
    urgent = api.post("/jobs", request({"cuda": CUDA}, priority=1000))
    assert urgent["id"] == calm["id"]
    assert urgent["priority"] > calm["priority"]


def test_submitters_with_no_team_share_nothing(api, uuids):
    one, other = Api("a", "submitter"), Api("b", "submitter")
    assert served_by(one) == served_by(one) != served_by(other)


def test_requests_at_priority_0_share_a_run_too(api, uuids):
    assert served_by(api, priority=0) == served_by(api, priority=0)


def test_arvados_priorities_keep_their_order_however_close(api):
    _, higher, _ = (forced(api, priority=priority) for priority in (1, 3, 2))
    assert served_by(api, priority=1) == higher["id"]

"""Jobs written for other schedulers, and for other vendors' cards."""

import pytest

from tests.api_client import gpus_of, node
from tests.scheduling.spec.job_texts import A, hcl

AMD = {"model": "MI210", "vendor": "amd", "compute_capability": "gfx90a", "cuda_version": "12.4"}


def test_every_reply_about_a_job_has_its_warnings(api):
    api.add_node(drivers=["docker"])
    source = hcl(job='type = "batch";periodic { cron = "@daily" }')
    expected = [
        "periodic is ignored: the job is placed once, and at once. Submit it again for each run."
    ]
    assert api.post("/jobs/plan", source)["warnings"] == expected
    job, plain = api.post("/jobs", source), api.submit("plain")
    assert (job["state"], job["warnings"], plain["warnings"]) == ("placed", expected, [])
    assert api.job(job)["warnings"] == api.post("/jobs", source)["warnings"] == expected
    listed = {each["name"]: each["warnings"] for each in api.items("/jobs")}
    assert listed == {"j": expected, "plain": []}


def test_a_job_with_a_volume_waits_until_a_node_is_said_to_have_it(api):
    api.add_node("n1", drivers=["docker"])
    job = api.post("/jobs", hcl(group='volume "d" {;type = "host";source = "sets";}'))
    assert job["state"] == "queued"
    assert "${meta.volume.sets}" in job["reason"]
    api.add_node("n2", drivers=["docker"], meta={"volume.sets": "yes"})
    assert [each["node"] for each in api.job(job)["allocations"]] == ["n2"]


@pytest.mark.parametrize(
    ("stack", "targets", "nodes"),
    [
        ("rocm", ["9.0"], []),
        ("rocm", ["9.0", "gfx90a"], ["amd"]),
        ("rocm", ["gfx90a"], ["amd"]),
        ("rocm", [], ["amd"]),
        ("cuda", ["9.0"], ["nvidia"]),
        ("cuda", [], ["nvidia"]),
    ],
)
def test_an_arvados_request_gets_only_cards_of_its_stack(api, stack, targets, nodes):
    api.add_node("amd", card=AMD)
    api.add_node("nvidia", card={"compute_capability": "9.0", "cuda_version": "12.4"})
    gpu = {"stack": stack, "device_count": 1, "driver_version": "6.2", "hardware_target": targets}
    request = {"runtime_constraints": {"gpu": gpu}}
    fits = [n for n in ("amd", "nvidia") if api.post(f"/jobs/plan?node={n}", request)["fits"]]
    assert fits == nodes


def test_the_short_form_takes_any_id_that_the_fleet_has(api):
    ids = ["GPU-a1b2c3d4e5f60718", A[4:], "amd-2"]
    api.post("/nodes", {"nodes": [node("n1") | {"gpus": [{"uuid": id, **AMD} for id in ids]}]})
    assert gpus_of(api.submit("rest", exclude=ids[:2])) == ["amd-2"]
    assert gpus_of(api.submit("pinned", uuids=ids[:2])) == sorted(ids[:2])
    refused = api.post("/jobs", {"name": "slip", "exclude": [A[:-1] + "x"]}, status=422)
    assert "No node has the GPU" in refused["detail"]

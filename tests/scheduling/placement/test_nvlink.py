"""Jobs that require NVLink, through the API and the dashboard."""

from dataclasses import replace

import pytest

from scheduling.models import Job
from tests.api_client import gpu_uuid, gpus_of, node
from tests.dashboard.browser import sign_in, text_of
from tests.nomad_jobs import nomad_job
from tests.polled import PolledNode
from tests.scheduling.placement.beat import tick, warned

A, B, C, D = (gpu_uuid(f"n1/{at}") for at in range(4))
PAIR = {"name": "pair", "gpus": 2}
ARVADOS = {
    "container_image": "sha256:1f2e3d",
    "command": ["align"],
    "runtime_constraints": {"gpu": {"stack": "cuda", "device_count": 2, "driver_version": "11.0"}},
}


@pytest.fixture
def bridged(api):
    """Only A and C are linked."""
    declared = node("n1", card={"cuda_version": "12.4"})
    declared["gpus"][0]["nvlinks"] = [C]
    api.post("/nodes", {"nodes": [declared]})


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("", {**PAIR, "nvlink": True}),
        ("?nvlink=true", PAIR),
        ("?nvlink=true", nomad_job("pair", gpus=2)),
        ("?nvlink=true", ARVADOS),
    ],
)
def test_a_job_of_any_form_waits_for_the_linked_pair(api, bridged, query, text):
    holder = api.submit("holder", uuids=[A])
    assert not api.post(f"/jobs/plan{query}", text)["fits"]
    job = api.post(f"/jobs{query}", text)
    assert (job["nvlink"], job["outlook"], gpus_of(job)) == (True, "capacity", [])
    assert "1 by NVLink not joining the free GPUs" in job["reason"]
    assert [each["nvlink"] for each in api.items("/jobs?name=holder")] == [False]
    api.stop(holder)
    assert gpus_of(api.job(job)) == sorted([A, C])


def test_the_option_is_part_of_a_jobs_content_and_overrides_its_key(api, bridged):
    api.submit("holder", uuids=[A])
    api.post("/jobs?nvlink=true", PAIR)
    assert api.post("/jobs?nvlink=true", PAIR)["reused"]
    api.post("/jobs", PAIR, status=409)
    other = api.post("/jobs?nvlink=false", {"name": "other", "gpus": 2, "nvlink": True})
    assert (other["nvlink"], other["state"]) == (False, "placed")


def test_a_job_with_no_cards_to_link_is_refused(api, bridged):
    for text in ({"name": "ones", "count": 2}, nomad_job("tasks", tasks=("a", "b"))):
        assert "no request for several" in api.post("/jobs?nvlink=true", text, 422)["detail"]
    assert "nvlink must be true or false" in api.post("/jobs?nvlink=2", PAIR, 422)["detail"]


def test_only_the_holder_of_a_linked_card_is_preempted(api, bridged):
    for name, uuid in ("on-linked", A), ("on-other", B):
        api.submit(name, uuids=[uuid], preemptible=True, priority=10)
    api.submit(**PAIR, nvlink=True)
    tick()
    assert warned() == {"on-linked"}


def test_it_follows_the_links_that_an_agent_reports(api):
    polled = PolledNode(gpus=2)
    first, second = unlinked = polled.gpus
    job = api.submit(**PAIR, nvlink=True)
    assert job["outlook"] == "never"
    polled.gpus = [replace(first, nvlinks=(second.uuid,)), replace(second, nvlinks=(first.uuid,))]
    polled.poll()
    assert api.job(job)["state"] == "placed"
    polled.gpus = unlinked
    polled.poll()
    [finding] = api.items("/findings?kind=constraint")
    assert "has no known NVLink to" in finding["summary"]


def test_the_dashboard_takes_it_and_shows_it(bridged):
    client = sign_in("owner", "submitter")
    page = client.post("/jobs/submit", {**PAIR, "nvlink": "on", "do": "submit"}, follow=True)
    assert "2 x gpu, joined by NVLink" in text_of(page)
    assert Job.objects.get().nvlink
    assert 'name="nvlink"' in client.get("/jobs/submit?paste").text

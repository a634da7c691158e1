"""Adopting a stray on GPUs that an allocation holds."""

import re

import pytest

from scheduling.models import Job
from tests.api_client import listing
from tests.dashboard.browser import sign_in, text_of
from tests.polled import allocation_id, container, process

SIGNS = {
    "report": lambda api, job: api.report(job, listing(*job["allocations"][0]["gpus"])),
    "failed report": lambda api, job: api.report(job, "Failed to initialize NVML: Unknown Error"),
    "progress": lambda api, job: api.post(
        f"/allocations/{allocation_id(job)}/progress", {"progress": 0}
    ),
}


def adopt(api, finding, status=200, **body):
    return api.post(f"/findings/{finding['id']}/adopt", body, status)


@pytest.fixture
def job(api, node):
    return api.submit("train", uuids=node.uuids[:2], team="vision")


@pytest.fixture
def stray(node, job, found):
    node.poll(process("miner", uses=node.uuids[:1]))
    return found("unmanaged")[0]


@pytest.mark.parametrize("sign", SIGNS)
def test_a_job_that_has_shown_life_is_not_ended_by_a_stray(api, node, job, stray, clock, sign):
    SIGNS[sign](api, job)
    assert "held by train" in adopt(api, stray, 409)["detail"]
    for _ in range(4):
        node.poll()
        clock(seconds=25)
    assert api.job(job)["state"] == "placed"


def test_a_job_that_gpuledger_run_is_starting_is_not_joined(api, node, found):
    api.post(f"/jobs?run={'k' * 20}", {"name": "train", "uuids": node.uuids[:1]})
    node.poll(process("miner", uses=node.uuids[:1]))
    adopt(api, found()[0], 409)


def test_what_another_job_left_behind_is_not_joined(api, node, job, found):
    api.stop(job)
    api.submit("next", uuids=node.uuids[:2])
    node.poll(container("c1", job, access=node.uuids[:2], uses=node.uuids[:2]))
    assert "held by next" in adopt(api, found("leftover")[0], 409)["detail"]


def test_the_finding_says_first_which_allocation_it_would_join(api, job, stray):
    assert "joins it to the job train of vision" in stray["next_step"]
    assert stray["joins"] == allocation_id(job)
    assert "team" in adopt(api, stray, 409, team="speech")["detail"]
    assert adopt(api, stray)["id"] == allocation_id(job)


def test_it_joins_nothing_that_the_finding_has_not_named(api, node, found):
    box = container("web", access=node.uuids[:1])
    node.poll(box)
    job = api.submit("train", uuids=node.uuids[:1])
    assert allocation_id(job) in adopt(api, found()[0], 409)["detail"]
    node.poll(box)
    assert adopt(api, found()[0])["id"] == allocation_id(job)


def test_pages_say_so_first(job, stray):
    operator, id = sign_in("olga", "operator"), stray["id"]
    asking = {"action": "adopt", "_selected_action": id}
    assert "joins it to the job train" in text_of(
        operator.post("/admin/scheduling/finding/", asking)
    )
    assert "joins it to the job train" in text_of(operator.get(f"/actions/adopt?target={id}"))
    page = operator.get(f"/findings/{id}")
    assert "It becomes a job with an allocation" not in text_of(page)
    assert f'name="joins" value="{id}:{allocation_id(job)}"' in page.text
    drawn_earlier = operator.post("/actions/adopt", {"target": id})
    assert allocation_id(job) in text_of(drawn_earlier, 409)
    confirm(operator, drawn_earlier)
    assert Job.objects.get().allocations.get().binding == "adopted:host:miner"


PAGES = {
    "list": lambda client, id: client.get(f"/actions/adopt?target={id}"),
    "admin": lambda client, id: client.post(
        "/admin/scheduling/finding/", {"action": "adopt", "_selected_action": id}
    ),
}


def confirm(client, page):
    """Sends the page's form as a browser would."""
    hidden = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', page.text)
    fields = {name: [value for each, value in hidden if each == name] for name, _ in hidden}
    return client.post(page.request["PATH_INFO"], fields, follow=True)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_makes_only_the_join_that_it_showed(api, node, found, page):
    operator, box = sign_in("olga", "operator"), container("web", access=node.uuids[:1])
    node.poll(box)
    id = found()[0]["id"]
    drawn_earlier = PAGES[page](operator, id)
    api.submit("train", uuids=node.uuids[:1])
    node.poll(box)
    assert "joins it to the job train" in confirm(operator, drawn_earlier).text
    assert Job.objects.get().allocations.get().binding == ""
    confirm(operator, PAGES[page](operator, id))
    assert Job.objects.get().allocations.get().binding == "adopted:web"

"""The main job, end to end, across real processes: embedded, and on PostgreSQL and Redis."""

import pytest

from tests.api_client import gpus_of, listing
from tests.story.incident import A, B, C, D, pinned_job, wrong_listing


@pytest.mark.everyday
def test_a_pinned_job_is_placed_its_drift_is_caught_and_the_trail_tells_it(either_site, four_cards):
    site = either_site
    ops, vision = site.api(), site.api("pipeline", "submitter", "--team", "vision")
    site.join("gpu-1", site.token("nodes", "agent"), **four_cards).wait_for("with 4 GPUs")
    check_the_node_is_polled_unprompted(ops)

    first = vision.post("/jobs", pinned_job())
    assert (first["state"], gpus_of(first)) == ("placed", sorted([B, C]))
    second = vision.submit("second", uuids=[C])
    assert second["state"] == "queued"
    assert first["name"] in second["reason"]
    check_bad_input_changes_nothing(vision, first)

    browser = site.browser()
    check_the_drift_is_caught_and_cleared(vision, browser, first)
    check_a_card_cordoned_in_the_admin_is_not_offered(vision, browser)

    vision.stop(first)
    assert gpus_of(vision.job(second)) == [C]
    check_the_export_tells_who_did_what(ops)
    assert "The trail is whole" in site.run("audit", "verify")
    assert "Traceback" not in site.server.output


def check_the_node_is_polled_unprompted(api):
    node = api.wait_for_node("gpu-1", "ready")
    [group] = node["groups"]
    assert (node["source"], group["model"]) == ("agent", "NVIDIA GeForce RTX 2070 SUPER")
    assert sorted(group["uuids"]) == sorted([A, B, C, D])


def check_bad_input_changes_nothing(api, job):
    before = api.items("/jobs")
    assert "line 1" in api.post("/jobs", 'job "broken" { group = }', status=422)["detail"]
    assert "nvidia-smi" in api.report(job, "Hello from the container", status=422)["detail"]
    assert api.items("/jobs") == before


def check_the_drift_is_caught_and_cleared(api, browser, job):
    answer = api.report(job, wrong_listing())
    assert (answer["verdict"], answer["missing"], answer["unexpected"]) == ("drift", [C], [A])
    [finding] = api.items("/findings?open=true")
    assert (finding["kind"], finding["allocation"]) == ("mismatch", job["allocations"][0]["id"])

    home = browser.open("/")
    assert finding["summary"] in home.text
    assert all(word in home.text.lower() for word in ("asked", "allocated", "seen"))
    assert all(uuid in home.html for uuid in (A, B, C))
    check_static_files_are_served(browser, home)

    assert api.report(job, listing(B, C))["verdict"] == "verified"
    assert api.items("/findings?open=true") == []
    assert finding["summary"] not in browser.open("/").text


def check_a_card_cordoned_in_the_admin_is_not_offered(api, browser):
    def offered():
        return api.post("/jobs/plan", {"name": "probe", "uuids": [D]})["fits"]

    assert offered()
    form = browser.open(f"/admin/inventory/gpu/{D}/change/")
    check_static_files_are_served(browser, form)
    browser.submit(form, cordoned="on", cordon_reason="Noisy fan")
    assert api.get(f"/gpus/{D}")["cordon_reason"] == "Noisy fan"
    assert not offered()


def check_static_files_are_served(browser, page):
    assert page.assets
    assert {browser.client.get(asset).status_code for asset in page.assets} == {200}


def check_the_export_tells_who_did_what(api):
    events = api.events()
    told = iter((event["kind"], event["actor"]) for event in events)
    for step in [
        ("node.joined", "token:nodes"),
        ("gpu.first_seen", "agent:gpu-1"),
        ("job.submitted", "token:pipeline"),
        ("allocation.started", "system"),
        ("job.queued", "system"),
        ("allocation.reported", "token:pipeline"),
        ("finding.opened", "token:pipeline"),
        ("finding.closed", "token:pipeline"),
        ("gpu.cordoned", "user:admin"),
        ("job.stopped", "token:pipeline"),
        ("allocation.started", "system"),
    ]:
        assert step in told, step  # consumes the iterator, so this checks their order too
    [cordon] = [event for event in events if event["kind"] == "gpu.cordoned"]
    assert (cordon["gpus"], cordon["reason"]) == (D, "Noisy fan")

"""`gpuledger demo`."""

import re
from pathlib import Path

from tests.story.clients import Browser, HttpApi
from tests.story.incident import A, C
from tests.story.processes import free_port, until


def start_demo(site, *arguments, **settings):
    """Returns its API, a signed-in browser and its data folder."""
    output = site.up(*arguments, command="demo", **settings).wait_for("when it stops: ").output
    folder = Path(re.search(r"when it stops: (.+)", output)[1])
    browser = Browser(site.url).sign_in("admin", re.search(r"the password (\S+)", output)[1])
    token = site.token("ops", "operator", GPULEDGER_DATA_DIR=str(folder))
    return HttpApi(site.url, token), browser, folder


def test_the_demo_opens_on_a_polled_fleet_with_jobs_and_the_drift(site):
    nowhere = f"127.0.0.1:{free_port()}"
    api, browser, folder = start_demo(
        site,
        GPULEDGER_DATABASE_URL=f"postgresql://{nowhere}/real",
        GPULEDGER_BROKER_URL=f"redis://{nowhere}",
        GPULEDGER_POLL_SECONDS="10",
    )

    nodes, gpus, jobs = (api.items(f"/{name}?limit=1000") for name in ("nodes", "gpus", "jobs"))
    assert [(node["source"], node["state"]) for node in nodes] == [("agent", "ready")] * 24
    assert len({gpu["model"] for gpu in gpus if not gpu["parent"]}) == 7
    assert {gpu["node"] for gpu in gpus if gpu["parent"]} == {"mig-1"}
    assert api.post("/nodes/mig-1/poll")["state"] == "ready"

    assert {job["team"] for job in jobs} == {"language", "research", "speech", "teaching", "vision"}
    reasons = {job["name"]: job["reason"] for job in jobs if job["state"] == "queued"}
    assert reasons.keys() == {"calibrate-again", "course-lab", "long-context"}
    assert "calibrate-stereo" in reasons["calibrate-again"]
    assert "quota" in reasons["course-lab"]
    verdicts = [each["verdict"] for job in jobs for each in job["allocations"]]
    assert set(verdicts) == {"drift", "unverified", "verified"}
    [drift] = api.items("/findings?kind=mismatch")
    assert (drift["missing"], drift["unexpected"], drift["closed_at"]) == ([C], [A], None)
    assert "simulated" in browser.open("/").text.lower()

    assert site.server.stop() == 0
    assert len(site.server.output.splitlines()) == 4
    assert not folder.exists()
    assert not site.data.exists()


def test_a_demo_of_one_node_has_the_drift_and_leaves_nothing_even_if_killed(site):
    api, _, folder = start_demo(site, "--nodes", 1, GPULEDGER_POLL_SECONDS="10")

    assert [node["name"] for node in api.items("/nodes")] == ["workstation-1"]
    assert [finding["kind"] for finding in api.items("/findings?open=true")] == ["mismatch"]

    site.server.kill()
    until(lambda: not folder.exists())

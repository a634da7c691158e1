from urllib.parse import quote

import pytest

from audit.models import Event
from scheduling import tasks
from tests.api_client import gpu_uuid, gpus_of, listing
from tests.nomad_jobs import nomad_job

NVML_ERROR = "Failed to initialize NVML: Unknown Error"


def allocation_of(api, job):
    return api.get(f"/allocations/{job['allocations'][0]['id']}")


def test_incident_11_a_wrong_card_is_one_finding_until_a_clean_report(api):
    a, b, _, _ = api.add_node()
    job = api.submit("train", uuids=[a])
    for _ in range(2):
        reply = api.report(job, listing(b))
    assert reply == {"verdict": "drift", "missing": [a], "unexpected": [b], "error": None}
    [finding] = api.items("/findings?open=true")
    assert (finding["kind"], finding["missing"], finding["unexpected"]) == ("mismatch", [a], [b])
    assert api.report(job, listing(a))["verdict"] == "verified"
    assert api.items("/findings?open=true") == []
    assert api.items("/findings")[0]["closed_at"]
    allocation = allocation_of(api, job)
    assert (allocation["basis"], allocation["ever_drifted"]) == ("report", True)


def test_incident_12_an_extra_card_is_worse_once_it_has_a_holder(api):
    a, b, _, _ = api.add_node()
    api.report(api.submit("train", uuids=[a]), listing(a, b))
    [before] = api.items("/findings")
    api.submit("victim", uuids=[b])
    tasks.review_verdicts()
    [after] = api.items("/findings")
    assert (before["severity"], after["severity"]) == ("warning", "critical")
    assert (after["id"], after["opened_at"]) == (before["id"], before["opened_at"])
    assert f"{b} (held by victim)" in after["summary"]


def test_a_mismatch_closes_when_its_allocation_ends(api):
    a, b, _, _ = api.add_node()
    job = api.submit("train", uuids=[a])
    api.report(job, listing(b))
    api.stop(job)
    assert api.items("/findings?open=true") == []
    assert allocation_of(api, job)["verdict"] == "drift"
    assert "ended" in api.report(job, listing(a), status=409)["detail"]


@pytest.mark.parametrize("text", ["", "hello", "$ nvidia-smi -L\n"])
def test_a_report_with_no_gpus_and_no_error_changes_nothing(api, text):
    api.add_node()
    job = api.submit("train")
    events = Event.objects.count()
    assert "nvidia-smi -L" in api.report(job, text, status=422)["detail"]
    assert Event.objects.count() == events


def test_an_error_verifies_nothing_accuses_nobody_and_clears_no_drift(api):
    a, b, _, _ = api.add_node()
    job = api.submit("train", uuids=[a])
    reply = api.report(job, NVML_ERROR)
    assert (reply["verdict"], reply["missing"]) == ("unverified", [])
    assert "Unknown Error" in reply["error"]
    verdicts = [
        api.report(job, text)["verdict"]
        for text in (listing(a), NVML_ERROR, listing(b), NVML_ERROR, NVML_ERROR, listing(a))
    ]
    assert verdicts == ["verified", "unverified", "drift", "drift", "drift", "verified"]


def test_a_report_verifies_for_an_hour_and_drift_does_not_age(api, clock):
    a, b, c, _ = api.add_node()
    good, bad = api.submit("good", uuids=[a]), api.submit("bad", uuids=[b])
    api.report(good, listing(a))
    api.report(bad, listing(c))
    clock(minutes=59)
    assert allocation_of(api, good)["verdict"] == "verified"
    clock(minutes=2)
    assert allocation_of(api, good)["verdict"] == "unverified"
    tasks.review_verdicts()
    assert "unverified" in Event.objects.latest("number").summary
    assert allocation_of(api, bad)["verdict"] == "drift"


def test_the_holder_and_verdict_at_a_past_time(api, clock):
    a, b, _, _ = api.add_node()
    before = clock(seconds=1)
    job = api.submit("train", uuids=[a])
    unverified = clock(minutes=1)
    api.report(job, listing(b))
    drifting = clock(minutes=1)
    api.report(job, listing(a))
    verified = clock(minutes=1)
    expired = clock(hours=2)  # with no worker running to record it
    clock(seconds=1)
    api.report(job, listing(a))
    again, expired_again = clock(minutes=1), clock(hours=2)
    api.stop(job)

    def verdicts(at):
        rows = api.items(f"/allocations?gpu={a.upper()}&at={quote(at.isoformat())}")
        return [row["verdict"] for row in rows]

    assert verdicts(before) == verdicts(clock(seconds=1)) == []
    assert verdicts(unverified) == verdicts(expired) == verdicts(expired_again) == ["unverified"]
    assert verdicts(drifting) == ["drift"]
    assert verdicts(verified) == verdicts(again) == ["verified"]


def test_tasks_are_compared_one_by_one(api):
    api.add_node()
    job = api.post("/jobs", nomad_job("pair", tasks=("left", "right", "sidecar")))
    [left], [right], _ = job["allocations"][0]["tasks"].values()
    assert "?task=" in api.report(job, listing(left), status=422)["detail"]
    assert "left, right" in api.report(job, listing(left), "?task=lfet", 422)["detail"]
    assert api.report(job, listing(left), "?task=left")["verdict"] == "unverified"
    swapped = api.report(job, listing(left), "?task=right")
    assert (swapped["missing"], swapped["unexpected"]) == ([right], [left])
    assert api.report(job, listing(right), "?task=right")["verdict"] == "verified"
    assert api.report(job, listing(left), "?task=sidecar")["verdict"] == "drift"
    assert api.report(job, "No devices found.", "?task=sidecar")["verdict"] == "verified"


def test_a_report_of_the_whole_does_not_clear_one_tasks_drift(api):
    api.add_node()
    job = api.post("/jobs", nomad_job("pair", tasks=("left", "right")))
    both = listing(*gpus_of(job))
    assert api.report(job, both)["verdict"] == "verified"
    assert api.report(job, both, "?task=left")["verdict"] == "drift"
    assert api.report(job, both)["verdict"] == "drift"


def test_incident_35_a_sidecar_need_not_report(api):
    a, b, _, _ = api.add_node()
    job = api.post("/jobs", nomad_job("train", tasks=("main", "sidecar"), pin=[a]))
    assert api.report(job, listing(b))["verdict"] == "drift"
    assert api.report(job, listing(a), "?task=main")["verdict"] == "verified"


def test_no_devices_is_clean_only_where_none_were_allocated(api):
    api.add_node()
    assert api.report(api.submit("cpu", gpus=0), "No devices found.")["verdict"] == "verified"
    reply = api.report(api.submit("gpu"), "No devices found.")
    assert (reply["verdict"], reply["error"]) == ("unverified", "No devices found.")


def test_a_second_error_does_not_clear_a_stray_seen_beside_the_first(api):
    a, b, _, _ = api.add_node()
    job = api.submit("train", uuids=[a])
    lost = "Unable to determine the device handle for GPU 0000:01:00.0: Unknown Error"
    for text in (listing(b) + lost, NVML_ERROR):
        reply = api.report(job, text)
        assert (reply["verdict"], reply["missing"], reply["unexpected"]) == ("drift", [], [b])
    assert api.report(job, listing(a))["verdict"] == "verified"


def test_the_parent_of_a_slice_is_not_unexpected(api):
    card, mine, other = gpu_uuid("card"), gpu_uuid("mine", "MIG"), gpu_uuid("other", "MIG")
    slices = [{"uuid": each, "model": "A100 MIG 1g.5gb"} for each in (mine, other)]
    api.post("/nodes", {"nodes": [{"name": "n1", "gpus": slices}]})
    job = api.submit("small", uuids=[mine])
    text = listing(card) + "  MIG 1g.5gb     Device  0: (UUID: {})\n"
    assert api.report(job, text.format(mine))["verdict"] == "verified"
    reply = api.report(job, text.format(other))
    assert (reply["missing"], reply["unexpected"]) == ([mine], [other])

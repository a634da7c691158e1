import itertools
import json

import pytest
from django.db import IntegrityError, transaction

from audit.models import Event
from scheduling.models import Holding, Job
from tests.api_client import Api, gpu_uuid, gpus_of, node
from tests.nomad_jobs import nomad_job


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::5])
def test_incident_1_pinned_cards_are_given_in_any_inventory_order(api, order):
    declared = node("n1")
    _, _, c, d = (card["uuid"] for card in declared["gpus"])
    declared["gpus"] = [declared["gpus"][at] for at in order]
    api.post("/nodes", {"nodes": [declared]})
    job = api.post("/jobs", nomad_job("pinned", gpus=2, pin=[c, d]))
    assert (job["state"], job["reason"], gpus_of(job)) == ("placed", None, sorted([c, d]))


def test_incident_2_a_job_waits_for_its_pinned_card_and_says_who_holds_it(api):
    a, b, _, _ = api.add_node()
    first = api.submit("first", uuids=[b])
    second = api.submit("second", uuids=[a, b])
    assert (second["state"], second["allocations"], second["outlook"]) == ("queued", [], "capacity")
    assert b in second["reason"]
    assert "first" in second["reason"]
    assert api.get(f"/gpus/{a}")["allocation"] is None
    assert api.stop(first)["state"] == "stopped"
    assert Job.objects.get(name="second").state == "placed"
    assert gpus_of(api.job(second)) == sorted([a, b])


def test_the_reason_names_the_present_holder_not_the_first(api):
    [only] = api.add_node(gpus=1)
    first = api.submit("alpha", uuids=[only])
    api.submit("bravo", uuids=[only])
    last = api.submit("charlie", uuids=[only])
    api.stop(first)
    assert "bravo" in api.job(last)["reason"]
    assert "alpha" not in api.job(last)["reason"]


def test_incident_3_an_attribute_that_cannot_exist_is_refused_with_the_nearest(api):
    job = nomad_job("typo", pin=[gpu_uuid("x")]).replace("device.ids", "device.uuid")
    assert "${device.ids}" in api.post("/jobs", job, 422)["detail"]


def test_incident_4_the_database_refuses_a_second_holder(api):
    a, b = api.add_node(gpus=2)
    api.submit("first", uuids=[a])
    second = api.submit("second", uuids=[b])
    with pytest.raises(IntegrityError), transaction.atomic():
        Holding.objects.create(allocation_id=second["allocations"][0]["id"], gpu_id=a)


def test_incident_9_a_job_with_no_gpu_has_them_hidden(api):
    api.add_node()
    [allocation] = api.submit("cpu-only", gpus=0)["allocations"]
    del allocation["env"]["GPULEDGER_REPORT_URL"]
    assert allocation["env"] == {
        "GPULEDGER_ALLOCATION": allocation["id"],
        "NVIDIA_VISIBLE_DEVICES": "void",
    }


def test_incident_10_a_cordoned_card_keeps_its_job_and_is_not_offered_again(api):
    a, b = api.add_node(gpus=2)
    job = api.submit("running", uuids=[a])
    assert api.post(f"/gpus/{a}/cordon", {"reason": "fan noise"})["cordoned"]
    assert api.job(job)["allocations"][0]["ended_at"] is None
    api.stop(job)
    assert gpus_of(api.submit("next")) == [b]
    pinned = api.submit("pinned", uuids=[a])
    assert "fan noise" in pinned["reason"]
    api.post(f"/gpus/{a}/uncordon")
    assert gpus_of(api.job(pinned)) == [a]


def test_a_cordoned_node_takes_nothing(api):
    api.add_node()
    api.post("/nodes/n1/cordon", {"reason": "rewiring"})
    job = api.submit("train")
    assert job["state"] == "queued"
    assert "cordoned" in job["reason"]
    api.post("/nodes/n1/uncordon")
    assert api.job(job)["state"] == "placed"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('job "x" {', "line 1"),
        ("", "empty"),
        (b"\xff\xfej\0o\0b\0", "UTF-8"),
        (json.dumps({"name": "x", "gpu": 2}), "gpus"),
        (json.dumps({"name": "x", "uuids": [gpu_uuid("unknown")]}), gpu_uuid("unknown")),
        (" " * 20_000_000, "limit"),
    ],
    ids=["unclosed", "empty", "utf-16", "misspelt", "unknown-uuid", "huge"],
)
def test_a_bad_job_names_its_cause_and_changes_nothing(api, body, cause):
    api.add_node()
    events = Event.objects.count()
    assert cause.lower() in api.post("/jobs", body, 422)["detail"].lower()
    assert (Job.objects.count(), Event.objects.count()) == (0, events)


def test_sending_a_job_again_returns_it(api):
    api.add_node()
    first, again = api.submit("train"), api.submit("train")
    assert (first["reused"], again["reused"]) == (False, True)
    assert (again["id"], again["allocations"]) == (first["id"], first["allocations"])


def test_a_name_is_per_submitter_and_free_once_its_job_ends(api):
    api.add_node()
    first = api.submit("train")
    assert Api("other", "submitter").submit("train")["id"] != first["id"]
    api.stop(first)
    assert api.submit("train")["id"] != first["id"]


def test_other_content_under_a_live_name_needs_replace(api):
    api.add_node(gpus=2)
    old = api.submit("train", gpus=2)
    behind = api.submit("behind", gpus=2, priority=10)
    assert "replace=true" in api.post("/jobs", {"name": "train"}, 409)["detail"]
    new = api.post("/jobs?replace=true", {"name": "train"})
    assert [api.job(job)["state"] for job in (old, new, behind)] == ["stopped", "placed", "queued"]


def test_a_refused_replacement_leaves_the_old_job_running(api):
    api.add_node()
    old = api.submit("train")
    api.post("/jobs?replace=true", {"name": "train", "uuids": [gpu_uuid("unknown")]}, 422)
    assert api.job(old)["state"] == "placed"


@pytest.mark.parametrize(("codes", "state"), [((0, 0, 0), "complete"), ((0, 3, 0), "failed")])
def test_each_instance_runs_once_and_then_the_job_ends(api, codes, state):
    api.add_node(gpus=2)
    job = api.submit("batch", count=3)
    assert (job["state"], len(job["allocations"]), job["outlook"] is None) == ("placed", 2, False)
    for instance, code in enumerate(codes):
        assert api.job(job)["state"] == "placed"
        assert api.finish(job, code, instance)["exit_code"] == code
    assert (api.job(job)["state"], len(api.job(job)["allocations"])) == (state, 3)


def test_finishing_again_is_harmless_only_with_the_same_code(api):
    api.add_node()
    job = api.submit("train")
    assert api.finish(job) == api.finish(job)
    api.post(f"/allocations/{job['allocations'][0]['id']}/finish", {"exit_code": 1}, 409)
    assert api.stop(job)["state"] == "complete"


def test_a_system_job_follows_nodes_as_they_join(api):
    api.add_node("n1")
    job = api.post("/jobs", nomad_job("monitor", type="system"))
    assert job["reason"] is None
    api.add_node("n2")
    assert [each["node"] for each in api.job(job)["allocations"]] == ["n1", "n2"]
    api.finish(job, instance=0)
    api.finish(job, instance=1)
    assert api.job(job)["state"] == "complete"


def test_a_plan_changes_nothing_and_is_what_a_submission_gets(api):
    api.add_node("n1")
    api.add_node("n2")
    events = Event.objects.count()
    plan = api.post("/jobs/plan", {"name": "train", "gpus": 2})
    assert api.post("/jobs/plan?node=n2", {"name": "train"})["allocations"][0]["node"] == "n2"
    assert (plan["fits"], Event.objects.count()) == (True, events)
    assert gpus_of(plan) == gpus_of(api.submit("train", gpus=2))
    api.post("/jobs/plan?node=n3", {"name": "train"}, 404)


def test_variables_come_from_the_query(api):
    api.add_node()
    job = 'variable "cards" { default = 1 }\n' + nomad_job("train", gpus="var.cards")
    assert len(gpus_of(api.post("/jobs?var=cards=3", job))) == 3
    assert "cards=VALUE" in api.post("/jobs?var=cards", job, 422)["detail"]


def test_replace_cannot_stop_another_teams_job_under_the_same_token_name(api):
    api.add_node()
    job = Api("ci", "submitter", "vision").submit("train")
    Api("ci", "submitter", "speech").post("/jobs?replace=true", {"name": "train"}, 409)
    assert api.job(job)["state"] == "placed"

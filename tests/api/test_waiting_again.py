"""A job whose placed instances have ended while its others wait."""

from importlib import import_module

import pytest
from django.apps import apps
from django.db import connection

from scheduling.models import Job


@pytest.fixture
def job(api):
    """Its first instance has finished, and its second has nowhere to go."""
    api.add_node(gpus=1)
    job = api.submit("sweep", count=2)
    api.post("/nodes/n1/cordon", {"reason": "fans"})
    assert api.job(job)["state"] == "placed"
    api.finish(job)
    return job


def test_it_waits_until_its_next_instance_is_placed(api, job):
    assert api.job(job)["state"] == "queued"
    assert (len(api.items("/jobs?state=queued")), api.items("/jobs?state=placed")) == (1, [])
    assert "gpuledger_queue_depth 1" in api.client.get("/metrics").text
    api.post("/nodes/n1/uncordon", {})
    assert (api.job(job)["state"], len(api.job(job)["allocations"])) == ("placed", 2)
    api.finish(job, instance=1)
    assert api.job(job)["state"] == "complete"


def test_one_that_was_stored_as_placed_is_corrected(api, job):
    api.add_node("n2", gpus=1, model="NVIDIA T4")
    api.finish(job, instance=1)
    holding, stale = (api.submit(name, count=2) for name in ("holding", "stale"))
    Job.objects.filter(in_queue=True).update(state="placed")
    migration = import_module("scheduling.migrations.0006_waiting_jobs")
    migration.show_as_waiting(apps, connection.schema_editor())
    assert [api.job(e)["state"] for e in (job, holding, stale)] == ["complete", "placed", "queued"]

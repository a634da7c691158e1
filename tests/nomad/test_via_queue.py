"""Where a job that is handed over may be placed."""

import json
from datetime import timedelta

from django.utils import timezone

from accounts.roles import COMMAND_LINE
from accounts.services import set_quota
from tests.api_client import gpus_of
from tests.nomad.mirrored import A, B, C, D, gpu_job
from tests.shared import shared_file


def test_handed_over_jobs_and_others_keep_to_their_own_nodes(handed):
    own = handed.api.add_node("own")
    assert gpus_of(handed.api.submit("plain", gpus=4)) == sorted(own)
    assert "via prod" in handed.api.submit("pinned", gpus=1, uuids=[A])["reason"]
    handed.api.add_node("spare")
    job = handed.submit(count=5)
    assert (gpus_of(job), "mirror prod" in job["reason"]) == (sorted([A, B, C, D]), True)


def test_it_waits_for_what_nomad_holds_or_keeps_back(handed):
    handed.rig.run(gpu_job("theirs", gpus=0).replace("resources {", "resources {\nmemory = 262000"))
    handed.sync()
    job = handed.submit()
    assert (job["state"], job["outlook"]) == ("queued", "capacity")
    handed.rig.set_eligible("n1", False)
    handed.rig.stop("theirs")
    assert "n1 is ineligible in Nomad" in handed.sync(job)["reason"]
    handed.rig.set_eligible("n1", True)
    handed.api.call("PATCH", "/mirrors/prod", {"may": []})
    assert "may place" in handed.sync(job)["reason"]
    handed.cluster.allow("place")
    assert handed.api.job(job)["state"] == "placed"


def test_a_quota_binds_it(handed):
    handed.submit("first", "&team=vision")
    set_quota(team="vision", gpus=1, actor=COMMAND_LINE)
    assert "quota of 1 GPU" in handed.submit("second", "&team=vision")["reason"]


def test_booked_cards_are_kept_for_the_jobs_of_their_booking(handed):
    to = (timezone.now() + timedelta(hours=1)).isoformat()
    booking = handed.api.post("/bookings", {"gpus": 3, "to": to})
    assert (booking["via"], handed.submit("other", gpus=2)["state"]) == ("prod", "queued")
    handed.api.post(f"/jobs?booking={booking['id']}", {"name": "plain", "gpus": 1}, status=422)
    job = handed.running(query=f"&booking={booking['id']}", gpus=3)
    assert handed.in_nomad(job)[0].uuids == booking["gpus"]

    own = handed.api.add_node("own", gpus=1)
    assert handed.api.post("/bookings", {"to": to})["gpus"] == own


def test_the_pinned_example_is_placed_by_nomad_as_it_is_written(handed):
    fleet = json.loads(shared_file("nomad/examples/fleet-2070.json").read_text())
    text = shared_file("nomad/examples/pinned-2070.nomad.hcl").read_text()
    handed.rig.add_nodes(fleet["nodes"])
    handed.sync()
    [theirs] = handed.in_nomad(handed.sync(handed.api.post("/jobs?via=prod", text)))
    assert len(theirs.uuids) == 2
    assert all(uuid in text for uuid in theirs.uuids)

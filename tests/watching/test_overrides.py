"""An operator's word on who hands out a node's GPUs, and what a cordon means there."""

import subprocess

import pytest

from inventory.watched_nodes import cordon_advice
from tests.api_client import Api
from tests.dashboard.browser import last_event, send, sign_in


def test_nothing_is_placed_on_a_node_that_an_operator_marks_as_watched(api):
    api.add_node()
    node = api.post("/nodes/n1/watch", {"override": "slurm", "reason": "shared with the lab"})
    assert (node["watched_by"], node["watch_override"]) == ("slurm", "slurm")
    event = last_event("node.watch_changed")
    assert (event.actor, event.reason) == ("token:ops", "shared with the lab")
    job = api.submit("train")
    assert (job["state"], "watched" in job["reason"]) == ("queued", True)
    assert api.post("/nodes/n1/watch", {"override": None})["watched_by"] is None
    assert api.job(job)["state"] == "placed"


def test_an_override_needs_an_operator_and_a_known_word(api):
    api.add_node()
    Api("dev", "submitter").post("/nodes/n1/watch", {"override": "none"}, 403)
    assert "slurm, none" in api.post("/nodes/n1/watch", {"override": "pbs"}, 422)["detail"]
    assert "override" in api.post("/nodes/n1/watch", {}, 422)["detail"]


def test_the_admin_sets_an_override(api):
    api.add_node()
    operator = sign_in("ops", "operator")
    send(operator, operator.get("/admin/inventory/node/n1/change/"), watch_override="kubernetes")
    assert api.get("/nodes/n1")["watched_by"] == "kubernetes"
    assert last_event("node.watch_changed").actor == "user:ops"


@pytest.mark.parametrize(
    ("scheduler", "command"),
    [
        ("kubernetes", "kubectl drain --ignore-daemonsets -- n1"),
        ("slurm", "scontrol update NodeName=n1 State=DRAIN 'Reason=loud fan'"),
        ("nomad", "nomad node drain -enable -self"),
    ],
)
def test_a_cordon_on_a_watched_node_is_advisory(api, scheduler, command):
    a, *_ = api.add_node()
    assert api.post("/nodes/n1/cordon", {"reason": "loud fan"})["cordon_advice"] is None
    advice = api.post("/nodes/n1/watch", {"override": scheduler})["cordon_advice"]
    assert (advice["command"], "advisory" in advice["text"]) == (command, True)
    assert api.post("/nodes/n1/uncordon")["cordon_advice"] is None
    api.post(f"/gpus/{a}/cordon", {"reason": "loud fan"})
    assert api.get("/nodes/n1")["cordon_advice"] == advice


def test_a_reason_reaches_the_drain_command_as_one_plain_argument():
    command = cordon_advice("slurm", "n1", "it's $(echo hot);\n\x1b`echo x`").command
    shell = f"scontrol() {{ printf '%s\\n' \"$@\"; }}; {command}"
    arguments = subprocess.check_output(["sh", "-c", shell], text=True).splitlines()
    assert arguments[1:] == ["NodeName=n1", "State=DRAIN", "Reason=it's $(echo hot);  `echo x`"]

"""An operator mends a drifting allocation under a real Nomad client, from its finding."""

import json
import re
import shlex

import pytest

from tests.story.processes import until
from tests.watching.nomad import nomad
from tests.watching.sandbox import CGROUPS
from tests.watching.site import Site


@pytest.mark.system
def test_a_restart_gives_a_task_its_card_back_and_the_findings_command_stops_it():
    with nomad() as cluster:
        site = Site(cluster.box)
        site.post("/mirrors", {"name": "prod", "url": "http://127.0.0.1:4646", "may": ["stop"]})
        placed = cluster.submit("train", main=1)
        until(lambda: site.post("/mirrors/prod/sync", status=None).get("synced_at") and site.live())
        before = site.wait_for(train="verified")["train"]

        def shown():
            return json.loads(cluster.run("alloc", "status", "-json", placed["ID"]))

        def restarts_asked():
            return [e for e in shown()["TaskStates"]["main"]["Events"] if "Restart S" in e["Type"]]

        [fence] = (CGROUPS / "devices" / cluster.box.cgroup).rglob(f"{placed['ID']}.main")
        (fence / "devices.deny").write_text("a")
        site.wait_for(train="drift")
        [finding] = site.findings()
        action = site.post(f"/findings/{finding['id']}/restart")
        until(restarts_asked, lambda: site.get(f"/scheduler-actions/{action['id']}"))
        cluster.kill(placed)  # it ignores Nomad's signal
        until(lambda: site.get(f"/scheduler-actions/{action['id']}")["finished_at"])
        after = site.wait_for(train="verified")["train"]
        assert (after["id"], after["gpus"], site.findings()) == (before["id"], before["gpus"], [])
        assert len(restarts_asked()) == 1

        restart, stop = map(shlex.split, re.findall(r"`(nomad [^`]*)`", finding["next_step"]))
        assert restart == ["nomad", "alloc", "restart", "-namespace=default", placed["ID"]]
        cluster.run(*stop[1:])
        assert shown()["DesiredStatus"] == "stop"

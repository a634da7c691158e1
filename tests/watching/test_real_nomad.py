"""The manual's walk-through for a Nomad client with no mirror."""

import pytest

from tests.watching.nomad import nomad
from tests.watching.site import Site


@pytest.mark.system
def test_tasks_become_allocations_that_are_checked():
    with nomad() as cluster:
        site = Site(cluster.box)
        assert site.poll()["watched_by"] == "nomad"
        placed = cluster.submit("train", main=2, log=0)
        given = placed["AllocatedResources"]["Tasks"]["main"]["Devices"][0]["DeviceIDs"]
        train = site.wait_for(train="verified")["train"]
        assert (train["tasks"], site.findings()) == ({"main": sorted(given)}, [])
        assert 0 <= min(site.ages()) <= max(site.ages()) < 600

        cluster.box.stop(cluster.client)
        site.restart_agent()
        assert site.poll()["watched_by"] == "nomad"
        cluster.start_client()
        assert site.wait_for(train="verified")["train"]["id"] == train["id"]

        # Older releases give its cards to the next job while it is still on its way out.
        cluster.run("job", "stop", "-detach", "train")
        cluster.submit("next", main=2)
        live = site.wait_for(train="verified", next="verified")
        assert (bool(live["train"]["stopping_since"]), site.findings()) == (True, [])
        cluster.kill(placed)
        site.wait_for(next="verified")

"""A mirror that the last release stored carries on after an upgrade."""

import shutil

from tests.api_client import node
from tests.nomad.clients import node_id
from tests.nomad.mirrored import clear, gpu_job
from tests.released.release import check_out
from tests.story.clients import HttpApi
from tests.story.conftest import install  # noqa: F401
from tests.story.processes import until


def test_a_released_mirror_keeps_its_records_and_acts_only_once_it_may(
    nomad,
    install,  # noqa: F811
    tmp_path,
    request,
):
    def eligibility():
        return nomad.api("GET", f"/v1/node/{node_id('n1')}")["SchedulingEligibility"]

    request.addfinalizer(lambda: clear(nomad))
    nomad.add_nodes([node("n1")])
    nomad.run(gpu_job("train"))
    site = install("released", program=check_out(tmp_path / "code"))
    site.up()
    api = site.api("root", "admin")
    api.post("/mirrors", {"name": "prod", "url": nomad.url, "token": nomad.token})
    api.post("/mirrors/prod/sync")
    api.post("/nodes/n1/cordon", {"reason": "new rails"})
    [allocation] = api.items("/allocations")

    assert site.server.stop() == 0
    shutil.copytree(site.data, (site := install("upgraded")).data)
    site.up()
    api = HttpApi(site.url, api.token)
    mirror = api.post("/mirrors/prod/sync")
    assert (mirror["kind"], mirror["may"], mirror["warnings"]) == ("nomad", [], [])
    assert [(e["id"], e["ended_at"]) for e in api.items("/allocations")] == [
        (allocation["id"], None)
    ]
    shown = api.get("/nodes/n1")
    assert (shown["watched_by"], shown["removal"]["state"]) == ("nomad", "not_allowed")
    api.call("PATCH", "/mirrors/prod", {"may": ["cordon"]})
    until(lambda: api.get("/nodes/n1")["removal"]["state"] == "out")
    assert eligibility() == "ineligible"

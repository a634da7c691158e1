"""A real agent that loses a card, with a running server and a real Nomad, and nobody's help."""

import re

from tests.nomad.clients import node_id
from tests.nomad.mirrored import clear, least_policy
from tests.nvml_stub import stub
from tests.story.conftest import install, site  # noqa: F401
from tests.story.processes import until


def test_a_lost_card_makes_its_node_ineligible_until_it_is_back(nomad, site, tmp_path, request):  # noqa: F811
    def eligibility():
        return nomad.api("GET", f"/v1/node/{node_id('n1')}")["SchedulingEligibility"]

    request.addfinalizer(lambda: clear(nomad))
    cards = stub.copy_node("rtx2070s-x4.ini", tmp_path)
    uuids = re.findall(r"^uuid = (.+)$", cards.read_text(), re.M)
    nomad.add_nodes([{"name": "n1", "gpus": [{"uuid": e, "model": "RTX 2070"} for e in uuids]}])
    site.up()
    api, (token, _) = site.api("root", "admin"), nomad.make_token(least_policy("cordon"))
    variables = stub.environment(stub.build(tmp_path / "nvml"), cards)
    site.join("gpu-box", site.token("nodes", "agent"), **variables).wait_for("with 4 GPUs")
    api.wait_for_node("gpu-box", "ready")
    api.post("/mirrors", {"name": "prod", "url": nomad.url, "token": token, "may": ["cordon"]})
    api.post("/mirrors/prod/sync")

    stub.append(cards, "[gpu a]", "fault = GPU_IS_LOST")
    until(lambda: eligibility() == "ineligible")
    until(lambda: api.get("/nodes/gpu-box")["removal"]["state"] == "out")
    [finding] = api.items("/findings?open=true")
    assert "gpuledger made gpu-box ineligible in Nomad" in finding["next_step"]

    stub.append(cards, "[gpu a]", "fault = OK")
    until(lambda: eligibility() == "eligible")
    until(lambda: api.get("/nodes/gpu-box")["removal"] is None)

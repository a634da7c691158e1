"""The manual's walk-through, against a running server and a real Nomad."""

import os
import re
import subprocess
from pathlib import Path

from tests.api_client import node
from tests.nomad.clients import node_id
from tests.nomad.front import in_front_of
from tests.nomad.mirrored import A, B, clear, gpu_job
from tests.nomad.server import nomad_binary
from tests.nvml_stub import stub
from tests.story.conftest import (  # noqa: F401
    either_site,
    four_cards,
    install,
    postgresql_server,
    postgresql_url,
    redis_url,
    site,
)
from tests.story.installation import CHECKOUT
from tests.story.processes import until


def walk_through(*headings, **variables):
    sections = (CHECKOUT / "docs/other-schedulers.md").read_text().split("\n## ")
    chosen = [next(each for each in sections if each.startswith(head)) for head in headings]
    script = "".join(re.findall(r"```sh\n(.*?)```", "".join([sections[0], *chosen]), re.S))
    path = f"{Path(nomad_binary()).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-ec", script], env={"PATH": path, **variables}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_walk_through_finds_a_wrong_card_and_the_mirror_keeps_up(nomad, either_site, request):  # noqa: F811
    request.addfinalizer(lambda: clear(nomad))
    nomad.add_nodes([node("n1")])
    avoiding = nomad.run(gpu_job("avoid", ("ids", "!=", f"{A},{B}"), count=4, type="batch"))
    api = either_site.api("root", "admin")
    variables = {
        "NOMAD_ADDR": nomad.url,
        "NOMAD_TOKEN": nomad.token,
        "GPULEDGER_URL": either_site.url,
        "GPULEDGER_TOKEN": api.token,
    }
    printed = walk_through("Mirror a Nomad cluster", **variables)
    assert printed.count('"kind":"constraint"') == 2
    nomad.set_status(avoiding.allocations, "complete")
    until(lambda: not api.items("/findings?open=true"))

    def eligibility():
        return nomad.api("GET", f"/v1/node/{node_id('n1')}")["SchedulingEligibility"]

    printed = walk_through("Let the mirror act", "Take bad cards out of service", **variables)
    assert '"state":"dry_run"' in printed
    until(lambda: eligibility() == "ineligible")
    api.post("/nodes/n1/uncordon")
    until(lambda: eligibility() == "eligible")

    # The server stops while Nomad holds a query of its own.
    with in_front_of(nomad.url) as front:
        api.call("PATCH", "/mirrors/prod", {"url": front.url, "token": nomad.token})
        until(lambda: any("wait" in each.url.params for each in list(front.requests)))
        assert either_site.server.stop() == 0
    assert nomad.token not in either_site.server.output


def test_a_real_agent_takes_over_a_mirrored_machine(nomad, site, four_cards, request):  # noqa: F811
    request.addfinalizer(lambda: clear(nomad))
    uuids = re.findall(r"^uuid = (.+)$", (stub.NODES / "rtx2070s-x4.ini").read_text(), re.M)
    model = "NVIDIA GeForce RTX 2070 SUPER"
    nomad.add_nodes([{"name": "n1", "gpus": [{"uuid": each, "model": model} for each in uuids]}])
    nomad.run(gpu_job("train"))
    site.up()
    api = site.api("root", "admin")
    api.post("/mirrors", {"name": "prod", "url": nomad.url, "token": nomad.token})
    api.post("/mirrors/prod/sync")
    site.join("gpu-box", site.token("nodes", "agent"), **four_cards).wait_for("with 4 GPUs")
    api.wait_for_node("gpu-box", "ready")
    assert api.post("/mirrors/prod/sync")["warnings"] == []
    assert api.get("/nodes/n1")["state"] == "retired"
    assert [each["node"] for each in api.items("/allocations")] == ["gpu-box"]
    assert [each for each in api.items("/findings") if each["kind"] == "hardware"] == []

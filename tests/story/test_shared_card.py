"""Two commands share a card, under a real server, agent and client."""

import csv
import shutil

import pytest

from tests.nvml_stub import stub
from tests.story.incident import A
from tests.story.processes import until

pytestmark = pytest.mark.system


def test_sharers_run_side_by_side_and_the_greedy_one_is_named(site, tmp_path):
    node = shutil.copy(stub.NODES / "rtx2070s-x4.ini", tmp_path / "node.ini")
    cards = stub.environment(stub.build(tmp_path), node)
    site.up()
    api = site.api()
    site.join("gpu-1", site.token("nodes", "agent"), **cards).wait_for("with 4 GPUs")
    api.wait_for_node("gpu-1", "ready")
    uses = {}

    def use(pid, mib):
        uses[pid] = mib
        listed = ", ".join(f"{pid}:{mib}" for pid, mib in uses.items() if mib)
        stub.append(node, "[gpu a]", f"compute_processes = {listed}")

    def start(name):
        token = site.token(name, "submitter", "--user", name)
        options = "--name", name, "--uuid", A, "--gpu-memory", "3GiB"
        command = "sh", "-c", f"echo pid=$$ runs; exec tail -f --pid={site.server.pid} /dev/null"
        login = {"GPULEDGER_URL": site.url, "GPULEDGER_NODE": "gpu-1", "GPULEDGER_TOKEN": token}
        run = site.start("run", *options, "--", *command, **cards, **login).wait_for(" runs")
        use(pid := int(run.output.partition("pid=")[2].split()[0]), 1024)
        return pid

    def verified():
        return [each["job_name"] for each in api.items("/allocations?verdict=verified")]

    first, _ = start("one"), start("two")
    until(lambda: len(verified()) == 2)
    assert api.items("/findings") == []

    use(first, 6000)
    [finding] = until(lambda: api.items("/findings?open=true"))
    assert (finding["kind"], finding["severity"]) == ("over_share", "critical")
    assert "one of one uses 6,000 MiB" in finding["summary"]
    assert "two of two (3 GiB)" in finding["summary"]

    use(first, 3072)
    until(lambda: not api.items("/findings?open=true"))

    one, two = sorted(api.items("/jobs"), key=lambda each: each["name"])
    use(first, 0)
    api.stop(one)
    until(lambda: api.job(one)["allocations"][0]["ended_at"])
    assert not api.job(two)["allocations"][0]["ended_at"]
    assert len(api.items("/findings")) == 1
    rows = csv.DictReader(api.client.get("/api/v1/export/usage.csv?by=user").text.splitlines())
    # If a poll is late, the row of no user has the unheld cards' unobserved hours.
    holders = [each["user"] for each in rows if each["user"] or float(each["gpu_hours"])]
    assert holders == ["one", "two"]
    assert "Traceback" not in site.server.output

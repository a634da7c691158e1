"""A real agent drains its node in a real Slurm, and leaves other people's drains alone."""

import json
import sys
import time
from pathlib import Path

import pytest

import gpuledger_agent
from tests.nvml_stub import stub
from tests.story.processes import until
from tests.watching.sandbox import A
from tests.watching.site import URL, Site
from tests.watching.slurm import slurm

pytestmark = pytest.mark.system

# What the agent does with a request from the server.
ASK = """
import json, sys
from gpuledger_agent.schedulers.slurm_drain import Drainer
print(json.dumps(vars(Drainer().answer(*sys.argv[1:]))))
"""
SYSTEMD_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"


@pytest.fixture(scope="module")
def running():
    with slurm("RebootProgram=/bin/true", "NodeName=rack2 NodeAddr=127.0.0.2 Port=1") as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    yield running
    assert "DRAIN" not in running.node("rack2")[0]
    running.cancel_all()
    running.update("State=DRAIN", "Reason=so that it can be resumed")
    running.update("State=RESUME")


def ask(cluster, method, reason=""):
    source = Path(gpuledger_agent.__file__).parents[1]
    return json.loads(cluster.box.run(sys.executable, "-c", ASK, method, reason, PYTHONPATH=source))


def is_drained(cluster):
    return "DRAIN" in cluster.node()[0]


def install(site, flag):
    """Runs the installer, and then its command with nothing but what systemd's unit gives it."""
    box = site.box
    box.stop(site.agent)
    bearer = f"Authorization: Bearer {site.token}"
    box.run("curl", "-sf", "-H", bearer, "-o", "agent.pyz", f"{URL}/api/v1/agent.pyz")
    nvml = stub.environment(box.folder / "nvml", site.cards)
    where = ["--no-service", "--root", box.folder, "--state-dir", "agent"]
    said = box.run(sys.executable, "agent.pyz", "install", *where, flag, **nvml)
    site.agent = box.start(
        "sh", "-c", f"exec env {said.splitlines()[-1]}", **nvml, PATH=SYSTEMD_PATH
    )
    until(lambda: "state" in site.post("/nodes/n1/poll", status=None), lambda: site.agent.output)


def removal_becomes(site, state):
    def removal():
        return site.poll()["removal"] or {"state": None}

    until(lambda: removal()["state"] == state, removal)
    return removal()


def test_a_node_is_drained_while_a_card_is_bad_if_its_root_allows_that(cluster):
    site = Site(cluster.box)
    job = cluster.submit("--gres=gpu:1")
    stub.append(site.cards, "[gpu a]", "xids = 79")
    assert "--drain-slurm" in removal_becomes(site, "not_allowed")["text"]
    assert not is_drained(cluster)

    install(site, "--drain-slurm")
    removal_becomes(site, "out")
    assert is_drained(cluster)
    assert cluster.node()[1].startswith(f"gpuledger: {A}")
    waiting = cluster.run("sbatch", "--parsable", "-o", "/dev/null", "--wrap", "sleep 600")

    def state_of(id):
        return cluster.run("squeue", "-ho", "%T", "-j", id)

    assert (state_of(job), state_of(waiting)) == ("RUNNING", "PENDING")
    site.post(f"/gpus/{A}/clear-fault", {"reason": "reseated"})
    removal_becomes(site, None)
    assert not is_drained(cluster)
    done = [(each["kind"], each["state"]) for each in site.items("/scheduler-actions")]
    assert sorted(done) == [("give_back", "done"), ("take_out", "done")]

    site.post("/nodes/n1/cordon", {"reason": "fans"})
    removal_becomes(site, "out")
    install(site, "--no-drain-slurm")
    site.post("/nodes/n1/uncordon")
    command = removal_becomes(site, "not_allowed")["command"]
    assert is_drained(cluster)
    cluster.run("sh", "-c", command)
    assert not is_drained(cluster)


@pytest.mark.parametrize("state", ["DRAIN", "FAIL"])
def test_a_persons_drain_is_neither_changed_nor_lifted(cluster, state):
    cluster.update(f"State={state}", "Reason=gpuledger: new disks")
    for method in ("PUT", "DELETE"):
        answer = ask(cluster, method, "Xid 79")
        assert (answer["is_ours"], answer["is_theirs"]) == (False, True)
        assert state in cluster.node()[0]
        assert cluster.node()[1] == "gpuledger: new disks"


@pytest.mark.parametrize("edit", ["new disks", "{} and new disks", "{}\nand new disks"])
def test_a_person_takes_our_drain_over_by_changing_its_reason(cluster, edit):
    ours = ask(cluster, "PUT", "Xid 79")["reason"]
    cluster.update("State=DRAIN", f"Reason={edit.format(ours)}")
    assert ask(cluster, "DELETE")["is_theirs"]
    assert is_drained(cluster)


def test_the_servers_reason_stays_a_reason(cluster):
    assert ask(cluster, "PUT", "Xid 79")["is_ours"]
    assert ask(cluster, "PUT", '" NodeName=rack2 State=DOWN\n$(id) ' + "x" * 999)["is_ours"]
    assert cluster.node()[1].startswith("gpuledger: NodeName rack2 State DOWN (id) xx")
    assert len(cluster.node()[1]) < 200
    assert not ask(cluster, "DELETE")["is_ours"]
    assert not is_drained(cluster)


def test_our_drain_outlasts_a_reboot_and_is_lifted_only_after_it(cluster):
    ask(cluster, "PUT", "Xid 79")
    cluster.run("scontrol", "reboot", "rack1")
    until(lambda: "REBOOT_ISSUED" in cluster.node()[0], cluster.node)
    assert ask(cluster, "DELETE")["is_ours"]
    cluster.box.stop(cluster.slurmd)
    assert "slurmd is not running" in ask(cluster, "DELETE")["error"]
    time.sleep(2)  # Slurm counts in seconds, and a boot must come after its request
    cluster.start_slurmd("-b")
    until(lambda: "DOWN" not in cluster.node()[0], cluster.node)
    assert is_drained(cluster)
    assert ask(cluster, "DELETE")["error"] == ""
    assert not is_drained(cluster)

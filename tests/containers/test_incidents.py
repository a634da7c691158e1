"""A real server polls a real agent, which sees real containers and the NVML stub."""

import sys
import uuid
from contextlib import closing

import pytest

from gpuledger_agent.workloads.allocation_fd import open_allocation_fd
from tests.containers import bpf
from tests.containers.node import move
from tests.containers.podman import IMAGE, make_device
from tests.containers.test_host_processes import WORKER
from tests.nvml_stub import stub
from tests.story.installation import Installation


@pytest.fixture(scope="module")
def api(shared_rig, tmp_path_factory):
    """It polls only when told to, so each test shows what one poll does."""
    folder = tmp_path_factory.mktemp("site")
    with closing(Installation(folder, GPULEDGER_POLL_SECONDS="600")) as site:
        site.up()
        site.join("n1", site.token("nodes", "agent"), **shared_rig.environment).wait_for("4 GPUs")
        api = site.api()
        api.post("/nodes/n1/poll")  # the poll that follows a join may not have finished
        yield api


@pytest.fixture
def ledger(api, shared_rig):
    ledger = Ledger(api, shared_rig)
    yield ledger
    shared_rig.remove()
    for label in "abcd":
        ledger.on_gpu(label, "none")
        ledger.on_gpu(label, "none", kind="graphics")
    for job in ledger.jobs:
        api.stop(job)
    assert ledger.poll() == []


class Ledger:
    def __init__(self, api, rig):
        self.api, self.rig, self.jobs = api, rig, []

    def allocate(self, *cards):
        self.jobs.append(self.api.submit(uuid.uuid4().hex, uuids=[each.uuid for each in cards]))
        [allocation] = self.jobs[-1]["allocations"]
        return allocation

    def start(self, allocation, *cards):
        return self.rig.run(*(f"--device={each.cdi_name}" for each in cards), **allocation["env"])

    def on_gpu(self, label, pids, kind="compute"):
        stub.append(self.rig.node, f"[gpu {label}]", f"{kind}_processes = {pids}")

    def poll(self):
        """The open findings on the rig's cards."""
        self.api.post("/nodes/n1/poll")
        return [each for each in self.api.items("/findings?open=true") if each["gpus"]]

    def verdict(self, allocation):
        now = self.api.get(f"/allocations/{allocation['id']}")
        assert now["ended_at"] is None
        return now["verdict"], now["basis"]

    def is_offered(self, card):
        return self.api.post("/jobs/plan", {"name": "plan", "uuids": [card.uuid]})["fits"]


def test_incident_11_allocated_a_and_seen_b(ledger):
    a, b, *_ = ledger.rig.cards
    allocation = ledger.allocate(a)
    ledger.start(allocation, b)
    [finding] = ledger.poll()
    assert (finding["kind"], finding["allocation"]) == ("mismatch", allocation["id"])
    assert (finding["missing"], finding["unexpected"]) == ([a.uuid], [b.uuid])
    assert ledger.verdict(allocation) == ("drift", "access")


def test_incident_12_an_extra_card_is_worse_once_it_has_a_holder(ledger):
    a, b, *_ = ledger.rig.cards
    ledger.start(ledger.allocate(a), a, b)
    [before] = ledger.poll()
    assert (before["missing"], before["unexpected"]) == ([], [b.uuid])
    ledger.allocate(b)
    [after] = ledger.poll()
    assert after["id"] == before["id"]
    assert (before["severity"], after["severity"]) == ("warning", "critical")
    assert ledger.jobs[1]["name"] in after["summary"]


def test_incident_13_the_variables_say_b_and_the_process_runs_on_a(ledger, node):
    a, b, *_ = ledger.rig.cards
    allocation = ledger.allocate(b)
    process = node.spawn(variables=allocation["env"] | {"CUDA_VISIBLE_DEVICES": b.uuid})
    ledger.on_gpu("a", process.pid)
    [finding] = ledger.poll()
    assert (finding["kind"], finding["unexpected"]) == ("mismatch", [a.uuid])
    assert ledger.verdict(allocation) == ("drift", "use")
    process.kill()


def test_incident_14_index_0_is_nvidia2_and_control_devices_are_no_gpus(ledger, tmp_path):
    a = ledger.rig.cards[0]
    assert a.file.name == "nvidia2"
    control = f"{make_device(tmp_path / 'ctl', 255)}:/dev/nvidiactl"
    uvm = f"{make_device(tmp_path / 'uvm', 0, major=510)}:/dev/nvidia-uvm"
    allocation = ledger.allocate(a)
    ledger.rig.run(*(f"--device={each}" for each in (a.device, control, uvm)), **allocation["env"])
    assert ledger.poll() == []
    assert ledger.verdict(allocation) == ("verified", "access")


def test_incident_15_a_container_with_no_allocation_sees_every_card(ledger):
    cards = ledger.rig.cards
    container = ledger.start({"env": {"NVIDIA_VISIBLE_DEVICES": "all"}}, *cards)
    ledger.on_gpu("a", container.pid)
    [finding] = ledger.poll()
    assert finding["kind"] == "unmanaged"
    assert [ledger.is_offered(card) for card in cards] == [False, True, True, True]
    rule = ledger.api.post("/allow-list", {"field": "image", "pattern": IMAGE})
    assert ledger.poll() == []
    ledger.api.delete(f"/allow-list/{rule['id']}")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_incident_16_a_withdrawn_rule_is_access_lost(ledger, node, version):
    a = ledger.rig.cards[0]
    allocation = ledger.allocate(a)
    container, cgroup = ledger.start(allocation, a), node.cgroup("unified")
    bpf.deny(cgroup)
    move(container.pid, cgroup)
    assert (ledger.poll(), ledger.verdict(allocation)) == ([], ("verified", "access"))
    container.withdraw(a) if version == "v1" else bpf.deny(cgroup, a)
    [finding] = ledger.poll()
    assert (finding["kind"], finding["gpus"]) == ("access_lost", [a.uuid])
    assert "recreate" in finding["next_step"].lower()
    assert ledger.api.get(f"/gpus/{a.uuid}")["allocation"] == allocation["id"]


def test_incident_17_the_container_reports_an_nvml_error_and_the_host_is_fine(ledger):
    a = ledger.rig.cards[0]
    allocation = ledger.allocate(a)
    ledger.start(allocation, a)
    assert ledger.poll() == []
    ledger.api.report(ledger.jobs[0], "Failed to initialize NVML: Unknown Error\n")
    [finding] = ledger.poll()
    assert finding["kind"] == "access_lost"
    assert not ledger.is_offered(a)


def test_incident_18_a_host_process_on_a_free_card(ledger, node):
    a = ledger.rig.cards[0]
    ledger.on_gpu("a", node.spawn(user="nobody").pid)
    [finding] = ledger.poll()
    assert (finding["kind"], finding["gpus"]) == ("unmanaged", [a.uuid])
    assert "nobody" in finding["summary"]
    assert not ledger.is_offered(a)
    ledger.on_gpu("a", "none")
    assert (ledger.poll(), ledger.is_offered(a)) == ([], True)


def test_incident_33_a_desktop_and_a_browser_are_no_finding(ledger, node):
    ledger.on_gpu("a", f"{node.spawn().pid}, {node.spawn(user='nobody').pid}", kind="graphics")
    assert ledger.poll() == []
    assert ledger.is_offered(ledger.rig.cards[0])


def test_incident_34_a_worker_that_overwrites_its_environment_stays_attributed(ledger, node):
    allocation = ledger.allocate(ledger.rig.cards[0])
    with open_allocation_fd(allocation["id"]) as mark:
        command = [sys.executable, "-ISc", f"{WORKER}work()"]
        worker = node.spawn(*command, variables=allocation["env"], pass_fds=mark)
    ledger.on_gpu("a", int(worker.stdout.readline()))
    assert (ledger.poll(), ledger.verdict(allocation)) == ([], ("verified", "use"))
    worker.kill()


def test_incident_36_a_recreated_container_keeps_its_gpus(ledger):
    a = ledger.rig.cards[0]
    allocation = ledger.allocate(a)
    container = ledger.start(allocation, a)
    assert ledger.poll() == []
    ledger.rig.remove(container)
    assert (ledger.poll(), ledger.poll(), ledger.is_offered(a)) == ([], [], False)
    ledger.start(allocation, a)
    assert (ledger.poll(), ledger.verdict(allocation)) == ([], ("verified", "access"))

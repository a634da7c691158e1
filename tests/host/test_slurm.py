"""Slurm 26.05, whose cgroups are named by SLUID. Each class has a cluster with its settings."""

import pytest

from tests.host.node import BLINK, CARDS, A, B, C, D, change_hardware
from tests.host.slurm import slurm

BY_MINOR = C, D, A, B


@pytest.fixture(scope="module")
def node(joined):
    """These tests do not wait for an idle ledger, as Slurm's jobs can take a minute to leave it."""
    joined.ensure_installed()
    yield joined
    joined.uninstall()  # or it would stay watched for minutes


@pytest.fixture(scope="class")
def running(request, node, member):
    with slurm(node.machine, member, request.cls.constrain_devices, request.cls.cards) as cluster:
        yield cluster


@pytest.fixture
def cluster(running, node):
    yield running
    change_hardware(node.machine)
    running.cancel_all()
    assert "Traceback" not in node.journal()


class TestADynamicNode:
    constrain_devices, cards = True, ()

    def test_the_cards_that_slurmd_finds_are_left_to_it(self, node, cluster):
        node.when(lambda: node.get()["watched_by"] == "slurm")
        ours = node.api.submit("ours", gpus=1)
        assert ours["state"] == "queued"
        node.api.stop(ours)
        job = cluster.submit("found", gpus=1)
        [uuid] = node.wait_for_verdict("found", "verified")["gpus"]
        assert [card.file for card in CARDS if card.uuid == uuid] == [job["opens"]]


class TestWithConstrainDevices:
    constrain_devices, cards = True, BY_MINOR

    def test_a_job_is_verified_by_what_its_cgroup_lets_it_open(self, node, cluster):
        assert cluster.submit("some", gpus=2)["opens"] == f"{C.file} {D.file}"
        allocation = node.wait_for_verdict("some", "verified")
        assert (set(allocation["gpus"]), allocation["basis"]) == ({C.uuid, D.uuid}, "access")
        node.when(lambda: not node.findings())

    def test_a_job_with_every_card_is_verified(self, node, cluster):
        cluster.submit("every", gpus=4)
        allocation = node.wait_for_verdict("every", "verified")
        assert (len(allocation["gpus"]), allocation["basis"]) == (len(CARDS), "access")

    def test_an_allocation_with_no_shell_is_recorded(self, node, cluster):
        node.machine.run("salloc -J bare --gres=gpu:1 --no-shell", cluster.user)
        assert node.wait_for_verdict("bare", "verified")["gpus"] == [C.uuid]

    def test_a_job_that_no_poll_saw_gets_its_verdict(self, node, cluster):
        with node.server_frozen():
            node.machine.run(f"srun -J brief --gres=gpu:1 {BLINK}", cluster.user)
        [allocation] = node.when(lambda: node.api.items("/allocations?q=brief&state=ended"))
        assert (allocation["gpus"], allocation["verdict"]) == ([C.uuid], "verified")


class TestWithoutConstrainDevices:
    constrain_devices, cards = False, CARDS

    def test_a_job_is_judged_by_the_cards_that_it_uses(self, node, cluster):
        job = cluster.submit("free", gpus=1)
        assert len(job["opens"].split()) == len(CARDS)
        node.compute(job["pid"], A)
        assert node.wait_for_verdict("free", "verified")["basis"] == "use"
        node.compute(job["pid"], A, D)
        assert node.wait_for_finding("mismatch")["unexpected"] == [D.uuid]


class TestWhereSlurmAndCudaNumberTheCardsDifferently:
    constrain_devices, cards = False, BY_MINOR

    def test_the_node_is_blamed_and_not_its_job(self, node, cluster):
        node.compute(cluster.submit("misled", gpus=1)["pid"], A)  # which is CUDA's device 0
        node.wait_for_finding("configuration")
        node.when(lambda: node.live("misled") and not node.problems())
        assert not node.live("misled")[0]["ever_drifted"]

"""The mirror of a real API server, with an agent whose answers the test supplies."""

import pytest

from gpuledger.integrations.mirrors import sync
from tests.kubernetes.mirrored import UUIDS, A, B, Mirrored, poll, running
from tests.polled import PolledNode


@pytest.fixture
def cluster(kubernetes_api, db, monkeypatch):
    """The mirror prod, not yet synced, of a cluster whose node n1 has GPUs A to D."""
    monkeypatch.setattr(sync, "WAIT_SECONDS", 1)
    cluster = Mirrored(kubernetes_api)
    cluster.add()
    cluster.add_node()
    return cluster


def test_a_pod_is_followed_from_its_claim_to_its_end(cluster):
    node = PolledNode()
    assert cluster.sync()["warnings"] == []
    pod = cluster.start("train", A, B, sidecar=True)
    cluster.follow(cluster.live)
    assert cluster.live() == {"train": sorted([A, B])}
    poll(node, running(pod, [A, B]), running(pod, [], "sidecar"))
    assert cluster.allocations()["train"]["verdict"] == "verified"
    cluster.finish("train", code=3)
    cluster.follow(lambda: not cluster.live())
    ended = cluster.allocations()["train"]
    assert (ended["ending"], ended["exit_code"], ended["verdict"]) == ("finished", 3, "verified")
    assert cluster.findings("") == []


def test_a_node_with_no_agent_is_described_by_its_slices(cluster):
    cluster.sync()
    assert cluster.nodes() == {"n1": ("kubernetes", "ready")}
    gpus = cluster.api.items("/gpus")
    assert sorted(each["uuid"] for each in gpus) == sorted(UUIDS)
    assert {(each["model"], each["memory_mib"]) for each in gpus} == {("NVIDIA L4", 23034)}

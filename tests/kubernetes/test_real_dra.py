"""Pods that get GPUs by DRA, under the real scheduler, kubelet, server and agent."""

import pytest

from tests.kubernetes.cluster import cluster as new_cluster
from tests.kubernetes.driver import SLICES
from tests.kubernetes.mirrored_site import MirroredSite
from tests.kubernetes.objects import claim, claim_template, pod
from tests.story.processes import until
from tests.watching.sandbox import GPUS, A, B, C, D


@pytest.fixture(scope="module")
def shared_cluster():
    with new_cluster(gates=["DRADeviceTaints"]) as started:
        yield started


@pytest.fixture(scope="module")
def site(shared_cluster):
    return MirroredSite(shared_cluster, "cordon", "stop")


@pytest.fixture
def cluster(shared_cluster, site):
    shared_cluster.clear()
    site.wait_for()
    return shared_cluster


def test_a_pod_is_verified_on_the_cards_of_its_claim(cluster, site):
    site.post("/team-rules", {"field": "namespace", "pattern": "default", "team": "eyes"})
    pair = claim_template("pair", count=2)
    cluster.api.apply(pair, pod("train", pair, sidecar=True), pod("web"))
    cluster.running("web")

    train = site.wait_for(train="verified")["train"]

    files = cluster.api.kubectl("exec", "train", "-c", "main", "--", "/busybox", "ls", "/dev")
    given = {gpu.uuid for gpu in GPUS if f"nvidia{gpu.minor}" in files.split()}
    assert (set(train["gpus"]), len(given), train["team"]) == (given, 2, "eyes")
    assert (site.findings(), site.poll()["watch_error"]) == ([], None)


def test_a_pod_that_is_handed_another_card_is_caught_and_stopped_from_its_finding(cluster, site):
    cluster.driver.mix_up({C: D})
    wanted = claim("wanted", C)
    cluster.api.apply(wanted, pod("wrong", wanted))

    site.wait_for(wrong="drift")

    [finding] = site.findings()
    assert (finding["kind"], finding["missing"], finding["unexpected"]) == ("mismatch", [C], [D])
    assert "`kubectl delete pod --namespace=default wrong`" in finding["next_step"]

    site.post(f"/findings/{finding['id']}/stop", {"reason": "on another card"})

    site.wait_for()
    until(lambda: site.poll() and not site.findings(), site.describe)
    until(lambda: not cluster.api.get("Pod", "wrong"), cluster.describe)


def test_a_faulty_card_and_a_cordoned_node_get_no_pods_until_they_return(cluster, site):
    def start(name, uuid, **spec):
        wanted = pod(name, its := claim(name, uuid))
        cluster.api.apply(its, wanted | {"spec": wanted["spec"] | spec})

    def is_cordoned():
        return cluster.api.get("Node", cluster.node_name)["spec"].get("unschedulable", False)

    site.break_card("a")
    until(lambda: site.poll() and cluster.api.items("DeviceTaintRule"), site.describe)
    start("beside", C)
    site.wait_for(beside="verified")
    start("onto", A)
    cluster.wait_for_refusal("onto", "cannot allocate all claims")
    assert not is_cordoned()

    site.post("/nodes/n1/cordon", {"reason": "new fans"})
    until(is_cordoned, site.describe)
    # A scheduler that has seen this label has also seen the cordon.
    cluster.api.patch("Node", cluster.node_name, {"metadata": {"labels": {"seen": "cordon"}}})
    start("after", B, nodeSelector={"seen": "cordon"})
    cluster.wait_for_refusal("after", "were unschedulable")
    site.wait_for(beside="verified")

    site.post(f"/gpus/{A}/clear-fault", {"reason": "reseated"})
    site.post("/nodes/n1/uncordon")

    live = site.wait_for(beside="verified", onto="verified", after="verified")
    assert (live["onto"]["gpus"], cluster.api.items("DeviceTaintRule")) == ([A], [])
    until(lambda: site.poll() and not site.findings(), site.describe)


def test_pods_share_a_claim(cluster, site):
    shared = claim("shared", A, B)
    cluster.api.apply(shared, pod("one", shared), pod("two", shared))

    live = site.wait_for(one="verified", two="verified")

    assert set(live["one"]["gpus"]) == set(live["two"]["gpus"]) == {A, B}
    assert site.findings() == []
    cluster.api.delete("Pod", "one", now=False)
    assert site.wait_for(two="verified")["two"]["id"] == live["two"]["id"]


def test_slices_of_one_card_are_told_apart(cluster, site):
    first, second = SLICES
    cluster.driver.mix_up({second: first})
    piece = claim("right", first, device_class="mig.nvidia.com")
    cluster.api.apply(piece, pod("right", piece))
    site.wait_for(right="verified")

    on_demand = claim("wrong", device_class="mig.nvidia.com")
    cluster.api.apply(on_demand, pod("wrong", on_demand))

    live = site.wait_for(right="verified", wrong="drift")

    assert (live["right"]["gpus"], live["wrong"]["gpus"]) == ([first], [second])
    [finding] = site.findings()
    assert (finding["missing"], finding["unexpected"]) == ([second], [first])


def test_an_outage_accuses_nobody_and_heals(cluster, site):
    held = claim("held", A)
    cluster.api.apply(held, pod("steady", held))
    before = site.wait_for(steady="verified")["steady"]

    cluster.api.stop()
    assert "could not be reached" in site.wait_for_mirror("failing")["error"]
    site.poll()
    assert (site.live()["steady"]["id"], site.findings()) == (before["id"], [])
    cluster.api.expire_watches()

    site.wait_for_mirror("ok")
    assert site.wait_for(steady="verified")["steady"]["id"] == before["id"]
    assert site.findings() == []


def test_a_pod_stays_verified_while_its_kubelet_restarts(cluster, site):
    """A kubelet deletes its node's ResourceSlices when it starts."""
    held = claim("held", B)
    cluster.api.apply(held, pod("steady", held))
    before = site.wait_for(steady="verified")["steady"]
    known = site.items("/findings")

    cluster.restart_kubelet()
    cluster.api.apply(later := claim("later", C), pod("later", later))

    assert site.wait_for(steady="verified", later="verified")["steady"]["id"] == before["id"]
    assert site.items("/findings") == known

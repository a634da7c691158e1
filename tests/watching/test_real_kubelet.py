"""The manual's walk-through for Kubernetes, and what can go wrong around it."""

import pytest

from tests.watching.kubelet import container, kubelet
from tests.watching.sandbox import A, B, C, D
from tests.watching.site import Site


@pytest.mark.system
def test_pods_become_allocations_that_are_checked():
    with kubelet() as node:
        site = Site(node.box)
        assert site.poll()["watched_by"] is None
        node.offer("nvidia.com/gpu", {A: A, B: B})
        node.offer("nvidia.com/gpu.shared", {f"{D}::0": D, f"{D}::1": D})
        assert site.poll()["watched_by"] == "kubernetes"
        site.post("/team-rules", {"field": "namespace", "pattern": "vis*", "team": "eyes"})

        warm_up = [container("warm", "true", gpu=1)]
        node.run_pod("train", container("main", gpu=2), container("log"), initContainers=warm_up)
        node.run_pod("web", container("main"))
        for name in ("one", "two"):
            node.run_pod(name, container("main", gpu_shared=1))
        live = site.wait_for(train="verified", one="verified", two="verified")
        assert (set(live["train"]["gpus"]), live["train"]["team"]) == ({A, B}, "eyes")
        assert 0 <= min(site.ages()) <= max(site.ages()) < 600
        assert (live["one"]["gpus"], live["two"]["gpus"], site.findings()) == ([D], [D], [])

        node.box.stop(node.kubelet)
        assert site.poll()["watched_by"] == "kubernetes"
        assert len(site.live()) == 3
        node.start()
        assert site.wait_for(**dict.fromkeys(live, "verified"))["one"]["id"] == live["one"]["id"]

        node.delete_pod("train")
        site.wait_for(one="verified", two="verified")
        assert '"ContainerName":"warm"' in node.checkpoint  # it keeps deleted pods

        node.offer("nvidia.com/gpu.stale", {C: A})  # a plugin that hands over the wrong card
        node.run_pod("wrong", container("main", gpu_stale=1))
        site.wait_for(one="verified", two="verified", wrong="drift")
        (finding,) = site.findings()
        assert (finding["kind"], finding["missing"], finding["unexpected"]) == (
            "mismatch",
            [C],
            [A],
        )

        advice = site.post("/nodes/n1/cordon")["cordon_advice"]
        assert advice["command"] == "kubectl drain --ignore-daemonsets -- rack2"

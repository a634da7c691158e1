"""The Helm chart, installed in a real cluster as the manual says, and its pod as the agent."""

import json
import os
import re
import tempfile
from pathlib import Path

import pytest

from tests.kubernetes import agent_image, objects
from tests.kubernetes.agent_image import CHECKOUT
from tests.kubernetes.api_server import kubernetes_program
from tests.kubernetes.cluster import NODE_ADDRESS
from tests.kubernetes.driver import split_card_lines
from tests.nvml_stub import stub
from tests.story.processes import until
from tests.watching.sandbox import A, B, C, D, program
from tests.watching.site import Site

LIBRARY = f"/run/nvidia/driver/usr/lib/x86_64-linux-gnu/{stub.LIBRARY}"
KEY = "/var/lib/gpuledger-pod/agent.json"


class Installation(Site):
    url = f"https://{NODE_ADDRESS}:8000"

    def __init__(self, cluster):
        super().__init__(cluster.box, "--host", NODE_ADDRESS, agent=False)
        self.cluster, self.api = cluster, cluster.api
        cluster.start_driver()
        stub.append(self.cards, *split_card_lines())
        with tempfile.TemporaryDirectory() as folder:
            cluster.load_image(agent_image.build(Path(folder)))
        manual = (CHECKOUT / "docs/kubernetes.md").read_text()
        blocks = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
        _build, self._install, self.add_mirror, self.upgrade, self.uninstall = blocks

    def install(self):
        if not self.api.get("DaemonSet", "gpuledger-agent", "gpuledger"):
            self.shell(self._install)
            until(lambda: "data" in self.api.get("Secret", "gpuledger-mirror", "gpuledger"))
            self.shell(self.add_mirror)

    def provision(self):
        """Does what the GPU Operator does for a new node."""
        library = stub.build(self.box.folder / "nvml") / stub.LIBRARY
        self.box.run("install", "-D", library, f"{LIBRARY}.new")
        self.box.run("mv", f"{LIBRARY}.new", LIBRARY)
        self.api.kubectl("label", "--overwrite", "node/rack2", "nvidia.com/gpu.present=true")

    def poll(self):
        return self.post("/nodes/rack2/poll", status=None)

    def wait_until_ready(self, joins=1):
        def is_ready():
            return len(self.events("node.joined")) >= joins and self.poll().get("state") == "ready"

        until(is_ready, self.describe)

    def events(self, kind):
        return self.items(f"/events?kind={kind}")

    def agent_pods(self):
        pods = (each["metadata"] for each in self.api.items("Pod"))
        return [each["name"] for each in pods if each["namespace"] == "gpuledger"]

    def replace_pod(self):
        """Returns once the old pod has stopped."""
        [name] = self.agent_pods()
        self.api.delete("Pod", name, "gpuledger", now=False)
        until(lambda: name not in self.agent_pods(), self.describe)

    def describe(self):
        log = self.box.run("sh", "-c", "cat /var/log/pods/gpuledger_*/agent/* || true")
        return log, self.poll(), self.get("/mirrors"), self.cluster.describe()

    def shell(self, commands):
        values = {
            "imagePullPolicy": "Never",
            "extraEnv": [{"name": "NVML_STUB_NODE", "value": f"/proc/1/root{self.cards}"}],
        }
        (file := self.box.folder / "values.json").write_text(json.dumps(values))
        self.box.run(
            *("bash", "-eo", "pipefail", "-c"),
            f"cd {CHECKOUT}\n{commands}".replace("helm install", f"helm install --values {file}"),
            PATH=f"{kubernetes_program('helm').parent}:{os.environ['PATH']}",
            HOME=self.box.folder,
            KUBECONFIG=self.api.kubeconfig,
            IMAGE=agent_image.IMAGE,
            GPULEDGER_URL=self.url,
            GPULEDGER_TOKEN=self.token,
            CURL_CA_BUNDLE=self.box.folder / "ledger/ca.crt",
        )


@pytest.fixture(scope="module")
def installation(shared_cluster):
    program("jq")
    return Installation(shared_cluster)


@pytest.fixture
def site(installation):
    installation.install()
    installation.provision()
    installation.wait_until_ready()
    installation.api.kubectl("delete", "pods,resourceclaims", "--all")
    installation.wait_for()
    return installation


def test_the_pod_verifies_other_pods_and_catches_a_wrong_card(site):
    site.cluster.driver.mix_up({C: D})
    pair, wanted = objects.claim("pair", A, B), objects.claim("wanted", C)
    site.api.apply(pair, wanted, objects.pod("train", pair), objects.pod("wrong", wanted))

    assert set(site.wait_for(train="verified", wrong="drift")["train"]["gpus"]) == {A, B}

    [finding] = site.findings()
    assert (finding["kind"], finding["missing"], finding["unexpected"]) == ("mismatch", [C], [D])


def test_a_reimaged_node_joins_again_before_it_has_a_driver(site):
    joins = len(site.events("node.joined"))
    site.box.run("rm", KEY, LIBRARY)
    site.replace_pod()
    until(lambda: len(site.events("node.joined")) > joins, site.describe)
    until(lambda: "was not found" in site.poll().get("detail", ""), site.describe)
    assert site.findings() == []

    site.provision()

    site.wait_until_ready()


def test_a_node_that_leaves_with_work_on_it_retires_and_can_come_back(site):
    cluster, joins = site.cluster, len(site.events("node.joined"))
    cluster.kubelet.offer("nvidia.com/gpu", {D: D})
    site.api.apply(objects.pod("plugged", limits={"nvidia.com/gpu": 1}))
    site.wait_for(plugged="verified")

    site.api.kubectl("label", "node/rack2", "nvidia.com/gpu.present-")
    until(lambda: not site.agent_pods(), site.describe)
    site.box.stop(cluster.kubelet.kubelet)
    site.api.delete("Node", "rack2")
    until(lambda: site.get("/nodes/rack2")["state"] == "retired", site.describe)
    assert (site.live(), site.findings()) == ({}, [])

    site.api.delete("Pod", "plugged")
    cluster.kubelet.start()
    until(lambda: site.api.get("Node", "rack2"))
    site.provision()
    site.wait_until_ready(joins + 1)


def test_an_upgrade_to_another_mirror_keeps_the_node_and_uninstalling_leaves_nothing(site):
    joins, [old_pod] = len(site.events("node.joined")), site.agent_pods()

    site.shell(site.upgrade.replace("image=$IMAGE", "image=$IMAGE,mirror=east"))
    until(lambda: site.agent_pods() not in ([], [old_pod]), site.describe)
    site.wait_until_ready()
    site.delete("/mirrors/prod")
    site.shell(site.add_mirror.replace("prod", "east"))

    until(lambda: "through the mirror east" in str(site.events("node.edited")), site.describe)
    until(lambda: site.get("/nodes/rack2")["mirror"] == "east", site.describe)
    assert len(site.events("node.joined")) == joins

    site.shell(site.uninstall.replace("prod", "east"))

    assert (site.get("/nodes/rack2")["state"], site.items("/mirrors")) == ("retired", [])
    assert (site.agent_pods(), site.findings()) == ([], [])
    assert "gpuledger" not in site.api.kubectl("get", "clusterroles,clusterrolebindings,namespaces")

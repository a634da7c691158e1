"""The Helm chart, installed in a real cluster, with the agent as the pod that it describes."""

import base64
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.kubernetes import agent_image, objects
from tests.kubernetes.cluster import NODE_ADDRESS
from tests.nvml_stub import stub
from tests.story.processes import until
from tests.watching.sandbox import GPUS, A, B, C
from tests.watching.site import URL, Site

CHART = agent_image.CHECKOUT / "deploy/helm/gpuledger"
GPU_LABEL = {"metadata": {"labels": {"nvidia.com/gpu.present": "true"}}}
DRIVER_FOLDER = "/run/nvidia/driver/usr/lib/x86_64-linux-gnu"
NODE = "/nodes/rack2"


class Installation(Site):
    """What an admin has after following the manual."""

    def __init__(self, cluster):
        super().__init__(cluster.box, agent=False, GPULEDGER_POLL_SECONDS=1)
        self.cluster, self.api = cluster, cluster.api
        with tempfile.TemporaryDirectory() as folder:
            cluster.load_image(agent_image.build(Path(folder)))
        values = {
            "image": agent_image.IMAGE,
            "imagePullPolicy": "Never",
            "server": URL,
            "mirror": "prod",
            "caPin": self.token.rpartition(".")[2],
            "extraEnv[0].name": "NVML_STUB_NODE",
            "extraEnv[0].value": f"/proc/1/root{self.cards}",
        }
        options = [f"--set-string={name}={value}" for name, value in values.items()]
        self.api.helm("install", "gpuledger", CHART, "-n=gpuledger", "--create-namespace", *options)
        secret = until(lambda: self.api.get("Secret", "gpuledger-mirror", "gpuledger").get("data"))
        mirror = {
            "name": "prod",
            "kind": "kubernetes",
            "url": self.api.url,
            "token": base64.b64decode(secret["token"]).decode(),
            "ca_certificate": base64.b64decode(secret["ca.crt"]).decode(),
            "join_account": "gpuledger/gpuledger-agent",
        }
        self.post("/mirrors", mirror)

    def provision(self):
        """Does what the GPU Operator does for a new node."""
        library = stub.build(self.box.folder / "nvml") / stub.LIBRARY
        self.box.run("install", "-D", library, f"{DRIVER_FOLDER}/{stub.LIBRARY}")
        self.api.patch("Node", "rack2", GPU_LABEL)

    def poll(self):
        return self.post(f"{NODE}/poll", status=None)

    def wait_until_ready(self, joins=1):
        def is_ready():
            return len(self.joins()) >= joins and self.poll().get("state") == "ready"

        until(is_ready, self.describe)

    def joins(self):
        return self.items("/events?kind=node.joined")

    def present(self):
        return {each["uuid"] for each in self.items("/gpus") if each["status"] != "absent"}

    def agent_pods(self):
        return [e for e in self.api.items("Pod") if e["metadata"]["namespace"] == "gpuledger"]

    def describe(self):
        logs = [self.cluster.logs(e["metadata"]["name"], "gpuledger") for e in self.agent_pods()]
        return logs, self.poll(), self.get("/mirrors/prod"), self.cluster.describe()


@pytest.fixture(scope="module")
def installation(shared_cluster):
    return Installation(shared_cluster)


@pytest.fixture
def site(installation):
    installation.provision()
    installation.wait_until_ready()
    return installation


def test_explore(site):
    import pprint
    pprint.pprint(site.describe()[:3]); print(site.describe()[3])
    pprint.pprint(site.joins()); pprint.pprint(site.items("/gpus")[0]); pprint.pprint(site.findings())

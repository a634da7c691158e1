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
from tests.watching.sandbox import GPUS, A, B, C, D, program
from tests.watching.site import Site

LIBRARY = f"/run/nvidia/driver/usr/lib/x86_64-linux-gnu/{stub.LIBRARY}"
KEY = "/var/lib/gpuledger-pod/agent.json"


class Installation(Site):
    url = f"https://{NODE_ADDRESS}:8000"

    def __init__(self, cluster):
        super().__init__(cluster.box, "--host", NODE_ADDRESS, agent=False, GPULEDGER_POLL_SECONDS=1)
        self.cluster, self.api = cluster, cluster.api
        cluster.start_driver()
        stub.append(self.cards, *split_card_lines())
        with tempfile.TemporaryDirectory() as folder:
            cluster.load_image(agent_image.build(Path(folder)))
        manual = (CHECKOUT / "docs/kubernetes.md").read_text()
        _build, install, add_mirror = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
        self._shell(install)
        until(lambda: "data" in self.api.get("Secret", "gpuledger-mirror", "gpuledger"))
        self._shell(add_mirror)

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
        return log, self.poll(), self.get("/mirrors/prod"), self.cluster.describe()

    def _shell(self, commands):
        values = {
            "imagePullPolicy": "Never",
            "extraEnv": [{"name": "NVML_STUB_NODE", "value": f"/proc/1/root{self.cards}"}],
        }
        (file := self.box.folder / "values.json").write_text(json.dumps(values))
        self.box.run(
            *("bash", "-eo", "pipefail", "-c"),
            f'cd {CHECKOUT}; helm() {{ command helm "$@" --values {file}; }}\n{commands}',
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
    installation.provision()
    installation.wait_until_ready()
    return installation

"""A real cluster of one node in a sandbox: the control plane, a kubelet and containerd."""

import json
import os
from contextlib import closing, contextmanager, nullcontext

import pytest

from tests.kubernetes.api_server import (
    SERVICE_ADDRESS,
    WORKLOAD_KINDS,
    ApiServer,
    gate_options,
    kubernetes_program,
)
from tests.kubernetes.driver import Driver, write_cdi_spec
from tests.story.processes import until
from tests.watching.kubelet import CNI_PLUGINS, Kubelet, kubelet_programs
from tests.watching.sandbox import sandbox

NODE_ADDRESS = "10.0.0.2"
POD_NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {
                "type": "host-local",
                "subnet": "10.244.0.0/24",
                "routes": [{"dst": "0.0.0.0/0"}],
            },
        }
    ],
}
# None of these evicts a pod from a node that a busy machine has made late.
CONTROLLERS = (
    *("daemonset", "deployment", "replicaset", "job", "disruption", "namespace"),
    *("garbagecollector", "podgc", "nodelifecycle", "resource-claim-controller"),
    *("serviceaccount", "serviceaccount-token", "root-ca-cert-publisher"),
    "device-taint-eviction-controller",
)


class Cluster:
    node_name = "rack2"

    def __init__(self, box, gates):
        self.box, self.driver, self._user = box, None, f"system:node:{self.node_name}"
        box.run("hostname", self.node_name)
        box.run("mount", "--make-rshared", "/")  # as systemd does, but among our own mounts
        # Pods look for the API server at its service's address, which saves us a kube-proxy.
        for address in (SERVICE_ADDRESS, NODE_ADDRESS):
            box.run("ip", "address", "add", f"{address}/32", "dev", "lo")
        self.api = ApiServer(box, 443, gates, "0.0.0.0", users=[(self._user, "system:nodes")])
        self._start_control_plane(gate_options(gates))
        self._start_kubelet(gates)
        self._wait_for_node()

    def start_driver(self):
        self.driver = Driver(self.api, self.node_name)

    def load_image(self, archive):
        self.kubelet.load_image(archive)

    def restart_kubelet(self, as_new_node=False):
        """With `as_new_node`, the Node is deleted meanwhile, so it comes back with another UID."""
        self.box.stop(self.kubelet.kubelet)
        if as_new_node:
            self.api.delete("Node", self.node_name)
        with self.driver.registering() if self.driver else nullcontext():
            self.kubelet.start()
        self._wait_for_node()

    def logs(self, pod, namespace="default"):
        return self.api.kubectl("logs", "--all-containers", f"--namespace={namespace}", pod)

    def running(self, name, namespace="default"):
        """Waits until the pod runs, and returns it."""

        def pod():
            found = self.api.get("Pod", name, namespace)
            return found and found["status"]["phase"] == "Running" and found

        return until(pod, self.describe)

    def wait_for_refusal(self, pod, reason):
        """Waits until the scheduler says this of a pod that it has no room for."""

        def messages():
            conditions = self.api.get("Pod", pod)["status"].get("conditions", ())
            return [each.get("message", "") for each in conditions]

        until(lambda: any(reason in each for each in messages()), self.describe)

    def describe(self):
        return self.api.kubectl("get", "nodes,pods,resourceclaims,events", "--all-namespaces")

    def clear(self):
        """Returns once every pod has stopped and every claim is gone."""
        self.api.delete_all(*WORKLOAD_KINDS, now=False)
        self.api.delete_all("PodDisruptionBudget", "ResourceClaimTemplate", "ResourceClaim")
        until(lambda: not self.api.items("Pod") + self.api.items("ResourceClaim"), self.describe)
        if self.driver:
            self.driver.mix_up({})

    def _start_control_plane(self, gates):
        common = [f"--kubeconfig={self.api.kubeconfig}", "--leader-elect=false", "--secure-port=0"]
        self.box.start(
            kubernetes_program("kube-scheduler"),
            *common,
            *gates,
            # If it misses the event that makes room for a pod, it tries again 5 minutes later.
            "--pod-max-in-unschedulable-pods-duration=5s",
        )
        self.box.start(
            # It gives up if a busy machine makes the API server take 10 s to answer.
            *("sh", "-c", 'until "$@"; do sleep 1; done', "sh"),
            kubernetes_program("kube-controller-manager"),
            *common,
            *gates,
            f"--controllers={','.join(CONTROLLERS)}",
            *("--root-ca-file=ca.crt", "--service-account-private-key-file=accounts.key"),
            *("--node-monitor-grace-period=1h", "--node-startup-grace-period=1h"),
        )

    def _start_kubelet(self, gates):
        (self.box.folder / "cni").mkdir()
        (self.box.folder / "cni/pods.conflist").write_text(json.dumps(POD_NETWORK))
        write_cdi_spec(self.box.folder)
        self.kubelet = Kubelet(
            self.box,
            *(f"--kubeconfig={self.api.kubeconfig_of(self._user)}", f"--node-ip={NODE_ADDRESS}"),
            containerd=os.environ["CONTAINERD_BIN"],
            featureGates=dict.fromkeys(gates, True),
            # If a claim cannot be prepared at once, the pod waits this long for another try.
            syncFrequency="3s",
            # For `kubectl logs` and `exec`. Nothing outside the sandbox can reach it.
            enableServer=True,
            authentication={"webhook": {"enabled": False}, "anonymous": {"enabled": True}},
            resolvConf="",
        )

    def _wait_for_node(self):
        def is_ready():
            node = self.api.get("Node", self.node_name)
            conditions = node["status"].get("conditions", ()) if node else ()
            if ("Ready", "True") not in [(each["type"], each["status"]) for each in conditions]:
                return False
            return all("not-ready" not in each["key"] for each in node["spec"].get("taints", ()))

        until(is_ready, lambda: self.kubelet.kubelet.output[-4000:])


@contextmanager
def cluster(gates=()):
    kubelet_programs()
    for name in ("etcd", "kube-apiserver", "kube-scheduler", "kube-controller-manager", "kubectl"):
        kubernetes_program(name)
    if not os.environ.get("CONTAINERD_BIN"):
        pytest.skip("needs containerd 1.7 or later, which has CDI, in CONTAINERD_BIN")
    if not (CNI_PLUGINS / "ptp").exists():
        pytest.skip(f"needs the CNI plugins in {CNI_PLUGINS}")
    with sandbox() as box:
        started = Cluster(box, gates)
        with closing(started.api):
            yield started

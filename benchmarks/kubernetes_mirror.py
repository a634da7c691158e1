"""What it costs `gpuledger up` to mirror a real Kubernetes API server, from KUBERNETES_BIN.

python -m benchmarks.kubernetes_mirror [--nodes N] [--pods N] [--claimants N]
"""

import argparse
import re
import tempfile
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from uuid import uuid4

import grpc
import msgspec

from benchmarks.mirroring import GPUS_PER_NODE, IDLE_SECONDS, measured
from gpuledger.integrations.kubernetes.rbac import READ_RULES
from gpuledger_agent.wire import Gpu
from tests.api_client import gpu_uuid
from tests.kubernetes import objects
from tests.kubernetes.api_server import ETCD, api_server, path_of
from tests.story.installation import Installation
from tests.story.processes import until
from tests.watching.plugins import message

GPUS_PER_CLAIM = 2
CLAIMS_PER_NODE = GPUS_PER_NODE // GPUS_PER_CLAIM
NAMESPACES = [f"team-{number}" for number in range(20)]
STARTED = "2026-01-01T00:00:00Z"
FOLDERS = {  # in etcd
    "Node": "minions",
    "ResourceSlice": "resourceslices",
    "Pod": "pods",
    "ResourceClaim": "resourceclaims",
}
PUTS_AT_ONCE = 128  # etcd's limit
PROBE_SECONDS = 0.25
HEARTBEAT_SECONDS = 300  # how often a kubelet writes a status that has not changed


def cards_of(node):
    return [Gpu(gpu_uuid(f"{node}/{n}"), "NVIDIA L4", minor=n) for n in range(GPUS_PER_NODE)]


def full_pod(name, node, namespace, claim=None):
    """With the labels, variables and status that make a real pod several kilobytes long."""
    pod = objects.in_namespace(namespace, objects.running_on(node, objects.pod(name, claim)))
    pod["metadata"]["labels"] = {f"example.org/label-{n}": name for n in range(6)}
    [container] = pod["spec"]["containers"]
    container["env"] = [{"name": f"SETTING_{n}", "value": "x" * 30} for n in range(12)]
    container["resources"]["requests"] = {"cpu": "500m", "memory": "1Gi"}
    conditions = ("PodScheduled", "Initialized", "ContainersReady", "Ready")
    pod["status"]["conditions"] = [
        {"type": each, "status": "True", "lastTransitionTime": STARTED} for each in conditions
    ]
    state = {"name": "main", "ready": True, "state": {"running": {"startedAt": STARTED}}}
    ids = {"imageID": f"sha256:{'a' * 64}", "containerID": f"containerd://{'b' * 64}"}
    pod["status"]["containerStatuses"] = [{**state, **ids, "image": container["image"]}]
    return pod


def add_node(store, number, pods, claimants):
    """Once each pair of its cards has a pod, further claimants share those pods' claims."""
    node, namespace = f"n{number}", NAMESPACES[number % len(NAMESPACES)]
    devices = [objects.gpu_device(card) for card in cards_of(node)]
    store.create(objects.node(node))
    store.create(objects.resource_slice(node, devices))
    users = defaultdict(list)
    for place in range(pods):
        pair = place % CLAIMS_PER_NODE
        claim = objects.claim(f"{node}-{pair}", count=GPUS_PER_CLAIM) if place < claimants else None
        stored = store.create(full_pod(f"{node}-pod-{place}", node, namespace, claim))
        if claim:
            users[pair].append(stored)
    for pair, its in users.items():
        claim = objects.claim(f"{node}-{pair}", count=GPUS_PER_CLAIM)
        given = devices[pair * GPUS_PER_CLAIM :][:GPUS_PER_CLAIM]
        store.create(objects.in_namespace(namespace, objects.allocated(claim, node, given, its)))


class Etcd:
    """Stores objects behind the API server's back, which is many times quicker.

    The first object of each kind goes through the server, and the others get what it added.
    """

    def __init__(self, api, channel):
        self._api, self._firsts, self._puts = api, {}, []
        self._transact = channel.unary_unary("/etcdserverpb.KV/Txn")

    def create(self, item):
        if not (first := self._firsts.get(item["kind"])):
            return self._firsts.setdefault(item["kind"], self._api.create(item))
        metadata = first["metadata"] | item["metadata"] | {"uid": str(uuid4())}
        del metadata["resourceVersion"]
        spec = {name: it for name, it in first["spec"].items() if name != "resourceClaims"}
        stored = first | item | {"metadata": metadata, "spec": spec | item.get("spec", {})}
        parts = (FOLDERS[item["kind"]], metadata.get("namespace"), metadata["name"])
        key = "/".join(["/registry", *filter(None, parts)])
        self._puts.append(message((1, key), (2, msgspec.json.encode(stored))))
        if len(self._puts) == PUTS_AT_ONCE:
            self.flush()
        return stored

    def flush(self):
        self._transact(message(*((2, message((2, put))) for put in self._puts)))
        self._puts.clear()


def fill(api, nodes, pods, claimants):
    for namespace in NAMESPACES:
        api.add_namespace(namespace)
    with grpc.insecure_channel(f"unix:{api.folder}/{ETCD.partition('//')[2]}") as channel:
        etcd = Etcd(api, channel)
        for number in range(nodes):
            add_node(etcd, number, *(len(range(number, n, nodes)) for n in (pods, claimants)))
        etcd.flush()
    # A list is answered only once the server has decoded all that was stored before it.
    for kind in FOLDERS:
        until(lambda kind=kind: api.request("GET", f"{path_of(kind)}?limit=1").is_success)


@contextmanager
def beside_writes(ledger):
    """Times a small write again and again, which shows how long others wait for the write lock."""
    seconds, over = [], threading.Event()

    def write():
        while not over.wait(PROBE_SECONDS):
            began = time.monotonic()
            ledger.post("/team-rules", {"field": "user", "pattern": "probe", "team": "probe"})
            seconds.append(time.monotonic() - began)

    with ThreadPoolExecutor(1) as pool:
        writing = pool.submit(write)
        try:
            yield
        finally:
            over.set()
        writing.result()
    print(f"  the slowest of {len(seconds)} writes beside it: {max(seconds, default=0):.2f} s")


def send_heartbeats(api, nodes):
    began = time.monotonic()
    for beat in range(nodes * IDLE_SECONDS // HEARTBEAT_SECONDS):
        time.sleep(max(0, began + beat * HEARTBEAT_SECONDS / nodes - time.monotonic()))
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": STARTED}
        api.patch("Node", f"n{beat}", {"status": {"conditions": [ready]}}, subresource="status")
    time.sleep(max(0, began + IDLE_SECONDS - time.monotonic()))


def peak_mib(pid):
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024


def count(ledger, path):
    page = ledger.get(path)
    rest = count(ledger, page["next"].partition("/api/v1")[2]) if page["next"] else 0
    return len(page["items"]) + rest


def measure(api, site, nodes, pods, claimants):
    site.up()
    ledger, other = site.api("root", "admin"), site.api("other", "admin")
    access = {"url": api.url, "ca_certificate": api.ca, "token": api.token("mirror", READ_RULES)}
    print(f"{nodes:,} nodes and {pods:,} pods, {claimants:,} of them with claims", flush=True)
    with measured("idle, with no mirror", site):
        time.sleep(IDLE_SECONDS)
    print(f"  the server's peak memory: {peak_mib(site.server.pid)} MiB")
    with beside_writes(other), measured("first sync", site):
        ledger.post("/mirrors", {"name": "prod", "kind": "kubernetes", **access})
        until(lambda: time.sleep(0.2) or ledger.get("/mirrors/prod")["state"] == "ok")
    print(f"  the server's peak memory: {peak_mib(site.server.pid)} MiB")
    assert (count(ledger, "/nodes"), count(ledger, "/allocations")) == (nodes, claimants)
    with beside_writes(other), measured("a whole read with nothing new", site):
        ledger.post("/mirrors/prod/sync")
    with measured("idle, but for the nodes' heartbeats", site):
        send_heartbeats(api, nodes)
    with measured("a new node and its pod show", site):
        add_node(api, nodes, pods=1, claimants=1)
        until(lambda: time.sleep(0.1) or ledger.items(f"/allocations?node=n{nodes}"))
    with measured("removal", site):
        ledger.delete("/mirrors/prod")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--pods", type=int, help="20 a node by default")
    parser.add_argument("--claimants", type=int, help="pods with claims, 4 a node by default")
    given = parser.parse_args()
    pods = given.pods or 20 * given.nodes
    sizes = given.nodes, pods, min(pods, given.claimants or CLAIMS_PER_NODE * given.nodes)
    with api_server() as kubernetes, tempfile.TemporaryDirectory() as folder:
        fill(kubernetes, *sizes)
        with closing(Installation(Path(folder), GPULEDGER_POLL_SECONDS="10")) as installation:
            measure(kubernetes, installation, *sizes)

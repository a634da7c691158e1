"""What it costs `gpuledger up` to mirror a real Kubernetes API server, from KUBERNETES_BIN.

python -m benchmarks.kubernetes_mirror [--nodes N] [--pods N] [--claimants N]
"""

import argparse
import re
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from benchmarks.mirroring import GPUS_PER_NODE, IDLE_SECONDS, measured
from gpuledger.integrations.kubernetes.rbac import READ_RULES
from gpuledger_agent.wire import Gpu
from tests.api_client import gpu_uuid
from tests.kubernetes import objects
from tests.kubernetes.api_server import api_server
from tests.story.installation import Installation
from tests.story.processes import until

GPUS_PER_CLAIM = 2
CLAIMS_PER_NODE = GPUS_PER_NODE // GPUS_PER_CLAIM
NAMESPACES = [f"team-{number}" for number in range(20)]
STARTED = "2026-01-01T00:00:00Z"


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


def add_node(api, number, pods, claimants):
    """Once each pair of its cards has a pod, further claimants share those pods' claims."""
    node, namespace = f"n{number}", NAMESPACES[number % len(NAMESPACES)]
    devices = [objects.gpu_device(card) for card in cards_of(node)]
    api.create(objects.node(node))
    api.create(objects.resource_slice(node, devices))
    users = defaultdict(list)
    for place in range(pods):
        pair = place % CLAIMS_PER_NODE
        claim = objects.claim(f"{node}-{pair}", count=GPUS_PER_CLAIM) if place < claimants else None
        stored = api.create(full_pod(f"{node}-pod-{place}", node, namespace, claim))
        if claim:
            users[pair].append(stored)
    for pair, its in users.items():
        claim = objects.claim(f"{node}-{pair}", count=GPUS_PER_CLAIM)
        given = devices[pair * GPUS_PER_CLAIM :][:GPUS_PER_CLAIM]
        api.create(objects.in_namespace(namespace, objects.allocated(claim, node, given, its)))


def fill(api, nodes, pods, claimants):
    def add(number):
        shares = (len(range(number, total, nodes)) for total in (pods, claimants))
        add_node(api, number, *shares)

    for namespace in NAMESPACES:
        api.add_namespace(namespace)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(nodes)))


def peak_mib(pid):
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) // 1024


def count(ledger, path):
    page = ledger.get(path)
    rest = count(ledger, page["next"].partition("/api/v1")[2]) if page["next"] else 0
    return len(page["items"]) + rest


def measure(api, site, nodes, pods, claimants):
    site.up()
    ledger = site.api("root", "admin")
    access = {"url": api.url, "ca_certificate": api.ca, "token": api.token("mirror", READ_RULES)}
    print(f"{nodes:,} nodes and {pods:,} pods, {claimants:,} of them with claims", flush=True)
    with measured("first sync", site):
        ledger.post("/mirrors", {"name": "prod", "kind": "kubernetes", **access})
        until(lambda: time.sleep(0.2) or ledger.get("/mirrors/prod")["state"] == "ok")
    print(f"the server's peak memory: {peak_mib(site.server.pid)} MiB")
    assert (count(ledger, "/nodes"), count(ledger, "/allocations")) == (nodes, claimants)
    with measured("sync on request, with nothing new", site):
        ledger.post("/mirrors/prod/sync")
    with measured("idle", site):
        time.sleep(IDLE_SECONDS)
    add_node(api, nodes, pods=1, claimants=1)
    with measured("a new node and its pod show", site):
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

import json
from pathlib import Path

import pytest

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from inventory.readers.fleet import MAX_FLEET_BYTES, MAX_NODES, read_fleet
from inventory.readers.text import ReadError

A = "GPU-7f3a9c10-52be-41d7-9a06-c81e5d20b4f1"
B = "GPU-2c86e4d9-0a73-4b58-8f12-6d94a7c3e05b"
SLICE = "MIG-e09c4b67-1d25-5a8e-b3f0-72a6c58d1e39"


def fleet(*nodes):
    return json.dumps({"nodes": nodes})


def card(uuid=A, **keys):
    return {"uuid": uuid, "model": "T4", **keys}


def one_node(*gpus, **keys):
    return fleet({"name": "n1", "gpus": gpus, **keys})


def gpus_of(*gpus):
    return read_fleet(one_node(*gpus))[0].fingerprint.gpus


def test_a_node_needs_only_its_name():
    attributes = {
        "kernel.name": "linux",
        "nomad.version": "1.11.3",
        "unique.hostname": "n1",
        "driver.docker": "1",
        "driver.podman": "1",
    }
    host = Host(64_000, 262_144, 1_000_000, ("docker", "podman"), attributes)
    assert read_fleet(fleet({"name": "n1"})) == [NodeDescription("n1", Labels(), Fingerprint(host))]


def test_what_a_node_says_replaces_the_defaults():
    labels = {"datacenter": "lab", "node_pool": "train", "class": "big", "meta": {"rack": "r1"}}
    sizes = {"cpu": 1, "memory": 2, "disk": 3}
    [node] = read_fleet(one_node(**labels, **sizes, drivers=[], attributes={"kernel.name": "nt"}))
    assert node.labels == Labels("lab", "train", "big", {"rack": "r1"})
    attributes = {"kernel.name": "nt", "nomad.version": "1.11.3", "unique.hostname": "n1"}
    assert node.fingerprint.host == Host(1, 2, 3, (), attributes)


def test_every_key_of_a_gpu_reaches_its_field():
    same = {"vendor": "acme", "index": 1, "minor": 2, "numa_node": 3, "pci_bus_id": "0:1:0.0"}
    same |= {"driver_version": "550.1", "cuda_version": "12.10", "compute_capability": "9.0"}
    same |= {"display_state": "Disabled", "persistence_mode": "Enabled", "mig_enabled": True}
    keys = {"memory": 4, "bar1": 5, "power": 6, "cores_clock": 7, "memory_clock": 8}
    fields = {"memory_mib": 4, "bar1_mib": 5, "power_w": 6, "cores_clock_mhz": 7}
    fields |= {"memory_clock_mhz": 8, "pci_bandwidth_mb_s": 9, "fault": "declared unhealthy"}
    entry = card(**same, **keys, pci_bandwidth=9, healthy=False)
    assert gpus_of(entry) == (Gpu(A, "T4", **same, **fields),)


def test_nvidia_uuids_are_respelled_and_other_ids_are_kept():
    gpus = gpus_of(card(f" {A.upper()} "), card("GPU-4B2C1A9F8D3E6F7A", vendor="amd"))
    assert [gpu.uuid for gpu in gpus] == [A, "GPU-4B2C1A9F8D3E6F7A"]


def test_an_nvlink_named_at_one_end_has_both():
    assert [gpu.nvlinks for gpu in gpus_of(card(nvlinks=[B.lower()]), card(B))] == [(B,), (A,)]


@pytest.mark.parametrize("child", [card(SLICE, parent=A.upper()), card(f"MIG-{A}/1/0")])
def test_a_card_with_a_slice_is_split(child):
    parent, piece = gpus_of(card(), child)
    assert (parent.mig_enabled, piece.mig_enabled, piece.parent) == (True, False, A)


REFUSALS = {
    "not json": ("nodes: []", "not valid JSON .*line 1"),
    "deep": ("[" * 100_000, "not valid JSON"),
    "a bare list": ("[]", 'A fleet is {"nodes"'),
    "top key": ('{"node": []}', "Unknown key 'node' .* mean 'nodes'"),
    "node key": (one_node(pool="x"), r"'pool' at `\$.nodes\[0\]`. Did you mean 'node_pool'"),
    "gpu key": (one_node(card(memory_mib=1)), r"gpus\[0\]`. Did you mean 'memory"),
    "odd key": (one_node(**{"\ud800": 1}), "surrogate|Unknown key"),
    "no model": (one_node({"uuid": A}), "missing required field `model`"),
    "a unit": (one_node(card(memory="16 GiB")), "memory`. Write a whole number with no unit"),
    "bare version": (one_node(card(cuda_version=12.1)), "cuda_version`. Write it as text"),
    "key twice": ('{"nodes": [{"name": "n1", "cpu": 1, "cpu": 2}]}', "'cpu' occurs twice .*'n1'"),
    "name twice": (fleet({"name": "n1"}, {"name": "n1"}), "n1 is listed twice"),
    "uuid twice": (one_node(card(), card(A.upper())), f"Node n1: {A} is listed twice"),
    "uuid on two": (
        fleet({"name": "n1", "gpus": [card()]}, {"name": "n2", "gpus": [card()]}),
        f"{A} is on both n1 and n2",
    ),
    "bad name": (fleet({"name": "a/b"}), "cannot be a node's name"),
    "bad label": (one_node(datacenter=""), "Node n1: datacenter is empty"),
    "unknown peer": (one_node(card(nvlinks=[B])), f"peer '{B}' must be another GPU"),
    "card with parent": (one_node(card(parent=B)), "only a MIG- slice has a parent"),
    "many nodes": (fleet(*[{"name": "n"}] * (MAX_NODES + 1)), "over 20,000 nodes"),
}


@pytest.mark.parametrize(("text", "cause"), REFUSALS.values(), ids=REFUSALS)
def test_a_broken_fleet_is_refused_with_its_cause(text, cause):
    with pytest.raises(ReadError, match=cause):
        read_fleet(text)


def test_an_oversized_fleet_is_refused():
    with pytest.raises(ReadError, match="over 64 MiB"):
        read_fleet(" " * (MAX_FLEET_BYTES + 1))


def test_ten_thousand_nodes_of_eight_gpus_are_within_the_limits():
    nodes = [
        {"name": f"n{node}", "gpus": [card(f"{A[:-6]}{node:05}{slot}") for slot in range(8)]}
        for node in range(10_000)
    ]
    assert sum(len(node.fingerprint.gpus) for node in read_fleet(fleet(*nodes))) == 80_000


def test_the_example_fleet_is_valid():
    nodes = read_fleet((Path(__file__).parents[3] / "examples/fleet.json").read_text())
    sizes = {node.name: len(node.fingerprint.gpus) for node in nodes}
    assert sizes == {"workstation-1": 4, "train-1": 2, "serve-1": 5}


@pytest.mark.parametrize(
    "around", ["```json\n{}\n```\n", "[me@n1 ~]$ cat fleet.json\r\n{}\r\n[me@n1 ~]$ "]
)
def test_a_prompt_or_a_fence_around_it_is_passed_over(around):
    fleet = '{"nodes": [{"name": "n1"}]}'
    assert read_fleet(around.format(fleet)) == read_fleet(fleet)


@pytest.mark.parametrize(
    ("text", "cause"), [("\n", "is empty"), ('$ cat\n{"nodes": [],\n}', "line [23].*no comma")]
)
def test_a_slip_in_the_json_is_named(text, cause):
    with pytest.raises(ReadError, match=cause):
        read_fleet(text)

"""The kubelet's checkpoint in the shapes that the one real kubelet here does not write."""

import base64
import json

import pytest

from gpuledger_agent.schedulers.watcher import GRACE_SECONDS
from tests.api_client import gpu_uuid
from tests.watching.machine import assigned, work
from tests.watching.sandbox import A, B, C, D

CHECKPOINT = "device-plugins/kubelet_internal_checkpoint"
GPU = "nvidia.com/gpu"
SLICE = gpu_uuid("slice", "MIG")


def checkpoint(machine, *entries, offered=None, folder="/var/lib/kubelet"):
    keys = ("PodUID", "ContainerName", "ResourceName", "DeviceIDs", "AllocResp")
    data = {
        "PodDeviceEntries": [dict(zip(keys, each, strict=False)) for each in entries] or None,
        "RegisteredDevices": {GPU: [A, B, C, D]} if offered is None else offered,
    }
    return machine.write(f"{folder}/{CHECKPOINT}", json.dumps({"Data": data, "Checksum": 1}))


def pod(uid):
    return work("kubernetes", uid, f"vision/pod-{uid}/main")


@pytest.fixture
def node(machine):
    machine.start("kubelet")
    return machine


@pytest.mark.parametrize("ids", [[B, A], {"0": [B], "1": [A]}], ids=["to 1.19", "from 1.20"])
def test_only_live_pods_are_read_from_either_shape(node, ids):
    checkpoint(node, ("deleted", "main", GPU, ids), ("p", "main", GPU, ids))
    (only,) = node.watch(pod("p")).assignments
    assert (only.id, only.namespace, only.name, only.shared) == ("p", "vision", "pod-p", False)
    assert only.gpus == {"main": tuple(sorted([A, B]))}


@pytest.mark.parametrize(
    ("resource", "ids", "uuid", "shared"),
    [
        ("nvidia.com/gpu.shared", [f"{C}::0", f"{C}::3"], C, True),
        ("nvidia.com/mig-1g.5gb", [SLICE], SLICE, False),
        ("example.com/l4", [D], D, False),
        (GPU, ["1"], B, False),
        (GPU, ["nvidia202"], A, False),
        (GPU, ["nvidia200/vgpu1"], B, True),
    ],
)
def test_device_ids_become_uuids(node, resource, ids, uuid, shared):
    checkpoint(node, ("p", "main", resource, ids), ("p", "main", "nvidia.com/hostdev", ["0"]))
    (only,) = node.watch(pod("p")).assignments
    assert (only.gpus, only.shared) == ({"main": (uuid,)}, shared)


def test_a_pod_has_its_name_from_the_moment_that_it_starts(node):
    checkpoint(node, ("p", "main", GPU, [A]))
    node.write("/var/log/pods/speech_decode_p/main/0.log", "")
    (only,) = node.watch(work("kubernetes", "p", "31b622af3fab")).assignments
    assert (only.namespace, only.name) == ("speech", "decode")


def test_a_pod_whose_ids_name_no_gpu_is_excused_and_the_others_are_read(node):
    # Some sharing plugins offer such ids as tokens, and then choose the card elsewhere.
    checkpoint(node, ("p", "main", GPU, [f"{A}-3"]), ("q", "main", GPU, [B]))
    watch = node.watch(pod("p"), pod("q"))
    assert (assigned(watch), watch.excused) == ({"q": {"main": (B,)}}, (pod("p").id,))
    assert f"{A}-3" in watch.error


def test_pods_with_dra_claims_are_excused(node):
    assert node.watch() is None
    node.write("/var/lib/kubelet/plugins_registry/gpu.nvidia.com-reg.sock", "")
    claim = {"PodUIDs": {"uid-1": {}}, "DriverState": {"gpu.nvidia.com": {"Devices": []}}}
    state = json.dumps({"Data": json.dumps({"ClaimInfoStateList": [claim]})})
    node.write("/var/lib/kubelet/dra_manager_state", state)
    watch = node.watch(pod("uid-1"), pod("uid-2"))
    assert (watch.assignments, watch.excused, "DRA" in watch.error) == ((), ("uid-1/1",), True)


@pytest.mark.parametrize("text", ["", '{"Data": {"PodDevi', "[]", '{"Data": {"Other": 1}}'])
def test_a_checkpoint_that_cannot_be_read_is_not_an_empty_one(node, text):
    checkpoint(node).write_text(text)
    watch = node.watch(pod("p"))
    assert (watch.assignments, "checkpoint" in watch.error) == (None, True)


@pytest.mark.parametrize(
    "resource", ["rdma/hca", "nvidia.com/hostdev", "gpu.intel.com/i915", "amd.com/gpu"]
)
def test_a_kubelet_with_no_plugin_for_these_gpus_does_not_count(node, resource):
    checkpoint(node, ("p", "main", resource, ["0"]), offered={resource: ["0"]})
    assert node.watch(pod("p")) is None


@pytest.mark.parametrize(
    ("resource", "answer"),
    [
        ("tencent.com/vcuda-core", b""),
        ("aliyun.com/gpu-mem", b""),
        ("example.com/L4", b""),
        ("example.com/card", b"\n\x1b\n\x16NVIDIA_VISIBLE_DEVICES\x12\x010"),
    ],
)
def test_a_plugin_that_may_offer_these_gpus_has_the_node_watched(node, resource, answer):
    entry = ("p", "main", resource, ["0"], base64.b64encode(answer).decode())
    checkpoint(node, entry, offered={resource: ["0"]})
    watch = node.watch()
    assert (watch.assignments, resource in watch.error) == (None, True)
    checkpoint(node, entry, ("q", "main", GPU, [B]))
    watch = node.watch(pod("p"), pod("q"))
    assert (assigned(watch), watch.excused) == ({"q": {"main": (B,)}}, (pod("p").id,))


@pytest.mark.parametrize(
    ("socket", "is_watched"),
    [
        ("gpu.nvidia.com-2c48913c-reg.sock", True),
        ("hami-core-gpu.project-hami.io-reg.sock", True),
        ("gpu.amd.com-reg.sock", False),
        ("ebs.csi.aws.com-reg.sock", False),
    ],
)
def test_any_dra_driver_for_these_gpus_has_the_node_watched(node, socket, is_watched):
    node.write(f"/var/lib/kubelet/plugins_registry/{socket}", "")
    assert bool(node.watch()) == is_watched


def test_another_root_folder_is_followed(machine):
    machine.start("kubelet", "--root-dir", "/data/k", "--hostname-override=Rack2")
    checkpoint(machine, folder="/data/k")
    assert machine.watch().node_name == "rack2"


@pytest.mark.parametrize("who", [{"uid": 1000}, {"inner_pid": "\t1"}])
def test_a_user_or_a_container_cannot_pose_as_the_kubelet(machine, who):
    checkpoint(machine)
    machine.start("kubelet", **who)
    assert machine.watch() is None


def test_a_stopped_kubelet_counts_for_a_while_and_for_as_long_as_its_pods_run(node):
    checkpoint(node, ("p", "main", GPU, [A]))
    node.watch()
    node.stop()
    node.now += GRACE_SECONDS - 1
    assert node.watch().assignments == ()
    node.now += 3600
    assert assigned(node.watch(pod("p"))) == {"p": {"main": (A,)}}
    assert node.watch() is None


def test_after_a_reboot_the_node_waits_for_its_kubelet(machine):
    checkpoint(machine)
    machine.now = 20
    assert machine.watch().assignments == ()


def test_a_process_that_becomes_the_kubelet_is_found_within_a_minute(machine):
    checkpoint(machine)
    machine.start("sh")
    assert machine.watch() is None
    machine.start("kubelet")
    machine.now += 60
    assert machine.watch().scheduler == "kubernetes"


def test_a_pod_whose_claims_are_for_other_devices_is_still_checked(node):
    checkpoint(node, ("uid-2", "main", GPU, [A]))
    claims = [
        {"PodUIDs": {"uid-1": {}}, "DriverState": {"gpu.nvidia.com": {}}},
        {"PodUIDs": {"uid-2": {}}, "DriverState": {"compute-domain.nvidia.com": {}}},
    ]
    state = json.dumps({"Data": json.dumps({"ClaimInfoStateList": claims})})
    node.write("/var/lib/kubelet/dra_manager_state", state)
    watch = node.watch(pod("uid-1"), pod("uid-2"))
    assert (assigned(watch), watch.excused) == ({"uid-2": {"main": (A,)}}, ("uid-1/1",))

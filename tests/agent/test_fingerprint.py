"""The real pynvml, in the agent's real child process, over the stub."""

import ctypes.util
from dataclasses import replace

import pytest

from gpuledger_agent.fingerprint import Fingerprinter
from gpuledger_agent.nvidia import has_gpus
from gpuledger_agent.nvidia.reader import NvmlReader
from gpuledger_agent.wire import Gpu
from inventory.readers.validation import check_fingerprint
from tests.nvml_stub.stub import append

A = "GPU-d7574813-0b3f-ee8f-39fc-2b48f9dff169"
B = "GPU-9b5df054-6f08-f35c-9c4c-5709b19efea5"
C = "GPU-1846fc5f-8c71-bfab-00e1-9c190dd88ed7"
D = "GPU-6513270e-269e-0d37-f2a7-4de452e6b438"


@pytest.fixture
def poll(cleanup):
    fingerprinter = Fingerprinter(cleanup(NvmlReader(deadline=30)))

    def poll():
        reply = fingerprinter.reply()
        assert (reply.fingerprint is None) == bool(reply.error)
        if reply.fingerprint:
            check_fingerprint(reply.fingerprint)
        return reply.fingerprint or reply.error

    return poll


def test_a_card_is_read_with_every_field(plug_in, poll):
    plug_in()
    gpus = poll().gpus
    assert [(gpu.uuid, gpu.minor) for gpu in gpus] == [(A, 2), (B, 3), (C, 0), (D, 1)]
    assert gpus[1] == Gpu(
        uuid=B,
        model="NVIDIA GeForce RTX 2070 SUPER",
        memory_mib=8192,
        index=1,
        minor=3,
        pci_bus_id="00000000:0A:00.0",
        compute_capability="7.5",
        driver_version="525.105.17",
        cuda_version="12.0",
        vbios="90.04.86.00.8D",
        bar1_mib=256,
        power_w=215,
        cores_clock_mhz=2100,
        memory_clock_mhz=7001,
        pci_bandwidth_mb_s=16384,
        display_state="Disabled",
        persistence_mode="Disabled",
        numa_node=0,
        pcie_distances={A: 30, C: 40, D: 40},
    )


def test_load_does_not_change_the_fingerprint(plug_in, poll):
    node = plug_in()
    idle = poll()
    append(node, "[gpu a]", "clock_sm = 1900", "pcie_gen = 3", "power_usage_mw = 200000")
    append(node, "memory_used_mib = 7000", "bar1_used_mib = 99", "clock_memory = 7000")
    assert poll() == idle


def test_slices_follow_their_card_and_have_their_own_memory(plug_in, poll):
    node = plug_in("a100-x3-mig.ini")
    gpus = poll().gpus
    assert [gpu.parent for gpu in gpus] == (
        [None] + [gpus[0].uuid] * 3 + [None] + [gpus[4].uuid] * 7 + [None]
    )
    assert [gpu.mig_enabled for gpu in gpus if not gpu.parent] == [True, True, False]
    assert (gpus[1].model, gpus[1].memory_mib) == ("NVIDIA A100-SXM4-80GB MIG 3g.40gb", 40192)
    append(node, "[gpu b]", "mig_mode = no")
    assert len(poll().gpus) == 6


def test_cards_on_nvswitch_are_all_peers_unless_their_links_are_down(plug_in, poll):
    append(plug_in("h100-x8-nvlink.ini"), "[gpu h]", "nvlinks = down*18")
    gpus = poll().gpus
    assert [len(gpu.nvlinks) for gpu in gpus] == [6] * 7 + [0]
    assert [gpu.numa_node for gpu in gpus] == [0] * 4 + [1] * 4
    assert [gpus[0].pcie_distances[gpu.uuid] for gpu in gpus[1:5]] == [10, 40, 40, 50]


def test_a_bridge_links_only_its_two_cards(plug_in, poll):
    append(plug_in(), "[gpu a]", "nvlinks = down, 00000000:0A:00.0")
    assert [gpu.nvlinks for gpu in poll().gpus] == [(B,), (A,), (), ()]


def test_a_failing_field_spoils_only_itself(plug_in, poll):
    node = plug_in()
    a, b, c, d = poll().gpus
    append(node, "[gpu b]", "memory_mib = !UNKNOWN", "minor = !NO_PERMISSION", "name = !UNKNOWN")
    assert poll().gpus == (a, replace(b, memory_mib=None, minor=None), c, d)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ("fault = GPU_IS_LOST", "GPU is lost"),
        ("fault = UNKNOWN", "Unknown Error"),
        ("memory_mib = !GPU_IS_LOST", "GPU is lost"),
        ("mig_mode = !UNKNOWN", "Unknown Error"),
    ],
)
def test_a_lost_card_keeps_its_identity_until_it_is_back(plug_in, poll, change, fault):
    node = plug_in()
    before, sound = poll(), node.read_text()
    append(node, "[gpu b]", change)
    lost = poll()
    assert lost.gpus[1] == replace(before.gpus[1], fault=fault, pcie_distances={})
    assert [gpu.uuid for gpu in lost.gpus if not gpu.fault] == [A, C, D]
    assert poll() == lost
    node.write_text(sound)
    assert poll() == before


def test_the_slices_of_a_lost_card_share_its_fault(plug_in, poll):
    node = plug_in("a100-x3-mig.ini")
    uuids = [gpu.uuid for gpu in poll().gpus]
    append(node, "[gpu a]", "fault = GPU_IS_LOST")
    assert [(gpu.uuid, gpu.fault) for gpu in poll().gpus] == [
        (uuid, "GPU is lost" if at < 4 else "") for at, uuid in enumerate(uuids)
    ]


def test_a_card_that_never_gave_its_uuid_is_unreadable(plug_in, poll):
    append(plug_in(), "[gpu b]", "fault = GPU_IS_LOST")
    fingerprint = poll()
    assert [gpu.uuid for gpu in fingerprint.gpus] == [A, C, D]
    assert fingerprint.unreadable == ("GPU 1: GPU is lost",)


def test_a_lost_card_is_not_taken_for_one_that_was_pulled_out(plug_in, poll):
    node = plug_in()
    poll()
    append(node, "[gpu b]", "present = no", "[gpu c]", "fault = GPU_IS_LOST")
    fingerprint = poll()
    assert [(gpu.uuid, gpu.index) for gpu in fingerprint.gpus] == [(A, 0), (D, 2)]
    assert fingerprint.unreadable == ("GPU 1: GPU is lost",)


def test_a_slice_that_cannot_be_read_is_reported(plug_in, poll):
    append(plug_in("a100-x3-mig.ini"), "[mig a1]", "fault = NO_PERMISSION")
    fingerprint = poll()
    card = fingerprint.gpus[0].uuid
    assert fingerprint.unreadable == (f"MIG device 1 of {card}: Insufficient Permissions",)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ("init_fault = DRIVER_NOT_LOADED", "driver is not loaded"),
        ("init_fault = LIB_RM_VERSION_MISMATCH", "version mismatch"),
        ("fault = UNKNOWN", "NVML failed: Unknown Error"),
    ],
)
def test_a_broken_driver_is_an_error_until_it_is_mended(plug_in, poll, change, error):
    node = plug_in()
    before, sound = poll(), node.read_text()
    append(node, "[node]", change)
    assert error in poll()
    node.write_text(sound)
    assert poll() == before


def test_a_node_with_no_readable_card_is_not_an_empty_node(plug_in, poll):
    append(plug_in(), "[defaults]", "fault = NO_PERMISSION")
    assert poll().startswith("No card could be read. GPU 0: Insufficient Permissions; GPU 1")
    assert has_gpus()


def test_a_driver_with_no_cards_is_an_empty_node(plug_in, poll):
    append(plug_in(), "[defaults]", "present = no")
    assert poll().gpus == ()
    assert not has_gpus()


@pytest.mark.skipif(bool(ctypes.util.find_library("nvidia-ml")), reason="NVML is installed")
def test_a_missing_library_is_named(poll, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert "libnvidia-ml.so.1 was not found" in poll()
    assert not has_gpus()

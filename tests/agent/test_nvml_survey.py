"""What the real pynvml gives of processes and Xids, over the stub."""

import os
import signal

import pytest

from gpuledger_agent import wire
from gpuledger_agent.host import read_host
from gpuledger_agent.nvidia.reader import NvmlReader
from tests.agent.processes import children
from tests.nvml_stub.stub import append


@pytest.fixture
def reader(cleanup):
    return cleanup(NvmlReader(deadline=30))


def xids(survey):
    return [each.xids for each in survey.health if each.xids]


def test_a_process_computes_if_it_is_on_either_compute_list(plug_in, reader):
    lists = ("compute_processes = 3:512, 2", "graphics_processes = 1, 2", "mps_processes = 4")
    append(plug_in(), "[gpu b]", *lists)
    survey = reader.read()
    assert {each.gpu for each in survey.processes} == {survey.gpus[1].uuid}
    assert [(each.pid, each.kind) for each in survey.processes] == [
        (1, "graphics"),
        *((pid, "compute") for pid in (2, 3, 4)),
    ]
    assert [each.pid for each in survey.processes if each.also_graphics] == [2]


def test_a_process_on_a_split_card_is_on_its_slice(plug_in, reader):
    append(plug_in("a100-x3-mig.ini"), "[mig a1]", "compute_processes = 7")
    survey = reader.read()
    its_slice = survey.gpus[2]
    assert [(each.pid, each.gpu) for each in survey.processes] == [(7, its_slice.uuid)]
    assert (its_slice.gpu_instance, its_slice.compute_instance, survey.unlisted) == (3, 0, {})


def test_a_slice_tells_where_it_was_cut_if_the_driver_does(plug_in, reader):
    append(plug_in("a100-x3-mig.ini"), "[mig a1]", "profile_id = 14", "placement_start = 0")
    places = [(each.profile_id, each.placement_start) for each in reader.read().gpus[:3]]
    assert places == [(None, None), (None, None), (14, 0)]


def test_a_list_that_cannot_be_read_is_not_an_empty_one(plug_in, reader):
    append(plug_in(), "[gpu a]", "compute_processes = !NO_PERMISSION", "[gpu b]", "mps_processes =")
    survey = reader.read()
    assert survey.unlisted == {survey.gpus[0].uuid: "Insufficient Permissions"}


def test_xid_totals_outlive_the_child_and_none_is_counted_twice(plug_in, reader):
    node, others = plug_in(), children(os.getpid())
    reader.read()
    append(node, "[gpu a]", "xids = 31*3")
    assert xids(reader.read()) == xids(reader.read()) == [{31: 3}]
    os.kill((children(os.getpid()) - others).pop(), signal.SIGKILL)
    assert not (reader.read().error and reader.read().error)
    append(node, "xids = 31*4")
    assert xids(reader.read()) == [{31: 4}]


def test_the_xids_of_an_answer_that_came_too_late_still_count(plug_in, cleanup):
    node, reader = plug_in(), cleanup(NvmlReader(deadline=0.2))
    assert any(not reader.read().error for _ in range(200))
    append(node, "[gpu a]", "xids = 119", "fault = HANG")
    assert "may be hung" in reader.read().error
    append(node, "fault = OK")
    assert xids(next(each for _ in range(200) if not (each := reader.read()).error)) == [{119: 1}]


def test_any_call_that_says_a_card_needs_a_reset_is_its_fault(plug_in, reader):
    node = plug_in("h100-x8-nvlink.ini")
    keys = ("utilization", "temperature", "ecc_corrected", "compute_processes", "nvlinks")
    keys += ("graphics_processes", "recovery_action", "fabric_state")
    for label, key in zip("abcdefgh", keys, strict=True):
        append(node, f"[gpu {label}]", f"{key} = !RESET_REQUIRED")
    assert [gpu.fault for gpu in reader.read().gpus] == ["GPU requires restart"] * 8


def test_a_slice_that_needs_a_reset_is_its_cards_fault(plug_in, reader):
    append(plug_in("a100-x3-mig.ini"), "[mig a1]", "fault = RESET_REQUIRED")
    assert reader.read().gpus[0].fault == "GPU requires restart"


def test_a_gb10_has_the_hosts_memory_and_no_pcie_link(plug_in, reader):
    append(plug_in(), "[defaults]", "memory_mib =", "[gpu a]", "name = NVIDIA GB10")
    survey = reader.read()
    assert [gpu.memory_mib for gpu in survey.gpus[:2]] == [read_host().memory_mib, None]
    assert [each.pcie_width for each in survey.health[:2]] == [None, 16]


def test_what_slows_a_card_is_read(plug_in, reader):
    node = plug_in("h100-x8-nvlink.ini")
    append(node, "[gpu a]", "throttle_reasons = 0x64", "pcie_width = 4", "utilization = 90")
    append(node, "nvlinks = down, 00000000:07:00.0", "fabric_state = in_progress")
    append(node, "[gpu c]", "fabric_status = UNKNOWN", "recovery_action = reboot")
    a, b, c, *_ = reader.read().health
    assert (a.slowdowns, a.slowdown_temperature_c) == ((wire.HW_THERMAL, wire.SW_THERMAL), 89)
    assert (a.pcie_width, a.pcie_busy_width, a.pcie_max_width) == (4, 4, 16)
    assert (a.nvlinks_up, a.nvlinks_down, len(b.nvlinks_up)) == ((1,), (0,), 18)
    assert (b.slowdowns, b.pcie_busy_width, b.recovery_action) == ((), None, 0)
    assert (a.fabric, b.fabric, c.fabric, c.recovery_action) == ("waiting", "ready", "failed", 2)


def test_a_sound_cards_health_does_not_change_from_poll_to_poll(plug_in, reader):
    node = plug_in()
    busy = ("utilization = 90", "pcie_gen = 3", "pcie_width = 16", "throttle_reasons = 0x4")
    idle = ("utilization = 0", "pcie_gen = 1", "pcie_width = 8", "throttle_reasons = 0x21")
    seen = []
    for lines in (busy, idle, (*busy, "throttle_reasons = 0x20"), idle):
        append(node, "[gpu a]", *lines)
        seen.append(reader.read().health)
    assert seen == seen[:1] * 4

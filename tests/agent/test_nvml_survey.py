"""What the real pynvml gives of processes and Xids, over the stub."""

import os
import signal

import pytest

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


def test_a_process_on_a_split_card_is_on_its_slice(plug_in, reader):
    append(plug_in("a100-x3-mig.ini"), "[mig a1]", "compute_processes = 7")
    survey = reader.read()
    its_slice = survey.gpus[2]
    assert [(each.pid, each.gpu) for each in survey.processes] == [(7, its_slice.uuid)]
    assert (its_slice.gpu_instance, its_slice.compute_instance, survey.unlisted) == (3, 0, {})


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

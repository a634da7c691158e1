"""What the agent reads from real cards, beside what nvidia-smi says."""

import time
from contextlib import closing
from pathlib import Path

import pytest

from gpuledger_agent.nvidia import landlock
from gpuledger_agent.nvidia.children import Child
from gpuledger_agent.nvidia.driver import kernel_address, read_driver
from gpuledger_agent.nvidia.reader import NvmlReader, read_once
from gpuledger_agent.nvidia.survey import Request
from tests.real_gpu.smi import query, smi
from tests.story.installation import Installation
from tests.story.processes import Process, until

AS_SMI_NAMES_THEM = {
    "uuid": "uuid",
    "model": "name",
    "index": "index",
    "memory_mib": "memory.total",
    "pci_bus_id": "pci.bus_id",
    "compute_capability": "compute_cap",
    "driver_version": "driver_version",
    "vbios": "vbios_version",
    "cores_clock_mhz": "clocks.max.sm",
    "memory_clock_mhz": "clocks.max.memory",
    "persistence_mode": "persistence_mode",
}


@pytest.fixture
def work(tmp_path, cuda_work):
    process = Process(cuda_work(1024), tmp_path / "work.log").wait_for(" computes")
    yield process
    process.kill()


def test_the_cards_are_those_of_nvidia_smi():
    ours = [
        {theirs: str(getattr(card, name)) for name, theirs in AS_SMI_NAMES_THEM.items()}
        for card in read_once(60).cards
    ]
    assert ours == query(*AS_SMI_NAMES_THEM.values())


def test_the_kernel_shows_a_card_with_work_as_started(work):
    driver = read_driver(Path("/"))
    assert driver.cards.keys() >= {kernel_address(each.pci_bus_id) for each in read_once(60).cards}
    assert driver.users
    assert driver.cuda_users
    assert any(each.is_started for each in driver.cards.values())


def test_a_process_its_memory_and_its_load_are_read(work):
    [theirs] = query("pid", "gpu_uuid", "used_memory", of="compute-apps")

    def busy():
        survey = reader.read()
        loaded = [each for each in survey.readings if (each.utilisation or 0) > 50]
        return loaded and (survey, *loaded)

    with closing(NvmlReader(60)) as reader:
        survey, reading = until(busy)
    assert [(each.pid, each.gpu) for each in survey.processes] == [(work.pid, theirs["gpu_uuid"])]
    assert reading.process_memory == ((work.pid, int(theirs["used_memory"])),)
    assert reading.memory_used_mib >= 1024


def test_nothing_is_open_between_polls(work):
    def holders():
        files = Path("/proc").glob("[0-9]*/fd/*")
        return {int(each.parts[2]) for each in files if each.resolve().match("/dev/nvidia*")}

    before = holders()
    with closing(NvmlReader(60)) as reader:
        assert reader.read().processes
        assert holders() == before >= {work.pid}


@pytest.mark.skipif(not landlock.is_available(), reason="the kernel lacks Landlock")
def test_a_card_that_a_session_refuses_itself_is_not_read():
    first, *others = read_once(60).cards
    child = Child()
    try:
        child.ask(Request("/", 60, hidden=[first.minor]))
        survey = child.receive(time.monotonic() + 60)
    finally:
        child.stop()
    assert [each.uuid for each in survey.cards] == [each.uuid for each in others]


@pytest.mark.parametrize("options", [["-q"], ["-q", "-x"]])
def test_this_drivers_output_declares_the_same_cards(api, tmp_path, options):
    def cards(api):
        fields = "uuid", "model", "memory_mib", "minor", "pci_bus_id", "driver_version", "vbios"
        return [[each[name] for name in fields] for each in api.items("/gpus")]

    with closing(Installation(tmp_path / "other")) as other:
        other.up()
        pasted = other.api()
        pasted.post("/nodes/pasted/import", smi(*options))
        assert cards(pasted) == cards(api)

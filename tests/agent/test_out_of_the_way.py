"""The agent's real processes, over the stub and a stand-in kernel, leave the driver alone."""

import os
import shutil
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpuledger_agent import wire
from gpuledger_agent.nvidia import landlock, pacing, programs
from gpuledger_agent.nvidia import reader as reader_module
from gpuledger_agent.nvidia.reader import GIVING_WAY, NvmlReader
from gpuledger_agent.nvidia.xids import KernelLog
from tests.agent.processes import children
from tests.nvml_stub import stub
from tests.nvml_stub.kernel import Kernel
from tests.nvml_stub.stub import append

pytestmark = pytest.mark.system
needs_landlock = pytest.mark.skipif(not landlock.is_available(), reason="the kernel lacks Landlock")
H100 = "h100-x8-nvlink.ini"


@pytest.fixture
def boot(plug_in, tmp_path, monkeypatch, cleanup):
    def boot(name="rtx2070s-x4.ini"):
        kernel = cleanup(Kernel(tmp_path / "root", plug_in(name)))
        monkeypatch.setenv("NVML_STUB_ROOT", str(kernel.root))
        kernel.load()
        return kernel

    return boot


@pytest.fixture
def kernel(boot):
    return boot()


@pytest.fixture
def agent(cleanup):
    def agent(kernel, deadline=30, **options):
        """A reader that has had its first look at the node."""
        reader = cleanup(NvmlReader(deadline, root=kernel.root, **options))
        wait_until(lambda: not reader.read().error)
        kernel.opened()
        return reader

    return agent


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock by which the agent paces its reads."""
    skipped = []
    clock = SimpleNamespace(monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr(pacing, "time", clock)
    return skipped.append


def wait_until(condition):
    until = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < until
        time.sleep(0.02)


def have_library(parent=None):
    """This test's descendants that have the library loaded."""
    found = set()
    for pid in children(parent or os.getpid()):
        with suppress(OSError):
            if "libnvidia-ml" in Path(f"/proc/{pid}/maps").read_text():
                found.add(pid)
        found |= have_library(pid)
    return found


def xids(survey):
    return [each.xids for each in survey.health if each.xids]


def test_nothing_is_open_between_polls_even_while_work_runs(kernel, agent):
    work = kernel.start("python", labels="abcd", computes=True)
    survey = agent(kernel).read()
    assert {each.pid for each in survey.processes} == {work.pid}
    assert (kernel.holders(), have_library()) == ({work.pid}, set())
    kernel.end(work)
    kernel.unload()


def test_an_unused_node_is_left_alone_and_sends_no_old_readings(kernel, agent, wait):
    work = kernel.start("python", labels="abcd", computes=True)
    append(kernel.node, "[gpu a]", "utilization = 99", "throttle_reasons = 0x40")
    reader = agent(kernel)
    busy = reader.read()
    assert busy.health[0].slowdowns == (wire.HW_THERMAL,)
    kernel.opened()
    kernel.end(work)
    wait(pacing.STOPPED_SECONDS - 60)
    idle = reader.read()
    assert (kernel.opened(), idle.gpus, idle.processes, idle.unlisted) == ("", busy.gpus, [], {})
    assert idle.readings == tuple(wire.Reading(gpu.uuid, utilisation=0) for gpu in busy.gpus)
    assert idle.health[0].slowdowns == ()
    wait(60)
    assert (reader.read().readings[1].temperature_c, kernel.opened()) == (34, "abcd")


@needs_landlock
def test_only_busy_cards_are_opened_and_the_fingerprint_stays_whole(kernel, agent):
    reader = agent(kernel)
    before = reader.read()
    work = kernel.start("python", labels="c", computes=True)
    append(kernel.node, "utilization = 97")
    survey = reader.read()
    assert (kernel.opened(), survey.gpus, survey.unlisted) == ("c", before.gpus, {})
    assert [(each.pid, each.gpu) for each in survey.processes] == [(work.pid, survey.gpus[2].uuid)]
    assert {each.uuid: each.utilisation for each in survey.readings} == {
        gpu.uuid: 97 * (gpu.index == 2) for gpu in survey.gpus
    }
    append(kernel.node, "fault = GPU_IS_LOST")
    assert reader.read().lost == [(2, "GPU is lost")]


@pytest.mark.parametrize("cause", ["no Landlock", pytest.param("NVML", marks=needs_landlock)])
def test_idle_cards_that_cannot_be_hidden_stay_started_only_while_work_runs(
    kernel, agent, monkeypatch, cause
):
    if cause == "NVML":
        append(kernel.node, "[node]", "refusal_fault = NO_PERMISSION")
    else:
        monkeypatch.setattr(landlock, "is_available", bool)
    reader = agent(kernel)
    work = kernel.start("python", labels="a", computes=True)
    assert [each.pid for each in reader.read().processes] == [work.pid]
    wait_until(lambda: kernel.holders("b"))
    kernel.end(work)
    wait_until(lambda: not kernel.holders())


@needs_landlock
@pytest.mark.parametrize("nvml", ["fails", "opens them anyway"])
def test_hiding_that_does_not_work_is_given_up_even_if_cards_are_slow_to_start(kernel, agent, nvml):
    if nvml == "fails":
        append(kernel.node, "[node]", "refusal_fault = NO_PERMISSION")
    else:
        for device in kernel.root.glob("dev/nvidia?"):
            device.symlink_to(device.rename(kernel.root / device.name))
    reader = agent(kernel, deadline=0.4)
    append(kernel.node, "[node]", "init_ms = 450")
    kernel.start("python", labels="a", computes=True)
    wait_until(lambda: reader.read() and len(children(os.getpid())) == 3)  # the third listens


@needs_landlock
def test_hidden_cards_that_nvml_still_counts_are_not_taken_for_lost(kernel, agent, wait):
    append(kernel.node, "[node]", "counts_refused = yes")
    reader = agent(kernel)
    kernel.start("python", labels="c", computes=True)
    for _ in range(2):
        survey = reader.read()
        assert (kernel.opened(), len(survey.gpus), survey.lost) == ("c", 4, [])
        wait(pacing.TROUBLED_SECONDS)


def test_a_kernel_that_shows_no_interrupts_has_no_card_taken_for_idle(kernel, agent):
    work = kernel.start("python", labels="a", computes=True)
    shutil.rmtree(kernel.sysfs("a") / "msi_irqs")
    reader = agent(kernel)
    assert [each.pid for each in reader.read().processes] == [work.pid]
    kernel.start("nvidia-smi", "-r", "-i", "1")
    shutil.rmtree(kernel.sysfs("a") / "msi_irqs")
    assert len(reader.read().unlisted) >= 3


@needs_landlock
def test_a_kernel_that_cannot_unload_modules_has_work_seen_and_resets_waited_for(kernel, agent):
    def start(*command, **options):
        process = kernel.start(*command, **options)
        for count in kernel.root.glob("sys/module/*/refcnt"):
            count.unlink()
        return process

    work = start("python", labels="a", computes=True)
    reader = agent(kernel)
    assert [each.pid for each in reader.read().processes] == [work.pid]
    start("nvidia-smi", "-r", "-i", "1")
    kernel.opened()
    assert (reader.read().error, kernel.opened()) == ("", "a")


def test_a_stopped_card_that_fails_to_start_for_a_job_is_noticed_at_once(kernel, agent):
    reader = agent(kernel)
    append(kernel.node, "[gpu b]", "present = no")
    kernel.log(f"NVRM: GPU {kernel.address('b')}: RmInitAdapter failed! (0x62:0x65:1792)")
    assert len(reader.read().gpus) == 3


@pytest.mark.parametrize("missing", ["b", "abcd"])
def test_cards_that_nvml_stopped_counting_are_looked_for_again(kernel, agent, wait, missing):
    reader = agent(kernel)
    for present, gap, count in [
        ("no", pacing.STOPPED_SECONDS, 4 - len(missing)),
        ("yes", pacing.TROUBLED_SECONDS, 4),
    ]:
        append(kernel.node, *(f"[gpu {label}]\npresent = {present}" for label in missing))
        wait(gap)
        assert len(reader.read().gpus) == count


@pytest.mark.parametrize("sees_module", [True, False])
def test_a_node_whose_every_session_misses_the_deadline_is_slow_and_not_hung(
    kernel, agent, monkeypatch, sees_module
):
    work = kernel.start("python", labels="abcd", computes=True)
    if not sees_module:
        shutil.rmtree(kernel.root / "sys/module")
    reader = agent(kernel, deadline=0.4)
    append(kernel.node, "[node]", "init_ms = 450")
    wait_until(lambda: not reader.read().error)
    survey = reader.read()
    assert (survey.error, len(survey.unlisted), survey.readings) == ("", 4, ())
    assert {each.pid for each in survey.processes} == {work.pid}
    append(kernel.node, "fault = HANG")
    monkeypatch.setattr(reader_module, "SLOW_SECONDS", 0)
    assert "may be hung" in reader.read().error


def test_cards_in_persistence_mode_are_read_at_every_poll(kernel, agent):
    kernel.start("nvidia-persistenced", labels="abcd")
    reader = agent(kernel)
    append(kernel.node, "[gpu d]", "temperature = 50")
    assert reader.read().readings[3].temperature_c == 50


def test_a_desktops_card_is_neither_woken_nor_kept_awake(kernel, agent, wait):
    kernel.start("Xorg", labels="abcd")
    reader = agent(kernel)
    for label in "abcd":
        for name, text in [("control", "auto"), ("runtime_suspended_time", "5")]:
            kernel.write(kernel.sysfs(label) / "power" / name, text)
    assert (reader.read().readings, kernel.opened()) == ((), "")
    for label in "abcd":
        kernel.write(kernel.sysfs(label) / "power/runtime_status", "suspended")
    wait(10 * pacing.STOPPED_SECONDS)
    assert (reader.read().error, kernel.opened()) == ("", "")
    work = kernel.start("python", labels="a", computes=True)
    kernel.write(kernel.sysfs("a") / "power/runtime_status", "active")  # for as long as CUDA runs
    assert reader.read().processes == reader.read().processes != []
    kernel.end(work)
    assert reader.read().processes == []


@needs_landlock
def test_while_a_card_is_reset_only_cards_with_work_are_read(kernel, agent, wait):
    kernel.start("nvidia-persistenced", labels="abcd")
    work = kernel.start("python", labels="a", computes=True)
    reader = agent(kernel)
    reset = kernel.start("nvidia-smi", "-r", "-i", "1")
    survey = reader.read()
    assert (kernel.opened(), [each.pid for each in survey.processes]) == ("a", [work.pid])
    assert survey.unlisted == {gpu.uuid: GIVING_WAY for gpu in survey.gpus[1:]}
    assert [each.uuid for each in survey.readings] == [survey.gpus[0].uuid]
    wait(pacing.LONGEST_WAIT_SECONDS)
    assert (reader.read().unlisted, kernel.opened(), reset.poll()) == ({}, "abcd", None)


def test_a_session_under_way_gives_way_to_a_reset(kernel, agent):
    daemon = kernel.start("nvidia-persistenced", labels="abcd")
    reader, surveys = agent(kernel), []
    append(kernel.node, "[gpu d]", "temperature = !HANG")
    poll = threading.Thread(target=lambda: surveys.append(reader.read()))
    poll.start()
    wait_until(lambda: kernel.holders("b") - {daemon.pid})
    kernel.end(daemon)
    with pytest.raises(OSError, match="In use"):
        kernel.reset("b")
    kernel.start("nvidia-smi", "--gpu-reset")
    poll.join()
    kernel.reset("b")
    assert (surveys[0].error, set(surveys[0].unlisted.values())) == ("", {GIVING_WAY})


@pytest.mark.parametrize(
    ("command", "is_exclusive"),
    [
        ("nvidia-smi -i 0 -mig 1", True),
        ("nvidia-smi mig -dgi", True),
        ("rmmod nvidia_uvm", True),
        ("modprobe -r nvidia", True),
        ("nvidia-installer --silent", True),
        ("nvidia-smi --query-gpu=clocks.max.sm,mig.mode.current -l 1", False),
        ("nvidia-smi mig -lgi", False),
        ("modprobe nvidia-drm", False),
    ],
)
def test_only_programs_that_need_the_driver_alone_are_waited_for(kernel, command, is_exclusive):
    kernel.start(*command.split())
    assert bool(programs.find_programs(kernel.root).exclusive) == is_exclusive


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to become other users")
@pytest.mark.parametrize(
    "under",
    [
        "setpriv --reuid=65534 --inh-caps=+dac_override --ambient-caps=+dac_override",
        "setpriv --bounding-set=-sys_admin,-sys_module",  # as root in a container is
        "unshare --map-root-user",
        "",  # a setuid program, such as `sudo`, that a user started through a link
    ],
)
def test_nobody_who_cannot_reset_a_card_makes_the_agent_look_away(kernel, under):
    if not under:
        Path(shutil.copy(sys.executable, kernel.root / "rmmod")).chmod(0o4700)
    assert kernel.start("rmmod", "nvidia", under=under.split()).poll() is None
    assert not programs.find_programs(kernel.root).exclusive


def test_a_mig_change_on_an_unused_node_is_noticed(boot, agent, wait):
    kernel = boot("a100-x3-mig.ini")
    reader = agent(kernel)
    tool = kernel.start("nvidia-smi", "-mig", "1")
    assert (reader.read().error, kernel.opened()) == ("", "")
    append(kernel.node, "[gpu c]", "mig_mode = yes")
    kernel.end(tool)
    wait(pacing.SETTLING_SECONDS)
    assert reader.read().gpus[-1].mig_enabled
    append(kernel.node, "[mig a2]", "parent = c")
    kernel.write("proc/driver/nvidia/capabilities/gpu2/mig/gi1/ci0/access", "")
    assert reader.read().gpus[-1].parent


def test_an_upgrade_shows_at_once_and_the_node_comes_back_with_the_driver(
    kernel, agent, tmp_path, monkeypatch
):
    installed = stub.build(tmp_path / "lib", "525.105.17") / stub.LIBRARY
    monkeypatch.setenv("LD_LIBRARY_PATH", str(installed.parent))
    reader = agent(kernel)
    (stub.build(tmp_path / "new", "580.65.06") / stub.LIBRARY).replace(installed)
    assert "version mismatch" in reader.read().error
    kernel.unload()
    append(kernel.node, "[node]", "driver_version = 580.65.06", "init_fault = HANG")
    assert "driver is not loaded" in reader.read().error  # and NVML is not asked to load it
    append(kernel.node, "init_fault = OK")
    kernel.load()
    assert reader.read().gpus[0].driver_version == "580.65.06"


def test_the_gpu_operators_library_is_found_when_it_comes(
    kernel, stub_library, monkeypatch, cleanup
):
    monkeypatch.delenv("LD_LIBRARY_PATH")
    reader, mounted = cleanup(NvmlReader(30, root=kernel.root)), kernel.root / "run/nvidia/driver"
    for _ in range(2):
        assert "was not found" in reader.read().error
        shutil.copytree(stub_library, mounted / "usr/lib/x86_64-linux-gnu")
        assert (len(reader.read().gpus), have_library()) == (4, set())
        shutil.rmtree(mounted)


def test_cards_that_are_slow_to_start_do_not_fail_the_poll(kernel, agent, wait):
    reader = agent(kernel, deadline=0.3)
    append(kernel.node, "[gpu a]", "vbios = new", "[node]", "fault = HANG")
    wait(pacing.STOPPED_SECONDS)
    assert (reader.read().error, len(reader.read().gpus)) == ("", 4)
    work = kernel.start("python", labels="a")
    assert list(reader.read().unlisted.values()) == [reader_module.SLOW]
    kernel.end(work)
    append(kernel.node, "fault = OK")
    wait_until(lambda: not kernel.holders())  # with no poll to tell it to
    assert reader.read().gpus[0].vbios == "new"


def test_xids_come_from_the_kernel_log_and_have_their_card_read(boot, agent):
    kernel = boot(H100)
    kernel.log_xid("a", 48)  # from before the agent was installed
    reader = agent(kernel)
    kernel.log("NVRM: Xid (PCI:0000:2a:00 GPU-I:03 GPU-CI:00): 94, pid=7, name=python, Contained")
    kernel.log_xid("b", 149, "NETIR_LINK_EVT  Fatal   XC0 i0 Link 08 (0x004505c6 0x00000000)")
    kernel.log_xid("b", 145, "RLW_REMAP Nonfatal XC0 i0 Link 02")
    kernel.log_xid("b", 154, "GPU recovery action changed from 0x1 (GPU Reset) to 0x0 (None)")
    kernel.log("x[7]: NVRM: Xid (PCI:0000:2a:00): 79, segfault at 0")
    append(kernel.node, "[gpu b]", "recovery_action = reset")
    survey = reader.read()
    assert xids(survey) == xids(reader.read()) == [{94: 1, 145: 1, 149: 1}]
    b = survey.health[1]
    assert (b.fatal_xids, b.recovery_action, b.hears_xids) == ({149: 1}, 1, True)


@pytest.mark.parametrize(("mode", "counted"), [(0o644, [{48: 1, 79: 1}]), (0o666, [{48: 1}])])
def test_an_xid_that_a_program_logged_counts_only_if_it_must_be_roots(kernel, agent, mode, counted):
    (kernel.root / "dev/kmsg").chmod(mode)
    reader = agent(kernel)
    kernel.log_xid("a", 48)
    kernel.log(f"NVRM: Xid (PCI:{kernel.address('a')[:-2]}): 79, a drill", priority=12)
    assert xids(reader.read()) == counted


@pytest.mark.parametrize("place", ["a container", "WSL"])
def test_a_log_that_the_driver_does_not_write_to_is_not_relied_on(kernel, agent, place):
    if place == "WSL":
        kernel.write("dev/dxg", "")
    else:
        (kernel.root / "dev/kmsg").unlink()
        (kernel.root / "dev/kmsg").symlink_to("/dev/null")
    assert not agent(kernel).read().health[0].hears_xids


def test_the_real_kernel_log_is_read_to_its_end_without_waiting(cleanup):
    log = cleanup(KernelLog(Path("/")))
    if not log.is_readable:
        pytest.skip("/dev/kmsg cannot be read")
    assert any(list(log.messages()))
    assert log.position > 0


def test_a_log_that_has_lost_lines_has_every_card_read(kernel, agent):
    reader = agent(kernel)
    kernel.log("eth0: link up")
    assert (reader.read().error, kernel.opened()) == ("", "")
    kernel.log("eth0: link down", dropped=5)
    assert (reader.read().error, kernel.opened()) == ("", "abcd")


def test_xids_from_while_the_agent_was_stopped_count_once(kernel, agent, tmp_path):
    def restart():
        reader = agent(kernel, state_dir=tmp_path)
        survey = reader.read()
        reader.close()
        return [(each.uuid, each.tally, each.xids) for each in survey.health if each.xids]

    kernel.log_xid("a", 48)
    assert restart() == []
    kernel.log_xid("a", 79)
    append(kernel.node, "[gpu a]", "fault = GPU_IS_LOST")
    [(uuid, tally, counts)] = restart()
    assert (uuid, counts, restart()) == (
        kernel.cards["a"]["uuid"],
        {79: 1},
        [(uuid, tally, counts)],
    )
    kernel.write("proc/sys/kernel/random/boot_id", "second")
    kernel.write("dev/kmsg", "")
    kernel.log_xid("b", 119)
    [(_, new_tally, counts)] = restart()
    assert (new_tally != tally, counts) == (True, {119: 1})
    (tmp_path / "xids.json").write_text("[1")
    assert restart() == []


def test_with_no_kernel_log_nvml_is_held_only_while_work_runs(kernel, agent):
    (kernel.root / "dev/kmsg").unlink()
    reader = agent(kernel)
    assert (reader.read().health[0].hears_xids, kernel.holders()) == (False, set())
    work = kernel.start("python", labels="a", computes=True)
    assert reader.read().health[0].hears_xids
    wait_until(lambda: kernel.holders("b"))
    kernel.start("nvidia-smi", "-r", "-i", "1", labels="")
    wait_until(lambda: not kernel.holders("b"))
    kernel.close()
    work = kernel.start("python", labels="a", computes=True)
    reader.read()
    wait_until(lambda: kernel.holders("b"))
    append(kernel.node, "[gpu a]", "xids = 119")
    kernel.end(work)
    wait_until(lambda: not kernel.holders())
    assert xids(reader.read()) == [{119: 1}]


def test_an_a100s_fabric_is_judged_by_its_managers_process(boot, agent):
    kernel = boot("a100-x3-mig.ini")
    reader = agent(kernel)

    def fabrics():
        return [each.fabric for each in reader.read().health]

    assert fabrics() == [wire.NO_FABRIC] * 3
    kernel.write("proc/driver/nvidia-nvswitch/devices/0000:07:00.0/information", "")
    assert fabrics() == [wire.NO_FABRIC, wire.NO_FABRIC, wire.NO_FABRIC_MANAGER]
    kernel.write("proc/2/comm", "sh")  # as in a container, where the manager may be out of sight
    assert fabrics()[2] is None
    kernel.start("nv-fabricmanager")
    assert fabrics()[2] == wire.FABRIC_READY


def test_a_card_that_the_agent_has_just_started_is_not_blamed_for_its_fabric(boot, agent):
    kernel = boot(H100)
    append(kernel.node, "[gpu a]", "fabric_state = in_progress")
    reader = agent(kernel)
    assert reader.read().health[0].fabric is None  # as in a VM, whose host runs Fabric Manager
    kernel.write("proc/driver/nvidia-nvswitch/devices/0000:07:00.0/information", "")
    assert reader.read().health[0].fabric == wire.FABRIC_WAITING
    kernel.start("nv-fabricmanager")
    assert reader.read().health[0].fabric is None
    kernel.start("nvidia-persistenced", labels="a")
    assert reader.read().health[0].fabric == wire.FABRIC_WAITING


def test_a_slot_has_a_name_and_limits_its_card(boot, agent):
    kernel = boot(H100)
    append(kernel.node, "[gpu a]", "pcie_width = 8", "pcie_gen = 4", "module_id = 3")
    kernel.write("sys/bus/pci/slots/7/address", kernel.address("a")[:-2])
    for label, width in [("a", "8"), ("b", "1")]:
        kernel.write(kernel.sysfs(label).with_name("max_link_width"), width)
        kernel.write(kernel.sysfs(label).with_name("max_link_speed"), "16.0 GT/s PCIe")
    survey = agent(kernel).read()
    assert [(gpu.slot, gpu.module_id) for gpu in survey.gpus[:2]] == [("7", 3), (None, None)]
    limits = [(each.pcie_max_width, each.pcie_max_generation) for each in survey.health]
    assert limits[:3] == [(8, 4), (16, 5), (16, 5)]

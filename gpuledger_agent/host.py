"""The machine around the GPUs, under the attribute names that Nomad jobs constrain."""

from __future__ import annotations

import hashlib
import os
import platform
import re
import shutil
import socket
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gpuledger_agent.host_files import inside
from gpuledger_agent.wire import Host

# A program on PATH -> the name of the Nomad task driver that uses it.
_RUNTIMES = {
    "docker": "docker",
    "podman": "podman",
    "containerd": "containerd-driver",
    "singularity": "singularity",
}
_GO_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_OS_NAMES = {"rhel": "redhat", "amzn": "amazon", "ol": "oracle"}
# Used where the kernel gives no clock speed, as in many ARM virtual machines.
_ASSUMED_CORE_MHZ = 2000
_FIRMWARE_ID = Path("/sys/class/dmi/id/product_uuid")


def machine_id() -> str:
    """A hash of the firmware's id, which a cloned disk does not share. Empty without root."""
    try:
        return hashlib.sha256(_FIRMWARE_ID.read_bytes().strip().lower()).hexdigest()
    except OSError:
        return ""


def read_host(root: Path = Path("/")) -> Host:
    """Reads only totals and limits, since free space and clock speed differ at every poll."""
    cpuinfo = _text(root / "proc/cpuinfo")
    cores, core_mhz = os.cpu_count() or 1, _core_mhz(root, cpuinfo)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    disk = shutil.disk_usage(root).total
    attributes = {
        "cpu.arch": _GO_ARCHITECTURES.get(platform.machine(), platform.machine()),
        "cpu.frequency": str(core_mhz),
        "cpu.modelname": _find(r"^model name\s*: (.+)", cpuinfo),
        "cpu.numcores": str(cores),
        "cpu.totalcompute": str(cores * core_mhz),
        "kernel.arch": platform.machine(),
        "kernel.name": platform.system().lower(),
        "kernel.version": platform.release(),
        "memory.totalbytes": str(memory),
        "unique.hostname": socket.gethostname(),
        "unique.storage.bytestotal": str(disk),
        **_operating_system(_text(inside(root, "etc/os-release"))),
    }
    return Host(
        cpu_mhz=cores * core_mhz,
        memory_mib=memory // 2**20,
        disk_mib=min(disk // 2**20, 2**31 - 1),  # some network file systems claim exabytes
        attributes={name: value for name, value in attributes.items() if value},
    )


def find_drivers() -> list[str]:
    return [driver for program, driver in _RUNTIMES.items() if shutil.which(program)]


def with_drivers(host: Host, drivers: Sequence[str]) -> Host:
    attributes = {**host.attributes, **{f"driver.{name}": "1" for name in drivers}}
    return replace(host, drivers=tuple(dict.fromkeys(drivers)), attributes=attributes)


def _core_mhz(root: Path, cpuinfo: str) -> int:
    limit = _text(root / "sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq")
    if kilohertz := _find(r"^(\d+)$", limit):
        return int(kilohertz) // 1000
    # Without frequency scaling this is the nominal clock, give or take its calibration at boot.
    if megahertz := _find(r"^cpu MHz\s*: (\d+)", cpuinfo):
        return round(int(megahertz), -2)
    return _ASSUMED_CORE_MHZ


def _operating_system(release: str) -> dict[str, str]:
    name = _find(r"""^ID=["']?([\w.-]+)""", release)
    version = _find(r"""^VERSION_ID=["']?([\w.-]+)""", release)
    return {"os.name": _OS_NAMES.get(name, name), "os.version": version}


def _find(pattern: str, text: str) -> str:
    found = re.search(pattern, text, re.MULTILINE)
    return " ".join(found[1].split()) if found else ""


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""

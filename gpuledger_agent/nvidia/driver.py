"""What the kernel says of the driver and its cards, without opening or waking either.

/proc/driver/nvidia/gpus/*/information is never read, because that wakes the card.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuledger_agent.workloads import procfs

_GIGATRANSFERS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6, 128: 7}  # to the PCIe generation


class Power(NamedTuple):
    # The driver starts a card when it is opened, which takes seconds, and stops it when it is
    # closed. Persistence mode keeps it started. A stopped card has no process.
    is_started: bool = True
    may_sleep: bool = False  # runtime power management turns it off when it has no work
    is_asleep: bool = False

    @property
    def is_off(self) -> bool:
        return self.is_asleep or not self.is_started


@dataclass(frozen=True)
class Driver:
    is_loaded: bool = False  # False also where the module is out of sight, as under WSL
    users: int = 0  # the device files that are open
    cuda_users: int = 0  # of those of nvidia-uvm, which every CUDA process opens
    cards: Mapping[str, Power] = field(default_factory=dict)  # by PCI address
    has_switches: bool = False
    layout: tuple[object, ...] = ()  # changes with the module, its cards and their MIG instances


def read_driver(root: Path) -> Driver:
    module, bus = root / "sys/module/nvidia", PciBus(root)
    if not (identity := file_identity(module)):
        return Driver()
    addresses = sorted(each for each in _names(root / "sys/bus/pci/drivers/nvidia") if ":" in each)
    try:
        instances = sorted(root.glob("proc/driver/nvidia/capabilities/gpu*/mig/gi*/ci*"))
    except OSError:  # one was destroyed meanwhile
        instances = []
    cuda_users = _users(root / "sys/module/nvidia_uvm")
    cards = {address: bus.power(address) for address in addresses}
    if cuda_users and not any(each.is_started for each in cards.values()):
        cards = dict.fromkeys(cards, Power())  # this kernel does not show which cards are started
    return Driver(
        is_loaded=True,
        users=_users(module),
        cuda_users=cuda_users,
        cards=cards,
        has_switches=bool(_names(root / "proc/driver/nvidia-nvswitch/devices")),
        layout=(identity[0], addresses, instances),
    )


def _users(module: Path) -> int:
    """Each open device file counts as a reference, and so does each module that needs this one."""
    if module.exists() and not (module / "refcnt").exists():
        return 1  # a kernel that cannot unload modules keeps no count, so there may be users
    return max(0, _number(module / "refcnt") - len(_names(module / "holders")))


class PciBus:
    def __init__(self, root: Path) -> None:
        self._root, self._folder = root, root / "sys/bus/pci"

    def power(self, address: str) -> Power:
        device = self._folder / "devices" / address
        # A card has interrupts only while it is started: message-signalled ones, or else a line.
        is_started = bool(_names(device / "msi_irqs")) or os.path.exists(
            f"{self._root}/proc/irq/{_number(device / 'irq')}/nvidia"
        )
        is_asleep = read_text(device / "power/runtime_status").startswith("suspend")
        has_slept = _number(device / "power/runtime_suspended_time") > 0
        is_managed = has_slept and read_text(device / "power/control") == "auto"
        return Power(is_started, is_asleep or is_managed, is_asleep)

    def slot_name(self, address: str) -> str | None:
        slots, place = self._folder / "slots", address.partition(".")[0]
        found = (name for name in _names(slots) if read_text(slots / name / "address") == place)
        return min(filter(str.isprintable, found), default=None)

    def slot_limits(self, address: str) -> tuple[int | None, int | None]:
        """The greatest width and generation of the port that the card is plugged into."""
        port = (self._folder / "devices" / address).resolve().parent
        speed = read_text(port / "max_link_speed").partition(" ")[0]
        generation = _GIGATRANSFERS.get(float(speed)) if speed[:1].isdigit() else None
        return _number(port / "max_link_width") or None, generation


def kernel_address(bus_id: str | None) -> str:
    """NVML's 00000000:2A:00.0 as the kernel writes it: 0000:2a:00.0."""
    domain, _, rest = (bus_id or "").lower().partition(":")
    return f"{domain.lstrip('0').zfill(4)}:{rest}" if rest else ""


def file_identity(path: Path | str) -> tuple[int, ...]:
    """Changes when the file is replaced or rewritten. It is empty if there is no such file."""
    try:
        stat = os.stat(path)
    except OSError:
        return ()
    return stat.st_ino, stat.st_dev, stat.st_mtime_ns


def read_text(path: Path | str) -> str:
    """A small file of /proc or /sys, or "" if it cannot be read."""
    try:
        return procfs.read_text(str(path)).strip()
    except OSError:
        return ""


def _number(path: Path) -> int:
    text = read_text(path)
    return int(text) if text.isdigit() else 0


def _names(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []

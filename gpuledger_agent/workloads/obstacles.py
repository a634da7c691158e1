"""What can keep a container from a GPU although it has the device file and its cgroup allows it."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from gpuledger_agent.host_files import on_host
from gpuledger_agent.workloads import procfs, selinux
from gpuledger_agent.workloads.device_numbers import (
    NVIDIACTL,
    Device,
    DeviceMap,
    UnknownAccessError,
)

CDI_FOLDERS = ("/etc/cdi", "/var/run/cdi")
_DAC_OVERRIDE = 1 << 1


class DeviceFile(NamedTuple):
    name: str
    device: Device
    status: os.stat_result
    has_acl: bool = False
    label: str = ""  # SELinux's, if that is enforcing


class Obstacle(NamedTuple):
    devices: frozenset[Device] = frozenset()  # what it cannot open
    cause: str = ""
    remedy: str = ""


def read_device_file(path: str, status: os.stat_result, numbers: DeviceMap) -> DeviceFile:
    name, device = os.path.basename(path), (os.major(status.st_rdev), os.minor(status.st_rdev))
    if device not in numbers.everything and device not in numbers.controls:
        return DeviceFile(name, device, status)
    label = selinux.file_label(path) if selinux.is_enforcing() else ""
    return DeviceFile(name, device, status, _has_acl(path), label)


def find_obstacle(
    pids: Sequence[int],
    files: Sequence[DeviceFile],
    numbers: DeviceMap,
    capabilities: Sequence[str],
) -> Obstacle:
    """The first obstacle that stops all of these processes. Raises UnknownAccessError."""
    needed = [each for each in files if each.device in numbers.everything | numbers.controls]
    found = (
        _stale_numbers(files, numbers)
        or _missing_uvm(files, numbers, capabilities)
        or _selinux(pids[0], needed)
        or _permissions(pids, needed)
    )
    return found or Obstacle()


def _stale_numbers(files: Sequence[DeviceFile], numbers: DeviceMap) -> Obstacle | None:
    """The kernel picks some majors anew at each boot, but a CDI spec keeps the ones that it saw."""
    found = {each.device for each in files}
    for file in sorted(files, key=lambda each: (each.name != "nvidia-uvm", each.name)):
        right = numbers.meant_by(file.name, file.device)
        if right and right not in found:
            specs = " and ".join(_specs_with(file))
            return Obstacle(
                frozenset([right]),
                f"its {file.name} has the major number {file.device[0]} and the driver's is "
                f"{right[0]}, so CUDA cannot start",
                f"Regenerate the stale CDI spec {specs} with `nvidia-ctk cdi generate "
                "--output=FILE`, and recreate the container. The number can change at each boot."
                if specs
                else "Recreate the container. If the number is still wrong, regenerate the CDI "
                "spec in /etc/cdi or /var/run/cdi with `nvidia-ctk cdi generate --output=FILE`, "
                f"and check the node's own {file.name}.",
            )
    return None


def _missing_uvm(
    files: Sequence[DeviceFile], numbers: DeviceMap, capabilities: Sequence[str]
) -> Obstacle | None:
    """A container that only draws or monitors is rightly given nvidiactl and no nvidia-uvm."""
    found = {each.device for each in files}
    missing = numbers.controls - found
    if not (missing and NVIDIACTL in found and {"compute", "all"}.intersection(capabilities)):
        return None
    return Obstacle(
        missing,
        "it has no nvidia-uvm, so CUDA cannot start",
        "Recreate the container with /dev/nvidia-uvm. If a CDI spec gives it its GPUs, first run "
        "`nvidia-modprobe -u -c 0` and regenerate the spec with `nvidia-ctk cdi generate`.",
    )


def _specs_with(file: DeviceFile) -> Iterator[str]:
    for folder in CDI_FOLDERS:
        for spec in sorted(on_host(folder).glob("*")):
            with suppress(OSError):
                if spec.suffix in (".yaml", ".json") and spec.is_file():
                    text = spec.read_text(errors="replace")
                    if file.name in text and re.search(rf'major"?: *{file.device[0]}\b', text):
                        yield f"{folder}/{spec.name}"


def _selinux(pid: int, files: Sequence[DeviceFile]) -> Obstacle | None:
    labels = {each.label for each in files} - {""}
    if not labels:
        return None
    try:
        process = selinux.process_label(pid)
        refused = {label for label in labels if not selinux.allows(process, label)}
    except (OSError, ValueError) as error:
        raise UnknownAccessError(
            "SELinux is enforcing, and does not tell the agent whether it lets this container "
            "open its GPUs."
        ) from error
    if not refused:
        return None
    return Obstacle(
        _closed(files, {each for each in files if each.label in refused}),
        f"SELinux does not let {process} open files with the label {min(refused)}",
        selinux.REMEDY,
    )


def _permissions(pids: Sequence[int], files: Sequence[DeviceFile]) -> Obstacle | None:
    """Some distributions keep NVIDIA's device files for the group `video`."""
    refused = {each for each in files if not (each.status.st_mode & 0o006 or each.has_acl)}
    for pid in pids:
        with suppress(OSError):  # it has just ended
            refused = {each for each in refused if not _may_open(pid, each.status)}
    if not refused:
        return None
    file = min(refused, key=lambda each: each.name)
    return Obstacle(
        _closed(files, refused),
        f"its user may not open {file.name}, which has the mode {file.status.st_mode & 0o777:o}",
        f"Recreate the container with `--group-add {file.status.st_gid}`. With rootless Podman, "
        "put your user in that group and pass `--group-add keep-groups`.",
    )


def _closed(files: Sequence[DeviceFile], refused: Set[DeviceFile]) -> frozenset[Device]:
    """The devices whose every file is refused."""
    open_ones = {each.device for each in files if each not in refused}
    return frozenset(each.device for each in refused) - open_ones


def _may_open(pid: int, file: os.stat_result) -> bool:
    lines = (line.partition(":") for line in procfs.read_text(f"/proc/{pid}/status").splitlines())
    status = {name: value.split() for name, _, value in lines}
    # In a user namespace, root overrides permissions only on files whose owner is mapped there.
    if int(status["CapEff"][0], 16) & _DAC_OVERRIDE and _is_mapped(pid, file.st_uid):
        return True
    if str(file.st_uid) == status["Uid"][-1]:
        return bool(file.st_mode & 0o600)
    return str(file.st_gid) in (status["Gid"][-1], *status["Groups"]) and bool(file.st_mode & 0o060)


def _is_mapped(pid: int, uid: int) -> bool:
    ranges = (map(int, line.split()) for line in procfs.read(f"/proc/{pid}/uid_map").splitlines())
    return any(first <= uid < first + count for _, first, count in ranges)


def _has_acl(path: str) -> bool:
    with suppress(OSError):
        return "system.posix_acl_access" in os.listxattr(path, follow_symlinks=False)
    return False

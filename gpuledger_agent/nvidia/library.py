"""Finds NVML, in the GPU Operator's driver container if the node has one."""

from __future__ import annotations

import ctypes
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import pynvml

from gpuledger_agent.host_files import host_root, inside, is_contained
from gpuledger_agent.nvidia.survey import NOT_LOADED

_NAME = "libnvidia-ml.so.1"
_OPERATOR_ROOT = os.environ.get("GPULEDGER_DRIVER_ROOT") or "/run/nvidia/driver"
# Where distributions keep libraries.
_FOLDERS = [
    f"{prefix}{folder}"
    for prefix in ("usr/", "")
    for folder in ("lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "lib")
]
_ADVICE = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        f"NVIDIA's library {_NAME} was not found, on the node or under {_OPERATOR_ROOT}. Install "
        "the NVIDIA driver, or add the library's folder to LD_LIBRARY_PATH."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: NOT_LOADED,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "Driver/library version mismatch: the NVIDIA driver was upgraded while it was loaded. "
        "Load the new driver, or reboot the node."
    ),
}


def load(root: Path) -> str:
    """Loads the library from where the linker would not look, and returns its path, if it is there.

    pynvml asks for the library by name, and gets the one that is already loaded under that name.
    """
    host = host_root() if is_contained() else root
    # The Operator's copy goes first, since it matches the module that the Operator loaded.
    roots = [inside(host, _OPERATOR_ROOT), *[host] * is_contained()]
    for each in roots:
        for folder in _FOLDERS:
            with suppress(OSError):
                ctypes.CDLL(str(file := inside(each, f"{folder}/{_NAME}")))
                if is_contained():
                    _copy_device_files(reversed(roots), root)
                return str(file.with_name(_NAME))
    return ""


def _copy_device_files(sources: Iterable[Path], root: Path) -> None:
    """A container's /dev is filled as it starts, which may be before the driver is loaded."""
    files = {
        root / file.relative_to(source): file
        for source in sources
        for pattern in ("dev/nvidia*", "dev/nvidia-caps/*")
        for file in source.glob(pattern)
    }
    for ours, theirs in files.items():
        with suppress(OSError):
            wanted = theirs.lstat()
            is_current = ours.exists() and ours.stat().st_rdev == wanted.st_rdev
            if stat.S_ISCHR(wanted.st_mode) and not is_current:
                ours.parent.mkdir(exist_ok=True)
                ours.unlink(missing_ok=True)
                os.mknod(ours, wanted.st_mode, wanted.st_rdev)


def advice_for(error: pynvml.NVMLError) -> str:
    default = f"NVML failed: {error}. See whether `nvidia-smi` works on the node."
    return _ADVICE.get(error.value, default)


def loaded_path() -> str:
    """The path under which this process found the library, or "" if it has none."""
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        if "/libnvidia-ml.so" in line:
            # The map names the versioned file, and an upgrade moves the link beside it.
            return str(Path(line[line.index("/") :]).with_name(_NAME))
    return ""

"""The `cuda` and `gpu` blocks, reduced to one spelling of what they need."""

import re

from msgspec import Struct

from scheduling.spec.arvados.shapes import CudaBlock, GpuBlock, RuntimeConstraints
from scheduling.spec.messages import quoted
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.types import DeviceRequest, Rule, SpecError
from scheduling.spec.units import whole_mib

_VENDORS = {"cuda": "nvidia", "rocm": "amd"}
_VERSION = re.compile(r"[0-9]{1,9}(\.[0-9]{1,9}){0,3}")
_ROCM_TARGET = re.compile(r"[\w.:+-]{1,64}", re.ASCII)
_FIRST_DRIVER_RELEASE = 100  # CUDA versions are far below it, kernel driver releases above


class GpuNeed(Struct, frozen=True):
    stack: str
    count: int
    version: str
    targets: tuple[str, ...]
    vram: int


def gpu_need(constraints: RuntimeConstraints) -> GpuNeed | None:
    """None if no GPU is asked for. Errors name a path below runtime_constraints."""
    old = _of_cuda(constraints.cuda) if constraints.cuda else None
    new = _of_gpu(constraints.gpu) if constraints.gpu else None
    if old and new and old != new:
        raise SpecError("cuda: it asks for other GPUs than the gpu block does. Keep one of them.")
    return old or new


def is_gfx(target: str) -> bool:
    return target.startswith("gfx")


def device_request(need: GpuNeed) -> DeviceRequest:
    rules = []
    if need.stack == "cuda":
        rules.append(Rule("${device.attr.cuda_version}", ">=", need.version))
    if need.targets:
        is_minimum = need.stack == "cuda" and len(need.targets) == 1
        operator = ">=" if is_minimum else "set_contains_any"
        rules.append(Rule("${device.attr.compute_capability}", operator, ",".join(need.targets)))
    if need.vram:
        rules.append(Rule("${device.attr.memory}", ">=", _size(need.vram)))
    return DeviceRequest(
        count=need.count,
        vendor=_vendor(need),
        constraints=tuple(checked_rule(rule, "device") for rule in rules),
        one_model=False,
        slices="never",
    )


def _vendor(need: GpuNeed) -> str:
    # A gfx target already says whose card it is, even if a fleet file left its vendor out.
    if need.targets and all(map(is_gfx, need.targets)):
        return ""
    return _VENDORS[need.stack]


def _of_cuda(block: CudaBlock) -> GpuNeed | None:
    if block.device_count is None and (block.driver_version or block.hardware_capability):
        raise SpecError("cuda.device_count: it is missing. Say how many GPUs, or 0 for none.")
    if not block.device_count:
        return None
    version = _cuda_version(block.driver_version, "cuda.driver_version")
    capability = _version(block.hardware_capability, "cuda.hardware_capability")
    return GpuNeed("cuda", block.device_count, version, (capability,), vram=0)


def _of_gpu(block: GpuBlock) -> GpuNeed | None:
    if block.stack and block.stack not in _VENDORS:
        raise SpecError(f'gpu.stack: {quoted(block.stack)} is unknown. Use "cuda" or "rocm".')
    if block.device_count is None and (block.driver_version or block.hardware_target or block.vram):
        raise SpecError("gpu.device_count: it is missing. Say how many GPUs, or 0 for none.")
    if not block.device_count:
        return None
    written = block.hardware_target or []
    stack = block.stack or ("rocm" if any(map(is_gfx, written)) else "cuda")
    read_version, read_target = (
        (_cuda_version, _version) if stack == "cuda" else (_version, _rocm_target)
    )
    version = read_version(block.driver_version, "gpu.driver_version")
    targets = {read_target(text, "gpu.hardware_target") for text in written}
    return GpuNeed(stack, block.device_count, version, tuple(sorted(targets)), block.vram or 0)


def _version(text: str | None, path: str) -> str:
    """One spelling for "11", "11.0" and "11.0.0"."""
    text = (text or "").strip()
    parts = [int(part) for part in text.split(".")] if _VERSION.fullmatch(text) else []
    if not any(parts):
        raise SpecError(f'{path}: {quoted(text)} is not a version. Write it like "8.0" or "12.2".')
    parts.append(0)
    while len(parts) > 2 and parts[-1] == 0:
        parts.pop()
    return ".".join(map(str, parts))


def _cuda_version(text: str | None, path: str) -> str:
    version = _version(text, path)
    if int(version.partition(".")[0]) >= _FIRST_DRIVER_RELEASE:
        raise SpecError(
            f"{path}: {version} looks like a kernel driver release. "
            'Give the CUDA version that the job needs, such as "12.2".'
        )
    return version


def _rocm_target(text: str | None, path: str) -> str:
    text = (text or "").strip()
    if not _ROCM_TARGET.fullmatch(text):
        raise SpecError(f'{path}: {quoted(text)} is not a ROCm target. Write it like "gfx1100".')
    return text


def _size(size_in_bytes: int) -> str:
    """In the largest unit that is exact, since a waiting job's reason quotes it."""
    for unit, factor in (("GiB", 2**30), ("GB", 10**9), ("MiB", 2**20), ("MB", 10**6)):
        if size_in_bytes % factor == 0:
            return f"{size_in_bytes // factor} {unit}"
    return f"{whole_mib(size_in_bytes)} MiB"  # cards have whole MiB, so no match changes

"""The NVML calls: for cards and slices, readings, health, processes, links and Xids.

Any call about one card raises if its error says that the card is lost or needs a reset.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, Callable, NamedTuple

import pynvml

from gpuledger_agent import wire
from gpuledger_agent.nvidia.driver import PciBus, kernel_address
from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL
from gpuledger_agent.observation import COMPUTE, GRAPHICS, Process
from gpuledger_agent.pcie import bandwidth_mb_s
from gpuledger_agent.unified_memory import uses_host_memory
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Gpu, Health, Reading

Handle = Any  # an opaque ctypes pointer

_CARD_FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NOT_SUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

_NUMA_MASK_WORDS = 4

_NVSWITCH = "NVSwitch"

_MAX_XIDS_AT_ONCE = 5_000

# From nvml.h, since the oldest pynvml that we support lacks their names.
_RESET_STATUS, _DRAIN_AND_RESET_STATUS, _RECOVERY_ACTION = 226, 227, 230
_RESET, _DRAIN_AND_RESET = 1, 4

_SLOWDOWNS = {
    wire.SW_THERMAL: pynvml.nvmlClocksThrottleReasonSwThermalSlowdown,
    wire.HW_THERMAL: pynvml.nvmlClocksThrottleReasonHwThermalSlowdown,
    wire.HW_SLOWDOWN: pynvml.nvmlClocksThrottleReasonHwSlowdown,
    wire.POWER_BRAKE: pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown,
}


def read_uuid(handle: Handle) -> str:
    uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    return normalise_uuid(uuid) or uuid


def read_card(handle: Handle, card: Gpu, bus: PciBus) -> Gpu:
    """Fills in a card of which the UUID and index are known."""
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle)
    ecc_modes = _optional(pynvml.nvmlDeviceGetEccMode, handle)
    card = replace(
        card,
        model=_text(pynvml.nvmlDeviceGetName, handle) or UNKNOWN_MODEL,
        memory_mib=_memory_mib(handle),
        minor=_optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        pci_bus_id=pci.busId if pci else None,
        mig_enabled=_is_split(handle),
        compute_capability="{}.{}".format(*capability) if capability else None,
        driver_version=_optional(pynvml.nvmlSystemGetDriverVersion),
        cuda_version=_cuda_version(),
        serial=_text(pynvml.nvmlDeviceGetSerial, handle),
        part_number=_text(pynvml.nvmlDeviceGetBoardPartNumber, handle),
        vbios=_text(pynvml.nvmlDeviceGetVbiosVersion, handle),
        ecc_enabled=bool(ecc_modes[0]) if ecc_modes else None,
        bar1_mib=_bar1_mib(handle),
        power_w=None if milliwatts is None else milliwatts // 1000,
        cores_clock_mhz=_optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=_optional(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        pci_bandwidth_mb_s=_pci_bandwidth(handle),
        display_state=_enabled_or_disabled(_optional(pynvml.nvmlDeviceGetDisplayMode, handle)),
        persistence_mode=_enabled_or_disabled(
            _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
        ),
        numa_node=_numa_node(handle),
        slot=bus.slot_name(kernel_address(pci.busId)) if pci else None,
        module_id=_module_id(handle),
    )
    if not card.memory_mib and uses_host_memory(card.model, card.compute_capability):
        host_memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return replace(card, memory_mib=_mib(host_memory))
    return card


def read_slices(handle: Handle, card: Gpu) -> tuple[list[tuple[Gpu, Handle]], list[str]]:
    """The card's slices with their handles, and a message for each that could not be read."""
    slices, unreadable = [], []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            slice_handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            slices.append((_read_slice(slice_handle, handle, card, slot), slice_handle))
        except pynvml.NVMLError as error:
            if error.value in _CARD_FAULTS:
                raise
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # an empty slot
                unreadable.append(f"MIG device {slot} of {card.uuid}: {error}")
    return slices, unreadable


def _read_slice(handle: Handle, card_handle: Handle, card: Gpu, slot: int) -> Gpu:
    number = _optional(pynvml.nvmlDeviceGetGpuInstanceId, handle)
    info = None if number is None else _optional(_gpu_instance_info, card_handle, number)
    return replace(
        card,
        uuid=read_uuid(handle),
        model=_text(pynvml.nvmlDeviceGetName, handle) or f"{card.model} MIG",
        memory_mib=_memory_mib(handle),
        bar1_mib=_bar1_mib(handle),
        index=slot,
        minor=None,
        parent=card.uuid,
        gpu_instance=number,
        compute_instance=_optional(pynvml.nvmlDeviceGetComputeInstanceId, handle),
        mig_enabled=False,
        profile_id=info.profileId if info else None,
        placement_start=info.placement.start if info else None,
    )


def _gpu_instance_info(card_handle: Handle, number: int) -> Any:
    return pynvml.nvmlGpuInstanceGetInfo(pynvml.nvmlDeviceGetGpuInstanceById(card_handle, number))


def _is_split(handle: Handle) -> bool:
    # A failure here is the card's fault: to guess "whole" could hand out a card that is split.
    modes = _if_supported(pynvml.nvmlDeviceGetMigMode, handle)
    return modes is not None and bool(modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE)


def _text(call: Callable[[Handle], str], handle: Handle) -> str | None:
    text: str = (_optional(call, handle) or "").strip()
    return text if text and text.isprintable() else None


def _memory_mib(handle: Handle) -> int | None:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    return _mib(memory.total) if memory else None


def _bar1_mib(handle: Handle) -> int | None:
    bar1 = _optional(pynvml.nvmlDeviceGetBAR1MemoryInfo, handle)
    return _mib(bar1.bar1Total) if bar1 else None


def _mib(size: int) -> int:
    return size // 2**20


def _cuda_version() -> str | None:
    number = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def _pci_bandwidth(handle: Handle) -> int | None:
    generation = _optional(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, handle)
    width = _optional(pynvml.nvmlDeviceGetMaxPcieLinkWidth, handle)
    return bandwidth_mb_s(generation, width)


def _enabled_or_disabled(state: Any) -> str | None:
    return None if state is None else "Enabled" if state else "Disabled"


def _module_id(handle: Handle) -> int | None:
    number = ctypes.c_uint()  # every pynvml takes a reference, and only the newer return a value
    result = _optional(pynvml.nvmlDeviceGetModuleId, handle, ctypes.byref(number))
    return number.value if result == pynvml.NVML_SUCCESS else None


def _numa_node(handle: Handle) -> int | None:
    # nvmlDeviceGetNumaNodeId answers only where the GPU is itself a NUMA node.
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    words = _optional(pynvml.nvmlDeviceGetMemoryAffinity, handle, _NUMA_MASK_WORDS, scope) or ()
    nodes = [64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1]
    return nodes[0] if len(nodes) == 1 else None


def read_gauges(handle: Handle, uuid: str) -> Reading:
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # Version 1 counts the driver's own reservation as used.
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Reading(
        uuid=uuid,
        utilisation=rates.gpu if rates else None,
        memory_used_mib=memory.used // 2**20 if memory else None,
        temperature_c=_optional(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        power_w=None if milliwatts is None else milliwatts // 1000,
    )


def read_health(handle: Handle, card: Gpu, bus: PciBus) -> Health:
    def errors(kind: int, since: int) -> int | None:
        count: int | None = _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, since)
        return count

    rows = _optional(pynvml.nvmlDeviceGetRemappedRows, handle)
    retiring = _optional(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    links_up, links_down = _nvlinks(handle)
    threshold = pynvml.NVML_TEMPERATURE_THRESHOLD_SLOWDOWN
    health = Health(
        uuid=card.uuid,
        ecc_corrected=errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
        ecc_uncorrected=errors(uncorrected, pynvml.NVML_VOLATILE_ECC),
        ecc_uncorrected_lifetime=errors(uncorrected, pynvml.NVML_AGGREGATE_ECC),
        remapped_rows=rows[0] + rows[1] if rows else None,
        remap_pending=bool(rows[2]) if rows else None,
        remap_failed=bool(rows[3]) if rows else None,
        retired_pages=_retired_pages(handle),
        retirement_pending=None if retiring is None else bool(retiring),
        recovery_action=_recovery_action(handle),
        slowdowns=_slowdowns(handle),
        slowdown_temperature_c=_optional(
            pynvml.nvmlDeviceGetTemperatureThreshold, handle, threshold
        ),
        nvlinks_up=links_up,
        nvlinks_down=links_down,
        fabric=_fabric(handle),
    )
    # A system on a chip has no PCIe link, and reports one lane.
    is_on_chip = uses_host_memory(card.model, card.compute_capability)
    return health if is_on_chip else _with_pcie_link(health, handle, card, bus)


def _recovery_action(handle: Handle) -> int | None:
    fields = [_RECOVERY_ACTION, _DRAIN_AND_RESET_STATUS, _RESET_STATUS]
    answers = _optional(pynvml.nvmlDeviceGetFieldValues, handle, fields) or ()
    values: dict[int, int] = {}
    for field, answer in zip(fields, answers):
        if answer.nvmlReturn in _CARD_FAULTS:
            raise pynvml.NVMLError(answer.nvmlReturn)
        if answer.nvmlReturn == pynvml.NVML_SUCCESS:
            values[field] = answer.value.uiVal
    if _RECOVERY_ACTION in values:
        return values[_RECOVERY_ACTION]
    # Older drivers have these two flags instead.
    if values.get(_DRAIN_AND_RESET_STATUS):
        return _DRAIN_AND_RESET
    return values.get(_RESET_STATUS) and _RESET


def _slowdowns(handle: Handle) -> tuple[str, ...] | None:
    reasons = _optional(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    if reasons is None:
        return None
    if reasons & pynvml.nvmlClocksThrottleReasonGpuIdle:
        reasons &= ~_SLOWDOWNS[wire.SW_THERMAL]  # some idle cards always give this reason
    return tuple(name for name, bit in _SLOWDOWNS.items() if reasons & bit)


def _nvlinks(handle: Handle) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """The links that are up, and those that are down."""
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    states = [_optional(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in links]
    up = tuple(link for link in links if states[link])  # a link that sleeps to save power is up
    down = tuple(link for link in links if states[link] == 0)
    return (up, down) if up or down else (None, None)


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t, which older versions of pynvml lay out wrongly."""

    _fields_ = (
        ("cluster", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def _fabric(handle: Handle) -> str | None:
    fabric = _FabricInfo()
    try:
        _if_supported(pynvml.nvmlDeviceGetGpuFabricInfo, handle, ctypes.byref(fabric))
    except pynvml.NVMLError as error:
        if error.value in _CARD_FAULTS:
            raise
        return None
    if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED:
        return wire.NO_FABRIC
    if fabric.state != pynvml.NVML_GPU_FABRIC_STATE_COMPLETED:
        return wire.FABRIC_WAITING
    if fabric.status in _NOT_SUPPORTED:
        return wire.NO_FABRIC
    return wire.FABRIC_READY if fabric.status == pynvml.NVML_SUCCESS else wire.FABRIC_FAILED


def _with_pcie_link(health: Health, handle: Handle, card: Gpu, bus: PciBus) -> Health:
    def most(call: Callable[[Handle], int], of_slot: int | None, now: int | None) -> int | None:
        of_card: int | None = _optional(call, handle)
        # A virtual machine's port may claim less than the link is running at.
        return min(of_card, of_slot) if of_card and of_slot and of_slot >= (now or 0) else of_card

    width = _optional(pynvml.nvmlDeviceGetCurrPcieLinkWidth, handle)
    generation = _optional(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, handle)
    slot_width, slot_generation = bus.slot_limits(kernel_address(card.pci_bus_id))
    rates = _optional(pynvml.nvmlDeviceGetUtilizationRates, handle)
    is_busy = (
        rates.gpu if rates else _optional(_bytes_by_pid, handle, "Compute")
    )  # MIG gives no rates
    return replace(
        health,
        pcie_width=width,
        pcie_busy_width=width if is_busy else None,
        pcie_busy_generation=generation if is_busy else None,
        pcie_max_width=most(pynvml.nvmlDeviceGetMaxPcieLinkWidth, slot_width, width),
        pcie_max_generation=most(
            pynvml.nvmlDeviceGetMaxPcieLinkGeneration, slot_generation, generation
        ),
    )


def _retired_pages(handle: Handle) -> int | None:
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    pages = [_optional(pynvml.nvmlDeviceGetRetiredPages, handle, cause) for cause in causes]
    return None if None in pages else sum(map(len, pages))


class Listing(NamedTuple):
    processes: list[Process]
    memory: tuple[tuple[int, int], ...]  # as in Reading.process_memory
    error: str  # if set, the list may be incomplete


def read_processes(handle: Handle, uuid: str) -> Listing:
    # A graphics process keeps no GPU from a job, so a failure to list those is no error.
    drawing = _optional(_bytes_by_pid, handle, "Graphics") or {}
    computing: dict[int, int | None] = {}
    error = ""
    try:
        computing.update(_bytes_by_pid(handle, "Compute"))
        computing.update(_if_supported(_bytes_by_pid, handle, "MPSCompute") or {})
    except pynvml.NVMLError as failure:
        if failure.value in _CARD_FAULTS:
            raise
        error = str(failure)
    # A process that is on several lists has its whole memory in each.
    listed = sorted((drawing | computing).items())
    processes = [
        Process(pid, uuid, COMPUTE, also_graphics=pid in drawing)
        if pid in computing
        else Process(pid, uuid, GRAPHICS)
        for pid, _ in listed
    ]
    memory = tuple((pid, used // 2**20) for pid, used in listed if used is not None)
    return Listing(processes, memory, error)


def _bytes_by_pid(handle: Handle, kind: str) -> dict[int, int | None]:
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    try:
        listed = getattr(pynvml, name)(handle)
    except pynvml.NVMLError_FunctionNotFound:
        if not (older := getattr(pynvml, f"{name}_v2", None)):  # for drivers before 510
            raise
        listed = older(handle)
    return {each.pid: each.usedGpuMemory for each in listed}


def add_wiring(
    gpus: list[Gpu], handles: Mapping[str, Handle], health: Mapping[str, Health]
) -> list[Gpu]:
    """Adds NVLink peers and PCIe distances to the cards in `handles`, which is by UUID."""
    addresses = {gpu.uuid: gpu.pci_bus_id for gpu in gpus}
    ends = {uuid: _far_ends(each, health[uuid].nvlinks_up or ()) for uuid, each in handles.items()}
    links: dict[str, list[str]] = {gpu.uuid: [] for gpu in gpus}
    distances: dict[str, dict[str, int]] = {gpu.uuid: {} for gpu in gpus}
    for a, b in combinations(sorted(handles), 2):
        if _NVSWITCH in ends[a] & ends[b] or addresses[b] in ends[a] or addresses[a] in ends[b]:
            links[a].append(b)
            links[b].append(a)
        distance = _or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
        if distance is not None:
            distances[a][b] = distances[b][a] = distance
    return [
        replace(gpu, nvlinks=tuple(links[gpu.uuid]), pcie_distances=distances[gpu.uuid])
        for gpu in gpus
    ]


def _far_ends(handle: Handle, links: tuple[int, ...]) -> set[str]:
    """The PCI addresses that those NVLinks reach, or only _NVSWITCH if one is a switch."""
    ends = set()
    for link in links:
        kind = _or_none(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return {_NVSWITCH}
        if pci := _or_none(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends.add(pci.busId)
    return ends


class XidEvents:
    """Receives the Xids that the driver reports while this process has NVML open."""

    def __init__(self) -> None:
        self._events = _or_none(pynvml.nvmlEventSetCreate)
        # By handle, since a card that has fallen off the bus no longer gives its UUID.
        self._cards: dict[int | None, str] = {}

    def listen_to(self, handle: Handle, uuid: str) -> bool:
        """Registers for the card's Xids, and returns whether that worked."""
        if self._events:
            with suppress(pynvml.NVMLError):
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
                self._cards[_address(handle)] = uuid
        return _address(handle) in self._cards

    def drain(self) -> list[tuple[str, int]]:
        """The card and number of each Xid since the last call."""
        heard = []
        for _ in range(_MAX_XIDS_AT_ONCE if self._cards else 0):
            if not (event := _or_none(pynvml.nvmlEventSetWait, self._events, 0)):
                break
            if uuid := self._cards.get(_address(event.device)):
                heard.append((uuid, event.eventData))
        return heard


def _address(handle: Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    """The call's answer, or None if it fails. Raises only if the whole card is faulty."""
    try:
        return call(*arguments)
    except UnicodeDecodeError:  # some drivers fill a name with noise
        return None
    except pynvml.NVMLError as error:
        if error.value in _CARD_FAULTS:
            raise
        return None


def _if_supported(call: Callable[..., Any], *arguments: object) -> Any:
    """The call's answer, or None if the card or driver lacks the feature. Raises other errors."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NOT_SUPPORTED:
            return None
        raise


def _or_none(call: Callable[..., Any], *arguments: object) -> Any:
    """The call's answer, or None on any error, since the error may be another card's fault."""
    try:
        return call(*arguments)
    except pynvml.NVMLError:
        return None

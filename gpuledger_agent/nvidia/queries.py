"""The NVML calls: for cards and slices, readings, health, processes, links and Xids."""

from __future__ import annotations

import ctypes
import time
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import Any, Callable

import pynvml

from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL
from gpuledger_agent.observation import COMPUTE, GRAPHICS, Process
from gpuledger_agent.pcie import bandwidth_mb_s
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Gpu, Health, Reading

Handle = Any  # an opaque ctypes pointer

_CARD_FAULTS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NOT_SUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)

_NUMA_MASK_WORDS = 4

_TOPOLOGY_SECONDS = 60.0
_NVSWITCH = "NVSwitch"

_MAX_XIDS_PER_POLL = 5_000  # the rest stay queued for the next poll


def read_uuid(handle: Handle) -> str:
    uuid: str = pynvml.nvmlDeviceGetUUID(handle)
    return normalise_uuid(uuid) or uuid


def read_card(handle: Handle, uuid: str, index: int) -> Gpu:
    pci = _optional(pynvml.nvmlDeviceGetPciInfo, handle)
    capability = _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle)
    milliwatts = _optional(pynvml.nvmlDeviceGetPowerManagementLimit, handle)
    ecc_modes = _optional(pynvml.nvmlDeviceGetEccMode, handle)
    return Gpu(
        uuid=uuid,
        model=_text(pynvml.nvmlDeviceGetName, handle) or UNKNOWN_MODEL,
        memory_mib=_memory_mib(handle),
        index=index,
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
    )


def read_slices(handle: Handle, card: Gpu) -> tuple[list[tuple[Gpu, Handle]], list[str]]:
    """The card's slices with their handles, and a message for each that could not be read."""
    slices, unreadable = [], []
    for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        try:
            slice_handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot)
            slices.append((_read_slice(slice_handle, card, slot), slice_handle))
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_FOUND:  # an empty slot
                unreadable.append(f"MIG device {slot} of {card.uuid}: {error}")
    return slices, unreadable


def _read_slice(handle: Handle, card: Gpu, slot: int) -> Gpu:
    return replace(
        card,
        uuid=read_uuid(handle),
        model=_text(pynvml.nvmlDeviceGetName, handle) or f"{card.model} MIG",
        memory_mib=_memory_mib(handle),
        bar1_mib=_bar1_mib(handle),
        index=slot,
        minor=None,
        parent=card.uuid,
        gpu_instance=_optional(pynvml.nvmlDeviceGetGpuInstanceId, handle),
        compute_instance=_optional(pynvml.nvmlDeviceGetComputeInstanceId, handle),
        mig_enabled=False,
    )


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


def _numa_node(handle: Handle) -> int | None:
    # nvmlDeviceGetNumaNodeId answers only where the GPU is itself a NUMA node.
    scope = pynvml.NVML_AFFINITY_SCOPE_NODE
    words = _optional(pynvml.nvmlDeviceGetMemoryAffinity, handle, _NUMA_MASK_WORDS, scope) or ()
    nodes = [64 * at + bit for at, word in enumerate(words) for bit in range(64) if word >> bit & 1]
    return nodes[0] if len(nodes) == 1 else None


def read_gauges(handle: Handle, uuid: str) -> Reading:
    rates = _or_none(pynvml.nvmlDeviceGetUtilizationRates, handle)
    # Version 1 counts the driver's own reservation as used.
    memory = _or_none(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    memory = memory or _or_none(pynvml.nvmlDeviceGetMemoryInfo, handle)
    milliwatts = _or_none(pynvml.nvmlDeviceGetPowerUsage, handle)
    return Reading(
        uuid=uuid,
        utilisation=rates.gpu if rates else None,
        memory_used_mib=memory.used // 2**20 if memory else None,
        temperature_c=_or_none(
            pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU
        ),
        power_w=None if milliwatts is None else milliwatts // 1000,
    )


def read_health(handle: Handle, uuid: str) -> Health:
    def errors(kind: int, since: int) -> int | None:
        count: int | None = _or_none(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, since)
        return count

    rows = _or_none(pynvml.nvmlDeviceGetRemappedRows, handle)
    retiring = _or_none(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return Health(
        uuid=uuid,
        ecc_corrected=errors(pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, pynvml.NVML_VOLATILE_ECC),
        ecc_uncorrected=errors(uncorrected, pynvml.NVML_VOLATILE_ECC),
        ecc_uncorrected_lifetime=errors(uncorrected, pynvml.NVML_AGGREGATE_ECC),
        remapped_rows=rows[0] + rows[1] if rows else None,
        remap_pending=bool(rows[2]) if rows else None,
        remap_failed=bool(rows[3]) if rows else None,
        retired_pages=_retired_pages(handle),
        retirement_pending=None if retiring is None else bool(retiring),
    )


def _retired_pages(handle: Handle) -> int | None:
    causes = range(pynvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    pages = [_or_none(pynvml.nvmlDeviceGetRetiredPages, handle, cause) for cause in causes]
    return None if None in pages else sum(map(len, pages))


def read_processes(handle: Handle, uuid: str) -> tuple[list[Process], str]:
    """The processes that could be listed, and an error if the list may be incomplete."""
    # A graphics process keeps no GPU from a job, so a failure to list those is no error.
    kinds = dict.fromkeys(_or_none(_pids, handle, "Graphics") or (), GRAPHICS)
    error = ""
    try:
        kinds.update(dict.fromkeys(_pids(handle, "Compute"), COMPUTE))
        kinds.update(dict.fromkeys(_if_supported(_pids, handle, "MPSCompute") or (), COMPUTE))
    except pynvml.NVMLError as failure:
        error = str(failure)
    return [Process(pid, uuid, kind) for pid, kind in sorted(kinds.items())], error


def _pids(handle: Handle, kind: str) -> list[int]:
    name = f"nvmlDeviceGet{kind}RunningProcesses"
    try:
        listed = getattr(pynvml, name)(handle)
    except pynvml.NVMLError_FunctionNotFound:
        if not (older := getattr(pynvml, f"{name}_v2", None)):  # for drivers before 510
            raise
        listed = older(handle)
    return [each.pid for each in listed]


class Topology:
    """Caches the links between cards, since probing them takes hundreds of calls."""

    def __init__(self) -> None:
        self._addresses: dict[str, str | None] = {}
        self._good_until = 0.0
        self._links: dict[str, list[str]] = {}
        self._distances: dict[str, dict[str, int]] = {}

    def add_to(self, gpus: list[Gpu], handles: dict[str, Handle]) -> list[Gpu]:
        """Adds NVLink peers and PCIe distances to the cards in `handles`, which is by UUID."""
        if len(handles) < 2:
            return gpus
        addresses = {gpu.uuid: gpu.pci_bus_id for gpu in gpus if gpu.uuid in handles}
        if addresses != self._addresses or time.monotonic() >= self._good_until:
            self._addresses, self._good_until = addresses, time.monotonic() + _TOPOLOGY_SECONDS
            self._probe(handles)
        return [self._joined(gpu) if gpu.uuid in handles else gpu for gpu in gpus]

    def _joined(self, card: Gpu) -> Gpu:
        links, distances = self._links[card.uuid], self._distances[card.uuid]
        return replace(card, nvlinks=tuple(links), pcie_distances=distances)

    def _probe(self, handles: dict[str, Handle]) -> None:
        addresses = self._addresses
        ends = {uuid: _far_ends(handle) for uuid, handle in handles.items()}
        self._links = {uuid: [] for uuid in handles}
        self._distances = {uuid: {} for uuid in handles}
        for a, b in combinations(sorted(handles), 2):
            if _NVSWITCH in ends[a] & ends[b] or addresses[b] in ends[a] or addresses[a] in ends[b]:
                self._links[a].append(b)
                self._links[b].append(a)
            distance = _or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
            if distance is not None:
                self._distances[a][b] = self._distances[b][a] = distance


def _far_ends(handle: Handle) -> set[str]:
    """The PCI addresses that a card's live NVLinks reach, or only _NVSWITCH if one is a switch."""
    ends = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not _or_none(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = _or_none(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return {_NVSWITCH}
        if pci := _or_none(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends.add(pci.busId)
    return ends


class XidListener:
    """Receives Xids, which are the driver's error events."""

    def __init__(self) -> None:
        self._events = _or_none(pynvml.nvmlEventSetCreate)
        # By handle, since a card that has fallen off the bus no longer gives its UUID.
        self._cards: dict[int | None, str] = {}

    def listen_to(self, handle: Handle, uuid: str) -> bool:
        """Registers for the card's Xids, and returns whether that worked."""
        if self._events and _address(handle) not in self._cards:
            with suppress(pynvml.NVMLError):
                kind = pynvml.nvmlEventTypeXidCriticalError
                pynvml.nvmlDeviceRegisterEvents(handle, kind, self._events)
                self._cards[_address(handle)] = uuid
        if _address(handle) not in self._cards:
            return False
        self._cards[_address(handle)] = uuid
        return True

    def drain(self) -> list[tuple[str, int]]:
        """The card and number of each Xid since the last call."""
        heard = []
        for _ in range(_MAX_XIDS_PER_POLL if self._cards else 0):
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

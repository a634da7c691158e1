"""How a node's cards are joined to each other."""

from __future__ import annotations

from dataclasses import replace
from itertools import combinations

import pynvml

from gpuledger_agent.nvml.calls import Handle, or_none
from gpuledger_agent.wire import Gpu

_SWITCH = "NVSwitch"


def with_topology(gpus: list[Gpu], handles: dict[str, Handle]) -> list[Gpu]:
    """Adds NVLink peers and PCIe distances among the cards in `handles`, which go by UUID."""
    if len(handles) < 2:
        return gpus
    addresses = {gpu.uuid: gpu.pci_bus_id for gpu in gpus}
    ends = {uuid: _far_ends(handle) for uuid, handle in handles.items()}
    links: dict[str, list[str]] = {gpu.uuid: [] for gpu in gpus}
    distances: dict[str, dict[str, int]] = {gpu.uuid: {} for gpu in gpus}
    for a, b in combinations(sorted(handles), 2):
        if _SWITCH in ends[a] & ends[b] or addresses[b] in ends[a] or addresses[a] in ends[b]:
            links[a].append(b)
            links[b].append(a)
        distance = or_none(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[a], handles[b])
        if distance is not None:
            distances[a][b] = distances[b][a] = distance
    return [
        replace(gpu, nvlinks=tuple(links[gpu.uuid]), pcie_distances=distances[gpu.uuid])
        for gpu in gpus
    ]


def _far_ends(handle: Handle) -> set[str]:
    """The PCI addresses that a card's live links reach, or a switch, which reaches every peer."""
    ends = set()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if not or_none(pynvml.nvmlDeviceGetNvLinkState, handle, link):
            continue
        kind = or_none(pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, handle, link)
        if kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            return {_SWITCH}
        if pci := or_none(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link):
            ends.add(pci.busId)
    return ends

"""Merges newer output into what is known of a node's GPUs, keeping what the output omits."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL
from gpuledger_agent.wire import Gpu
from inventory.readers.output.types import Report
from inventory.readers.output.values import places

_UNSAID: tuple[object, ...] = (None, "", (), {}, UNKNOWN_MODEL)
_ROUNDING_MIB = 3  # dcgm-exporter gives memory in three parts, each rounded down
# A slice takes these fields from its card.
_OF_THE_CARD = (
    *("pci_bus_id", "compute_capability", "driver_version", "cuda_version", "power_w"),
    *("cores_clock_mhz", "memory_clock_mhz", "pci_bandwidth_mb_s", "display_state"),
    *("persistence_mode", "numa_node", "serial", "part_number", "vbios", "ecc_enabled"),
)


def overlay(known: Sequence[Gpu], report: Report) -> tuple[Gpu, ...]:
    before = {gpu.uuid: gpu for gpu in known}
    old_slices, new_slices = _by_parent(known), _by_parent(report.gpus)
    gpus: list[Gpu] = []
    for card in new_slices[None]:
        old = before.get(card.uuid)
        if report.lists_slices:
            slices = [filled(each, before.get(each.uuid)) for each in new_slices[card.uuid]]
            # A listing cannot tell a whole card from one in MIG mode that has no slices yet.
            is_told = bool(old_slices[card.uuid])
        else:
            slices = _laid_out(old_slices[card.uuid], report.layouts.get(card.uuid))
            is_told = card.uuid in report.layouts
        if report.partial and report.lists_slices:
            slices += _left_out(old_slices[card.uuid], slices)
        stays_split = old is not None and old.mig_enabled and not is_told
        card = replace(
            filled(card, old), mig_enabled=card.mig_enabled or stays_split or bool(slices)
        )
        gpus += [card, *(_under(card, each) for each in slices)]
    # These tools see only NVIDIA's cards, so they say nothing of others.
    unseen = [gpu for gpu in known if report.partial or gpu.vendor.lower() != "nvidia"]
    return (*gpus, *_left_out(unseen, gpus))


def filled(new: Gpu, old: Gpu | None) -> Gpu:
    if old is None:
        return new
    gpu = replace(old, **{name: said for name, said in vars(new).items() if said not in _UNSAID})
    if old.memory_mib and gpu.memory_mib and 0 < old.memory_mib - gpu.memory_mib <= _ROUNDING_MIB:
        return replace(gpu, memory_mib=old.memory_mib)
    return gpu


def _by_parent(gpus: Sequence[Gpu]) -> defaultdict[str | None, list[Gpu]]:
    children = defaultdict[str | None, list[Gpu]](list)
    for gpu in gpus:
        children[gpu.parent].append(gpu)
    return children


def _laid_out(slices: list[Gpu], layout: tuple[Gpu, ...] | None) -> list[Gpu]:
    """The known slices, unless the output shows that their card is now split another way."""
    if layout is None:
        return slices
    pairs = list(zip(slices, layout, strict=False))
    is_same = len(slices) == len(layout) and all(
        old.gpu_instance in (None, new.gpu_instance) for old, new in pairs
    )
    return [filled(new, old) for old, new in pairs] if is_same else []


def _under(card: Gpu, gpu: Gpu) -> Gpu:
    shared = {name: getattr(card, name) for name in _OF_THE_CARD}
    return replace(gpu, **{name: said for name, said in shared.items() if said is not None})


def _left_out(known: Sequence[Gpu], listed: Sequence[Gpu]) -> list[Gpu]:
    """The known GPUs that are not listed, and whose place or card the listing does not cover."""
    taken = {place for gpu in listed for place in places(gpu)}
    settled = {gpu.uuid for gpu in listed}
    settled |= {gpu.uuid for gpu in known if gpu.vendor.lower() == "nvidia" and places(gpu) & taken}
    return [gpu for gpu in known if not {gpu.uuid, gpu.parent} & settled]

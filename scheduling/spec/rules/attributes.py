"""What a rule can read of a GPU."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from gpuledger_agent.wire import Gpu
from scheduling.spec.rules.targets import IDS


class Attribute(NamedTuple):
    read: Callable[[Gpu], str | int | None]
    unit: str = ""
    is_version: bool = False


DEVICE_TARGETS: Mapping[str, Attribute] = {
    IDS: Attribute(lambda gpu: gpu.uuid),
    "${device.vendor}": Attribute(lambda gpu: gpu.vendor),
    "${device.type}": Attribute(lambda gpu: "gpu"),
    "${device.model}": Attribute(lambda gpu: gpu.model),
    "${device.attr.memory}": Attribute(lambda gpu: gpu.memory_mib, "MiB"),
    "${device.attr.bar1}": Attribute(lambda gpu: gpu.bar1_mib, "MiB"),
    "${device.attr.power}": Attribute(lambda gpu: gpu.power_w, "W"),
    "${device.attr.cores_clock}": Attribute(lambda gpu: gpu.cores_clock_mhz, "MHz"),
    "${device.attr.memory_clock}": Attribute(lambda gpu: gpu.memory_clock_mhz, "MHz"),
    "${device.attr.pci_bandwidth}": Attribute(lambda gpu: gpu.pci_bandwidth_mb_s, "MB/s"),
    "${device.attr.display_state}": Attribute(lambda gpu: gpu.display_state),
    "${device.attr.persistence_mode}": Attribute(lambda gpu: gpu.persistence_mode),
    "${device.attr.driver_version}": Attribute(lambda gpu: gpu.driver_version, is_version=True),
    "${device.attr.cuda_version}": Attribute(lambda gpu: gpu.cuda_version, is_version=True),
    "${device.attr.compute_capability}": Attribute(
        lambda gpu: gpu.compute_capability, is_version=True
    ),
}
UNIT_OF = {target: known.unit for target, known in DEVICE_TARGETS.items() if known.unit}
VERSION_TARGETS = frozenset(target for target, known in DEVICE_TARGETS.items() if known.is_version)

"""The vocabulary of rules: the operators, the ${...} targets, and the attributes of a GPU."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpuledger_agent.wire import Gpu
from scheduling.spec.types import Rule

COMPARISONS: Mapping[str, Callable[[Any, Any], bool]] = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
# What each comparison becomes when its sides change places.
MIRRORED = {"=": "=", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
ORDERINGS = ("<", "<=", ">", ">=")
SETS = ("set_contains", "set_contains_any")
VERSIONS = ("version", "semver")
PRESENCE = ("is_set", "is_not_set")
DISTINCT = ("distinct_hosts", "distinct_property")
ALL = (*COMPARISONS, *SETS, *VERSIONS, *PRESENCE, *DISTINCT, "regexp", "has_words")

ALIASES = {"": "=", "==": "=", "is": "=", "not": "!=", "set_contains_all": "set_contains"}

IDS = "${device.ids}"


def is_target(side: str) -> bool:
    """Only a side that starts with `${` is looked up: `rack-${meta.rack}` is a literal."""
    return side.startswith("${")


def targets_of(rule: Rule) -> tuple[str, ...]:
    """The targets that the rule reads. Their values alone decide its answer."""
    return tuple(side for side in dict.fromkeys((rule.left, rule.right)) if is_target(side))


def is_about_ids(rule: Rule) -> bool:
    return IDS in (rule.left, rule.right)


def key_in(family: str, target: str) -> str | None:
    """The key of a target in a family: `rack` for `${meta.rack}` in `meta`. Otherwise None."""
    prefix = f"${{{family}."
    if target.startswith(prefix) and target.endswith("}"):
        return target[len(prefix) : -1]
    return None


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

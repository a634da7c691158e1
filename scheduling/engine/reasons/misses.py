"""The nearest miss: what was asked, beside the closest that there is."""

import re
from collections.abc import Iterable, Sequence
from fractions import Fraction
from math import ceil

from gpuledger_agent.wire import Gpu
from scheduling.engine.fleet import Fleet
from scheduling.engine.node_tests import HasDriver, NodeTest
from scheduling.engine.reasons.wording import clipped, counted, listed, size
from scheduling.spec.rules.devices import device_value, is_known_attribute
from scheduling.spec.rules.operators import VERSIONS
from scheduling.spec.rules.targets import key_in, targets_of
from scheduling.spec.rules.units import parse_quantity
from scheduling.spec.rules.versions import parse_version
from scheduling.spec.types import Rule

MEMORY = "${device.attr.memory}"
MIB = 1 << 20
BOUNDS = {">=": "", ">": "more than ", "<=": "at most ", "<": "less than "}
VERSION_NAMES = {
    "${device.attr.cuda_version}": "CUDA",
    "${device.attr.compute_capability}": "compute capability",
    "${device.attr.driver_version}": "driver",
}
_LONE_BOUND = re.compile(r"\s*([<>]=?)\s*([^\s,]+)\s*")


def of_node_test(fleet: Fleet, test: NodeTest, nodes: int) -> str:
    if test.target is None or _unknown_meta_key(fleet, test):
        return ""
    values = fleet.attributes.columns[test.target].nodes
    return _values(test.target, (value for value, alike in values.items() if alike & nodes))


def lacking(fleet: Fleet, test: NodeTest, nodes: int) -> list[str]:
    """What has to be set up on the nodes."""
    if isinstance(test, HasDriver):
        where = counted(nodes.bit_count(), "node")
        return [f"The driver {clipped(test.driver)} is missing on {where}."]
    if key := _unknown_meta_key(fleet, test):
        return [
            f'No node has the meta key "{clipped(key)}". Meta is set on the node, not in the '
            "job: add that key to each node that can serve it."
        ]
    return []


def of_device_rule(rule: Rule, gpus: Iterable[Gpu]) -> str:
    """`gpus` have failed the rule."""
    if targets_of(rule) != (rule.left,) or not is_known_attribute(rule.left):
        return ""
    values = {device_value(rule.left, gpu) for gpu in gpus}
    of_values = _of_versions if rule.left in VERSION_NAMES else _of_quantities
    return of_values(rule, sorted(filter(None, values))) or _values(rule.left, values)


def of_amount(what: str, needed: int, largest: int, free: bool = False) -> str:
    if what == "CPU":
        asked, found = f"{needed} MHz", f"{largest} MHz"
    else:
        asked, found = size(needed, largest), size(largest, needed)
    best = "the most free on one node" if free else "the largest"
    return f"Nearest miss, in node {what}: needs {asked}; {best} is {found}"


def _unknown_meta_key(fleet: Fleet, test: NodeTest) -> str | None:
    if test.target is None or fleet.attributes.columns[test.target].nodes.keys() != {None}:
        return None
    return key_in("meta", test.target)


def _of_versions(rule: Rule, values: Sequence[str]) -> str:
    relation, wanted = rule.operator, rule.right
    if rule.operator in VERSIONS and (lone := _LONE_BOUND.fullmatch(rule.right)):
        relation, wanted = lone.groups()
    versions = {version.release: value for value in values if (version := parse_version(value))}
    if not (versions and relation in BOUNDS and parse_version(wanted)):
        return ""
    extreme, nearest = (
        ("newest", max(versions)) if relation[0] == ">" else ("oldest", min(versions))
    )
    asked = f"{VERSION_NAMES[rule.left]} {BOUNDS[relation]}{clipped(wanted)}"
    return f"Nearest miss: needs {asked}; the {extreme} is {clipped(versions[nearest])}"


def _of_quantities(rule: Rule, values: Sequence[str]) -> str:
    amounts = {q.amount: value for value in values if (q := parse_quantity(value))}
    wanted = parse_quantity(rule.right)
    if not (amounts and wanted and wanted.kind and rule.operator in BOUNDS):
        return ""
    extreme, nearest = (
        ("largest", max(amounts)) if rule.operator[0] == ">" else ("smallest", min(amounts))
    )
    asked, found = clipped(rule.right), amounts[nearest]
    if rule.left == MEMORY and wanted.kind == "size":
        asked, found = _sizes(rule.right, wanted.amount, nearest)
    bound = BOUNDS[rule.operator]
    return f"Nearest miss, in {rule.left}: needs {bound}{asked}; the {extreme} is {found}"


def _sizes(written: str, wanted: Fraction, found: Fraction) -> tuple[str, str]:
    wanted_mib, found_mib = ceil(wanted / MIB), int(found / MIB)
    shown = size(found_mib, wanted_mib)
    is_as_shown = written.endswith(("GB", "GiB")) and not shown.endswith("MiB")
    return clipped(written) if is_as_shown else size(wanted_mib, found_mib), shown


def _values(target: str, values: Iterable[str | None]) -> str:
    found = sorted(f'"{value}"' for value in values if value is not None)
    if not found:
        return f"{clipped(target)} is not set"
    return f"Nearest miss, in {clipped(target)}: found only {listed(found)}"

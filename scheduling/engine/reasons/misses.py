"""The nearest miss: what was asked, beside the closest that there is."""

from collections.abc import Iterable
from fractions import Fraction
from math import ceil

from gpuledger_agent.wire import Gpu
from scheduling.engine.fleet import Fleet
from scheduling.engine.node_tests import HasDriver, NodeTest
from scheduling.engine.reasons.wording import clipped, counted, listed, size
from scheduling.spec.rules.devices import device_value, is_known_attribute
from scheduling.spec.rules.targets import targets_of
from scheduling.spec.rules.units import parse_quantity
from scheduling.spec.types import Rule

MEMORY = "${device.attr.memory}"
MIB = 1 << 20


def of_node_test(fleet: Fleet, test: NodeTest, nodes: int) -> list[str]:
    if isinstance(test, HasDriver):
        return [
            f"The driver {clipped(test.driver)} is missing on {counted(nodes.bit_count(), 'node')}."
        ]
    if test.target is None:
        return []
    values = fleet.attributes.columns[test.target].nodes
    return [_values(test.target, (value for value, alike in values.items() if alike & nodes))]


def of_device_rule(rule: Rule, gpus: Iterable[Gpu]) -> list[str]:
    """`gpus` have failed the rule."""
    if targets_of(rule) != (rule.left,) or not is_known_attribute(rule.left):
        return []
    values = {device_value(rule.left, gpu) for gpu in gpus}
    amounts = {q.amount: value for value in values if value and (q := parse_quantity(value))}
    wanted = parse_quantity(rule.right)
    if not (amounts and wanted and wanted.kind and rule.operator in ("<", "<=", ">", ">=")):
        return [_values(rule.left, values)]
    extreme, nearest = (
        ("largest", max(amounts)) if rule.operator[0] == ">" else ("smallest", min(amounts))
    )
    asked, found = clipped(rule.right), amounts[nearest]
    if rule.left == MEMORY and wanted.kind == "size":
        asked, found = _sizes(rule.right, wanted.amount, nearest)
    bound = {">=": "", ">": "more than ", "<=": "at most ", "<": "less than "}[rule.operator]
    return [f"Nearest miss, in {rule.left}: needs {bound}{asked}; the {extreme} is {found}."]


def of_amount(what: str, needed: int, largest: int, free: bool = False) -> list[str]:
    if what == "CPU":
        asked, found = f"{needed} MHz", f"{largest} MHz"
    else:
        asked, found = size(needed, largest), size(largest, needed)
    best = "the most free on one node" if free else "the largest"
    return [f"Nearest miss, in node {what}: needs {asked}; {best} is {found}."]


def _sizes(written: str, wanted: Fraction, found: Fraction) -> tuple[str, str]:
    wanted_mib, found_mib = ceil(wanted / MIB), int(found / MIB)
    shown = size(found_mib, wanted_mib)
    is_as_shown = written.endswith(("GB", "GiB")) and not shown.endswith("MiB")
    return clipped(written) if is_as_shown else size(wanted_mib, found_mib), shown


def _values(target: str, values: Iterable[str | None]) -> str:
    found = sorted(f'"{value}"' for value in values if value is not None)
    if not found:
        return f"{clipped(target)} is not set where it was tested."
    return f"Where its rule failed, {clipped(target)} is {listed(found, 'or')}."

"""The normal form of a device rule: UUID lists made canonical, units and versions checked."""

import re
from collections.abc import Iterable

from gpuledger_agent.uuids import normalise_uuid
from scheduling.spec.rules.attributes import DEVICE_TARGETS, UNIT_OF, VERSION_TARGETS
from scheduling.spec.rules.operators import COMPARISONS, ORDERINGS, SETS
from scheduling.spec.rules.targets import IDS, is_about_ids, is_target, targets_of
from scheduling.spec.rules.units import UNITS, parse_quantity, split_unit, units_like
from scheduling.spec.rules.versions import parse_version
from scheduling.spec.types import Rule, SpecError

# Quotes and brackets are what is left of a list that was pasted into a string.
_LIST_ITEM = re.compile(r"""[^\s,;"'\[\]]+""")
# Not every GPU- is NVIDIA's: ROCm names a card GPU- and 16 hexadecimal digits.
_BROKEN_UUID = re.compile(
    r"""[0-9]{1,2}                              # an index
    | MIG-.*
    | GPU-[0-9a-f]{8}(-.*)?                     # starts well
    | GPU-(?=.{34,38}$)\w*(-\w*){3,}            # has a slip near its start
    | [0-9a-f]{8}(-[0-9a-f-]*)?                 # the same two without the prefix
    | \w{8}(-\w{4}){3}-\w{12}""",
    re.IGNORECASE | re.VERBOSE,
)
_USUAL_UNITS = {
    "size": ("MiB", "GiB", "GB"),
    "bandwidth": ("MB/s", "GB/s"),
    "frequency": ("MHz", "GHz"),
    "power": ("W", "kW"),
}


def checked_device_rule(rule: Rule) -> Rule:
    """Expects a comparison to have its target on the left already."""
    if is_about_ids(rule) and len(targets_of(rule)) == 1 and rule.left != rule.right:
        return _with_canonical_uuids(rule)
    if rule.operator not in COMPARISONS:
        return rule
    if is_target(rule.right):
        _check_same_kind(rule.left, rule.right)
    elif rule.left in UNIT_OF:
        return Rule(rule.left, rule.operator, _checked_quantity(rule.left, rule.right.strip()))
    elif rule.left in VERSION_TARGETS:
        return Rule(rule.left, rule.operator, _checked_version(rule.operator, rule.right.strip()))
    return rule


def _with_canonical_uuids(rule: Rule) -> Rule:
    if rule.operator not in (*SETS, "=", "!="):
        return rule
    if rule.right == IDS:  # "this list contains the GPU" asks nothing of the list's other items
        rule = Rule(IDS, "set_contains_any", rule.left)
    items = _LIST_ITEM.findall(rule.right)
    uuids = dict.fromkeys(map(_canonical, items))
    if not uuids:
        raise SpecError("the list names no GPU; give UUIDs as `nvidia-smi -L` prints them")
    if rule.operator == "!=":
        _check_exclusions(uuids)
        # A UUID without GPU- may also be another vendor's whole id.
        uuids |= dict.fromkeys(item for item in items if normalise_uuid(f"GPU-{item}"))
    return Rule(IDS, rule.operator, ",".join(uuids))


def _check_exclusions(items: Iterable[str]) -> None:
    """A wrong item in an allow-list makes a job wait and say why. Here nobody would notice it."""
    for item in items:
        if normalise_uuid(item) is None and _BROKEN_UUID.fullmatch(item):
            raise SpecError(
                f"{item[:50]} would exclude nothing; copy the whole UUID from `nvidia-smi -L`"
            )


def _canonical(item: str) -> str:
    """An item that is no UUID stays as it is, so that the job's reason can name it."""
    return normalise_uuid(item) or normalise_uuid(f"GPU-{item}") or item


def _kind_of(target: str) -> str:
    return UNITS[UNIT_OF[target]].kind if target in UNIT_OF else "text"


def _check_same_kind(left: str, right: str) -> None:
    if left in DEVICE_TARGETS and right in DEVICE_TARGETS and _kind_of(left) != _kind_of(right):
        raise SpecError(
            f"{_kind_of(left)} cannot be compared with {_kind_of(right)}; compare like with like"
        )


def _checked_quantity(target: str, text: str) -> str:
    kind, quantity = _kind_of(target), parse_quantity(text)
    if quantity and quantity.kind == kind:
        return text
    number, unit = split_unit(text)
    meant = units_like(unit, kind)
    may_be_bits = bool(re.fullmatch("[a-z]b/s", unit, re.IGNORECASE)) and "b" in unit
    if parse_quantity(number) is None:
        problem, number = "this is not a number with a unit", "16"
    elif len(meant) == 1 and not may_be_bits:
        return f"{number} {meant[0]}"
    elif unit in UNITS:
        problem = f"{unit} is a unit of {UNITS[unit].kind}"
    else:
        problem = f"{unit} is not a unit" if unit else "the value has no unit"
    examples = " or ".join(f'"{number} {u}"' for u in meant or _USUAL_UNITS[kind])
    raise SpecError(f"{target} is a {kind}, and {problem}; write it like {examples}")


def _checked_version(operator: str, text: str) -> str:
    if operator in ORDERINGS and parse_version(text) is None:
        raise SpecError(
            "only versions such as 8.0 or 535.104 have an order;"
            " match other text with = or set_contains_any"
        )
    return text

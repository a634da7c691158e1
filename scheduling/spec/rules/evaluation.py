"""Judges a rule against one node or one GPU. A GPU is judged alone, not by its device group."""

from collections.abc import Callable, Mapping
from uuid import NAMESPACE_OID, uuid5

from gpuledger_agent.wire import Gpu, NodeDescription
from scheduling.spec.rules.language import (
    COMPARISONS,
    DEVICE_TARGETS,
    IDS,
    ORDERINGS,
    PRESENCE,
    SETS,
    UNIT_OF,
    VERSION_TARGETS,
    VERSIONS,
    is_target,
    key_in,
)
from scheduling.spec.rules.values import (
    compare_versions,
    items_of,
    parse_boolean,
    parse_float,
    parse_integer,
    parse_quantity,
    parse_version,
    split_unit,
    text_satisfies,
)
from scheduling.spec.types import Rule

# Attributes of a node that takes handed-over jobs: its id and its name in Nomad.
NOMAD_ID, NOMAD_NAME = "unique.nomad.id", "unique.nomad.name"
NODE_TARGETS: Mapping[str, Callable[[NodeDescription], str]] = {
    "${node.unique.id}": lambda node: str(uuid5(NAMESPACE_OID, node.name)),
    "${node.unique.name}": lambda node: node.name,
    "${node.datacenter}": lambda node: node.labels.datacenter,
    "${node.class}": lambda node: node.labels.node_class,
    "${node.pool}": lambda node: node.labels.pool,
}

_REQUIRING = ("set_contains", "set_contains_all")
_ALLOWING = (*_REQUIRING, "set_contains_any", "=")


def node_value(target: str, node: NodeDescription) -> str | None:
    """The target's value on a node, or None if the node lacks it. A literal is its own value."""
    if not is_target(target):
        return target
    if read := NODE_TARGETS.get(target):
        return read(node)
    if key := key_in("meta", target):
        return node.labels.meta.get(key)
    if key := key_in("attr", target):
        return node.fingerprint.host.attributes.get(key)
    return None


def node_satisfies(rule: Rule, node: NodeDescription) -> bool:
    """Handles every operator except distinct_*, which depend on the job's other instances."""
    left, right = node_value(rule.left, node), node_value(rule.right, node)
    if rule.operator in PRESENCE:
        return (left is not None) == (rule.operator == "is_set")
    if rule.operator == "!=":
        return (left or "") != (right or "")
    if left is None or right is None:
        return False
    if rule.operator == "=":
        return left == right
    if rule.operator in ORDERINGS:
        return COMPARISONS[rule.operator](*_orderable(left, right))
    return text_satisfies(left, rule.operator, right)


def _orderable(left: str, right: str) -> tuple[object, object]:
    """Both sides as integers if possible, or else as floats, or else as text."""
    for parse in (parse_integer, parse_float):
        numbers = parse(left), parse(right)
        if None not in numbers:
            return numbers
    return left, right


def is_known_attribute(target: str) -> bool:
    """Whether a GPU can have this target. No GPU has any other ${device.attr.*} name."""
    return target in DEVICE_TARGETS


def device_value(target: str, gpu: Gpu) -> str | None:
    """The target's value on a GPU, with its unit, such as `81559 MiB`.

    Returns None if the GPU lacks the target. A literal is its own value.
    """
    if not is_target(target):
        return target
    known = DEVICE_TARGETS.get(target)
    if known is None or (value := known.read(gpu)) is None:
        return None
    return f"{value} {known.unit}" if known.unit else str(value)


def listed_uuids(rule: Rule) -> frozenset[str] | None:
    """The only GPUs that the rule allows, or None if the rule is not a list of UUIDs."""
    if rule.left == IDS and rule.operator in _ALLOWING and not is_target(rule.right):
        return items_of(rule.right)
    return None


def required_uuids(rule: Rule) -> frozenset[str]:
    """The GPUs that the rule requires to exist on the node, whichever of them the job takes."""
    listed = listed_uuids(rule)
    return listed if listed and rule.operator in _REQUIRING else frozenset()


def gpu_satisfies(rule: Rule, gpu: Gpu) -> bool:
    if (listed := listed_uuids(rule)) is not None:
        return gpu.uuid in listed
    left, right = device_value(rule.left, gpu), device_value(rule.right, gpu)
    if rule.operator in PRESENCE:
        return (left is not None) == (rule.operator == "is_set")
    if left is None or right is None:
        return rule.operator == "!=" and left != right
    if rule.left == IDS and rule.operator == "!=":
        return left not in items_of(right)
    if rule.operator in COMPARISONS:
        return _compares(rule, left, right)
    return _matches(rule, left, right)


def _compares(rule: Rule, left: str, right: str) -> bool:
    if rule.left in VERSION_TARGETS or rule.right in VERSION_TARGETS:
        return _versions_compare(left, rule.operator, right)
    (kind, value), (other_kind, other) = _typed(rule.left, left), _typed(rule.right, right)
    if kind != other_kind or (kind == "boolean" and rule.operator not in ("=", "!=")):
        return False
    return COMPARISONS[rule.operator](value, other)


def _typed(side: str, value: str) -> tuple[str, object]:
    """A value's kind and parsed form. Values of different kinds fail every comparison."""
    if is_target(side) and side not in UNIT_OF:
        return "text", value
    if quantity := parse_quantity(value):
        return quantity
    if (boolean := parse_boolean(value)) is not None:
        return "boolean", boolean
    return "text", value


def _versions_compare(left: str, operator: str, right: str) -> bool:
    """A value that is no version, such as the ROCm target gfx1100, supports only = and !=."""
    ours, theirs = parse_version(left), parse_version(right)
    if ours and theirs:
        return COMPARISONS[operator](compare_versions(ours, theirs), 0)
    return operator in ("=", "!=") and COMPARISONS[operator](left, right)


def _matches(rule: Rule, left: str, right: str) -> bool:
    if rule.left in UNIT_OF and rule.operator in VERSIONS:
        return text_satisfies(split_unit(left)[0], rule.operator, right)
    if rule.left in UNIT_OF or rule.right in UNIT_OF:
        return False  # a quantity is not text
    if rule.operator in SETS and not VERSION_TARGETS.isdisjoint((rule.left, rule.right)):
        found = (_has_version(left, wanted) for wanted in items_of(right))
        return any(found) if rule.operator == "set_contains_any" else all(found)
    return text_satisfies(left, rule.operator, right)


def _has_version(versions: str, wanted: str) -> bool:
    return any(_versions_compare(version, "=", wanted) for version in items_of(versions))

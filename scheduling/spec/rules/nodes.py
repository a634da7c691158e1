"""Judges a job, group or task rule against one node."""

from collections.abc import Callable, Mapping
from uuid import NAMESPACE_OID, uuid5

from gpuledger_agent.wire import NodeDescription
from scheduling.spec.rules.numbers import parse_float, parse_integer
from scheduling.spec.rules.operators import COMPARISONS, ORDERINGS, PRESENCE
from scheduling.spec.rules.targets import is_target, key_in
from scheduling.spec.rules.text import text_satisfies
from scheduling.spec.types import Rule

NODE_TARGETS: Mapping[str, Callable[[NodeDescription], str]] = {
    "${node.unique.id}": lambda node: str(uuid5(NAMESPACE_OID, node.name)),
    "${node.unique.name}": lambda node: node.name,
    "${node.datacenter}": lambda node: node.labels.datacenter,
    "${node.class}": lambda node: node.labels.node_class,
    "${node.pool}": lambda node: node.labels.pool,
}


def node_value(target: str, node: NodeDescription) -> str | None:
    """None if the node lacks it. A literal is its own value."""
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
    """For every operator but distinct_*, which depend on the job's other instances."""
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
    """As integers if both are, else as floats, else as text."""
    for parse in (parse_integer, parse_float):
        numbers = parse(left), parse(right)
        if None not in numbers:
            return numbers
    return left, right

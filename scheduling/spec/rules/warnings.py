"""Rules that are valid, but are unlikely to do what their author meant."""

from collections.abc import Iterator

from scheduling.spec.messages import quoted, suggestion
from scheduling.spec.rules.attributes import DEVICE_TARGETS
from scheduling.spec.rules.literals import meant_targets
from scheduling.spec.rules.targets import key_in, targets_of
from scheduling.spec.types import Demand, DeviceRequest, Group, Rule, Task

_ATTRIBUTES = [name for target in DEVICE_TARGETS if (name := key_in("device.attr", target))]


def rule_warnings(demand: Demand) -> Iterator[str]:
    """They quote only targets, never a rule's value."""
    rules = dict.fromkeys(_rules(demand))
    for target in dict.fromkeys(target for rule in rules for target in targets_of(rule)):
        if target not in DEVICE_TARGETS and (name := key_in("device.attr", target)):
            yield (
                f"No GPU has the attribute {quoted(name)}, so only != and is_not_set hold for it, "
                f"and they hold for every GPU. {suggestion(name, _ATTRIBUTES)}"
            )
    for rule in rules:
        if meant := meant_targets(rule):
            yield (
                "A rule has plain text that looks like a target, and it is not looked up. "
                f"Write {quoted(meant[0])} as the whole of its side."
            )
        elif rule.left and not targets_of(rule):
            yield (
                "A rule names no target, such as ${meta.rack}, so it treats all nodes and GPUs "
                "alike."
            )


def _rules(demand: Demand) -> Iterator[Rule]:
    tasks = [task for group in demand.groups for task in group.tasks]
    devices = [device for task in tasks for device in task.devices]
    scopes: list[Demand | Group | Task | DeviceRequest] = [demand, *demand.groups, *tasks, *devices]
    for scope in scopes:
        yield from scope.constraints
        yield from (affinity.rule for affinity in scope.affinities)
        if isinstance(scope, Demand | Group):
            yield from (Rule(spread.attribute, "spread") for spread in scope.spreads)

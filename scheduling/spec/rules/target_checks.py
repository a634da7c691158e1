"""Refuses a target that can never resolve where it stands, and names the one that was meant."""

from difflib import get_close_matches

from scheduling.spec.rules.attributes import DEVICE_TARGETS
from scheduling.spec.rules.nodes import NODE_TARGETS
from scheduling.spec.rules.targets import IDS, is_target, key_in
from scheduling.spec.types import Level, SpecError

# Usual guesses whose spelling is nearer to some other target.
_MEANT = {
    "${device.uuid}": IDS,
    "${device.uuids}": IDS,
    "${device.index}": IDS,
    "${device.name}": "${device.model}",
    "${node.name}": "${node.unique.name}",
    "${node.hostname}": "${attr.unique.hostname}",
    "${node.id}": "${node.unique.id}",
    "${node.dc}": "${node.datacenter}",
}
_NODE_CHOICES = ", ".join((*NODE_TARGETS, "${attr.NAME} or ${meta.NAME}"))
_DEVICE_CHOICES = (
    "${device.ids}, ${device.vendor}, ${device.type}, ${device.model} or ${device.attr.NAME}"
)


def check_attribute(attribute: str, level: Level) -> None:
    """The left side, where text that starts with $ is taken for a broken target."""
    if attribute.startswith("$") and not is_target(attribute):
        raise SpecError("a target starts with ${ and ends with }, as in ${meta.rack}")
    check_target(attribute, level)


def check_target(side: str, level: Level) -> None:
    if not is_target(side):
        return
    if not side.endswith("}") or "}" in side[:-1]:
        raise SpecError("a target must be the whole of its side, from ${ to one closing }")
    if _is_device_target(side):
        if level != "device":
            raise SpecError(f"{side} describes a GPU; move this rule into a device block")
    elif _is_node_target(side):
        if level == "device":
            raise SpecError(f"{side} describes a node; move this rule out of the device block")
    else:
        raise SpecError(f"there is no {side}; {_advice(side, level)}")


def _is_device_target(side: str) -> bool:
    return side in DEVICE_TARGETS or bool(key_in("device.attr", side))


def _is_node_target(side: str) -> bool:
    return side in NODE_TARGETS or bool(key_in("attr", side) or key_in("meta", side))


def _advice(side: str, level: Level) -> str:
    if nearest := _MEANT.get(side) or _nearest(side):
        return f"did you mean {nearest}?"
    return f"use {_DEVICE_CHOICES if level == 'device' else _NODE_CHOICES}"


def _nearest(side: str) -> str | None:
    name = side[2:-1].strip()
    family, _, key = name.removeprefix("node.").partition(".")
    if key and (families := get_close_matches(family.lower()[:4], ("attr", "meta"), 1, 0.7)):
        return f"${{{families[0]}.{key}}}"
    names = [target[2:-1] for target in (*NODE_TARGETS, *DEVICE_TARGETS)]
    close = get_close_matches(name.lower()[:100], names, 1)
    return f"${{{close[0]}}}" if close else None

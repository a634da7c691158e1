"""The ${...} names that a rule can read."""

from scheduling.spec.types import Rule

IDS = "${device.ids}"


def is_target(side: str) -> bool:
    """Only a side that starts with `${` is looked up: `rack-${meta.rack}` is a literal."""
    return side.startswith("${")


def targets_of(rule: Rule) -> tuple[str, ...]:
    """All that the rule reads: its answer is the same wherever these have the same values."""
    return tuple(side for side in dict.fromkeys((rule.left, rule.right)) if is_target(side))


def is_about_ids(rule: Rule) -> bool:
    return IDS in (rule.left, rule.right)


def key_in(family: str, target: str) -> str | None:
    """The `rack` of `${meta.rack}`, if the family is `meta`."""
    prefix = f"${{{family}."
    if target.startswith(prefix) and target.endswith("}"):
        return target[len(prefix) : -1]
    return None

"""Constraints, affinities and spreads. What a rule means is checked by the rules package."""

from collections.abc import Callable

from scheduling.spec.messages import quoted
from scheduling.spec.nomad import api
from scheduling.spec.nomad.refusal import Refusal, name_in, number_in
from scheduling.spec.rules.validation import (
    checked_affinity,
    checked_rule,
    checked_spread_attribute,
)
from scheduling.spec.types import Affinity, Level, Rule, SpecError, Spread

_DEFAULT_WEIGHT = 50


def constraints(written: list[api.Constraint] | None, level: Level) -> tuple[Rule, ...]:
    return tuple([_rule(each, level, checked_rule) for each in written]) if written else ()


def affinities(written: list[api.Affinity] | None, level: Level) -> tuple[Affinity, ...]:
    return tuple([_affinity(each, level) for each in written]) if written else ()


def spreads(written: list[api.Spread] | None) -> tuple[Spread, ...]:
    return tuple([_spread(each) for each in written]) if written else ()


def _rule(written: api.Constraint, level: Level, check: Callable[[Rule, Level], Rule]) -> Rule:
    try:
        return check(Rule(written.left or "", written.operand or "=", written.right or ""), level)
    except SpecError as error:
        raise Refusal(written, "", error) from None


def _affinity(written: api.Affinity, level: Level) -> Affinity:
    weight = number_in(written, "weight", "The affinity's weight", -100, 100, _DEFAULT_WEIGHT)
    if weight == 0:
        message = "An affinity of weight 0 does nothing. Use 1 to 100, or -1 to -100 to avoid."
        raise Refusal(written, "weight", message)
    return Affinity(_rule(written, level, checked_affinity), weight)


def _spread(written: api.Spread) -> Spread:
    try:
        attribute = checked_spread_attribute(written.attribute or "")
    except SpecError as error:
        raise Refusal(written, "attribute", error) from None
    weight = number_in(written, "weight", "The spread's weight", 1, 100, _DEFAULT_WEIGHT)
    targets: dict[str, int] = {}
    for target in written.spread_target or ():
        value = name_in(target, "value", "A spread's target")
        if value in targets:
            raise Refusal(target, "", f"The spread has target {quoted(value)} twice. Keep one.")
        targets[value] = number_in(target, "percent", "percent", 0, 100, default=0)
    if (total := sum(targets.values())) > 100:
        raise Refusal(written, "", f"The spread's targets add up to {total}%. Use 100% at most.")
    return Spread(attribute, weight, tuple(targets.items()))

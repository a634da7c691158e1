"""Turns a rule as it was written into its normal form, or refuses it.

In normal form an operator has one name, a comparison has its target on the left, and a list on
${device.ids} is comma-separated canonical UUIDs. The normal form of a normal form is itself.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from scheduling.caching import cached
from scheduling.spec.rules import operators
from scheduling.spec.rules.device_checks import checked_device_rule
from scheduling.spec.rules.literals import check_literals
from scheduling.spec.rules.numbers import parse_boolean, parse_integer
from scheduling.spec.rules.patterns import PatternError, check_pattern
from scheduling.spec.rules.target_checks import check_attribute, check_target
from scheduling.spec.rules.targets import is_target
from scheduling.spec.rules.text import words_of
from scheduling.spec.rules.versions import MAX_BOUNDS, parse_range
from scheduling.spec.types import Level, Rule, SpecError

MAX_VALUE_LENGTH = 65_536  # some 1,500 UUIDs
MAX_NAME_LENGTH = 512  # of a target or an operator
_QUOTED_LENGTH = 200
_TOO_LARGE = ("it is longer", "it is too large", "pattern too large", "invalid repetition size")
_PERL_ONLY = re.compile(r"\(\?<?[=!]|: \(\?<$|: \\[1-9]")
_MEANT = {"=>": ">=", "=<": "<=", "<>": "!=", "=~": "regexp", "~": "regexp", "~>": "version"}


@cached(8)
def checked_rule(rule: Rule, level: Level) -> Rule:
    with _quoting(str(rule)):
        return _normal_form(rule, level)


@cached(8)
def checked_affinity(rule: Rule, level: Level) -> Rule:
    with _quoting(str(rule)):
        if rule.operator in (*operators.PRESENCE, *operators.DISTINCT):
            raise SpecError(f"an affinity cannot use {rule.operator}; make it a constraint")
        return _normal_form(rule, level)


def checked_spread_attribute(attribute: str) -> str:
    if not attribute:
        raise SpecError('a spread needs an attribute, such as "${node.datacenter}"')
    with _quoting(attribute):
        _check_length(attribute)
        if attribute.startswith("${device."):
            raise SpecError("a spread is over nodes; use a target such as ${meta.rack}")
        check_attribute(attribute, "group")
    return attribute


@contextmanager
def _quoting(written: str) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        ellipsis = "..." if len(written) > _QUOTED_LENGTH else ""
        raise SpecError(f"`{written[:_QUOTED_LENGTH]}{ellipsis}`: {error}") from None


def _normal_form(written: Rule, level: Level) -> Rule:
    _check_length(written.left)
    _check_length(written.right)
    rule = Rule(written.left, _checked_operator(written.operator, level), written.right)
    if rule.operator == "distinct_hosts":
        return Rule("", rule.operator, "false" if parse_boolean(rule.right) is False else "true")
    if not rule.left:
        raise SpecError('the attribute is missing; add one, such as "${node.class}"')
    check_attribute(rule.left, level)
    if rule.operator == "distinct_property":
        return Rule(rule.left, rule.operator, _checked_limit(rule.right))
    check_target(rule.right, level)
    _check_value(rule.operator, rule.right)
    check_literals(rule, level)
    if rule.operator in operators.MIRRORED and is_target(rule.right) and not is_target(rule.left):
        rule = Rule(rule.right, operators.MIRRORED[rule.operator], rule.left)
    return checked_device_rule(rule) if level == "device" else rule


def _check_length(side: str) -> None:
    limit = MAX_NAME_LENGTH if is_target(side) else MAX_VALUE_LENGTH
    if len(side) > limit:
        raise SpecError(f"a side is longer than {limit:,} characters; shorten it")


def _checked_operator(written: str, level: Level) -> str:
    operator = operators.ALIASES.get(written, written)
    if operator not in operators.ALL:
        raise SpecError(f"there is no such operator; {_operator_advice(written)}")
    if operator in operators.DISTINCT and level not in ("job", "group"):
        raise SpecError(f"{operator} cannot be used in a {level}; move it to the group or the job")
    if operator == "has_words" and level != "device":
        raise SpecError("has_words is for device blocks; use regexp here")
    return operator


def _operator_advice(written: str) -> str:
    name = written[:MAX_NAME_LENGTH].strip().lower()
    close = get_close_matches(name, (*operators.ALL, *filter(None, operators.ALIASES)), 1)
    if nearest := _MEANT.get(name) or next(iter(close), None):
        return f"did you mean {nearest}?"
    return f"use one of {', '.join(operators.ALL)}"


def _checked_limit(text: str) -> str:
    limit = parse_integer(text or "1")
    if limit is None or limit < 1 or text.startswith("+"):
        raise SpecError("the value must be a whole number of allocations, 1 or more")
    return str(limit)


def _check_value(operator: str, value: str) -> None:
    if operator in operators.PRESENCE:
        if value:
            raise SpecError(f"{operator} takes no value; remove it")
    elif operator == "regexp":
        _check_regexp(value)
    elif not value or (operator == "has_words" and not words_of(value)):
        raise SpecError(f"{operator} needs a value; to test for presence, use is_set or is_not_set")
    elif operator in operators.VERSIONS and parse_range(value, operator) is None:
        extra = "; only the version operator has ~>" if operator == "semver" else ' or "~> 12.4"'
        raise SpecError(f'give 1 to {MAX_BOUNDS} version bounds, like ">= 12.2, < 13"{extra}')


def _check_regexp(pattern: str) -> None:
    try:
        check_pattern(pattern)
    except PatternError as error:
        cause = str(error)[:_QUOTED_LENGTH]
        raise SpecError(f"the regular expression is refused: {cause}; {_fix(cause)}") from None


def _fix(cause: str) -> str:
    if cause.startswith(_TOO_LARGE):
        return "shorten it, or use smaller repeats"
    if _PERL_ONLY.search(cause):
        return "write it for RE2, which has no look-around or back-references"
    return "correct it, in RE2's syntax"

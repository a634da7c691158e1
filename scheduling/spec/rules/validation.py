"""Turns a rule as it was written into its normal form, refuses it, or warns about it.

In normal form an operator has one name, a comparison has its target on the left, and a list on
${device.ids} is comma-separated canonical UUIDs. Normalising a rule twice changes nothing.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.caching import cached
from scheduling.spec.rules import language
from scheduling.spec.rules.evaluation import NODE_TARGETS, gpu_satisfies, node_satisfies
from scheduling.spec.rules.language import (
    COMPARISONS,
    DEVICE_TARGETS,
    IDS,
    ORDERINGS,
    SETS,
    UNIT_OF,
    VERSION_TARGETS,
    is_about_ids,
    is_target,
    key_in,
    targets_of,
)
from scheduling.spec.rules.values import (
    MAX_BOUNDS,
    UNITS,
    PatternError,
    check_pattern,
    parse_boolean,
    parse_integer,
    parse_quantity,
    parse_range,
    parse_version,
    split_unit,
    units_like,
    words_of,
)
from scheduling.spec.text import quoted, suggestion
from scheduling.spec.types import Demand, DeviceRequest, Group, Level, Rule, SpecError, Task

_NAME = r"((?:node|attr|meta|device)\.[\w.-]{1,100})"
_AT_THE_START = re.compile(rf"[\s$%#{{(\[<]*{_NAME}", re.IGNORECASE)
_WITHIN = re.compile(rf"\$\{{{_NAME}", re.IGNORECASE)
_ANY_NODE = NodeDescription("", Labels(), Fingerprint(Host(0, 0, 0)))
_ANY_GPU = Gpu("", "")

# Common wrong guesses, for which the nearest spelling would suggest the wrong target.
_TARGET_MEANT = {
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

# Quotes and brackets separate items too, because people paste whole lists into a string.
_LIST_ITEM = re.compile(r"""[^\s,;"'\[\]]+""")
# Matches a mistyped NVIDIA UUID, but not a ROCm one, which is GPU- and 16 hexadecimal digits.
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

MAX_VALUE_LENGTH = 65_536  # enough for about 1,500 UUIDs
MAX_NAME_LENGTH = 512  # of a target or an operator
_QUOTED_LENGTH = 200
_TOO_LARGE = ("it is longer", "it is too large", "pattern too large", "invalid repetition size")
_PERL_ONLY = re.compile(r"\(\?<?[=!]|: \(\?<$|: \\[1-9]")
_OPERATOR_MEANT = {
    "=>": ">=",
    "=<": "<=",
    "<>": "!=",
    "=~": "regexp",
    "~": "regexp",
    "~>": "version",
}

_ATTRIBUTES = [name for target in DEVICE_TARGETS if (name := key_in("device.attr", target))]


@cached(8)
def checked_rule(rule: Rule, level: Level) -> Rule:
    with _quoting(str(rule)):
        return _normal_form(rule, level)


@cached(8)
def checked_affinity(rule: Rule, level: Level) -> Rule:
    with _quoting(str(rule)):
        if rule.operator in (*language.PRESENCE, *language.DISTINCT):
            raise SpecError(f"an affinity cannot use {rule.operator}; make it a constraint")
        return _normal_form(rule, level)


def checked_spread_attribute(attribute: str) -> str:
    if not attribute:
        raise SpecError('a spread needs an attribute, such as "${node.datacenter}"')
    with _quoting(attribute):
        _check_length(attribute)
        if attribute.startswith("${device."):
            raise SpecError("a spread is over nodes; use a target such as ${meta.rack}")
        _check_attribute(attribute, "group")
    return attribute


def rule_warnings(demand: Demand) -> Iterator[str]:
    """The warnings quote only targets, and never a rule's value, which may be secret."""
    rules = dict.fromkeys(_rules(demand))
    for target in dict.fromkeys(target for rule in rules for target in targets_of(rule)):
        if target not in DEVICE_TARGETS and (name := key_in("device.attr", target)):
            yield (
                f"No GPU has the attribute {quoted(name)}, so only != and is_not_set hold for it, "
                f"and they hold for every GPU. {suggestion(name, _ATTRIBUTES)}"
            )
    for rule in rules:
        if meant := _meant_targets(rule):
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
    _check_attribute(rule.left, level)
    if rule.operator == "distinct_property":
        return Rule(rule.left, rule.operator, _checked_limit(rule.right))
    _check_target(rule.right, level)
    _check_value(rule.operator, rule.right)
    _check_literals(rule, level)
    if rule.operator in language.MIRRORED and is_target(rule.right) and not is_target(rule.left):
        rule = Rule(rule.right, language.MIRRORED[rule.operator], rule.left)
    return _checked_device_rule(rule) if level == "device" else rule


def _check_length(side: str) -> None:
    limit = MAX_NAME_LENGTH if is_target(side) else MAX_VALUE_LENGTH
    if len(side) > limit:
        raise SpecError(f"a side is longer than {limit:,} characters; shorten it")


def _checked_operator(written: str, level: Level) -> str:
    operator = language.ALIASES.get(written, written)
    if operator not in language.ALL:
        raise SpecError(f"there is no such operator; {_operator_advice(written)}")
    if operator in language.DISTINCT and level not in ("job", "group"):
        raise SpecError(f"{operator} cannot be used in a {level}; move it to the group or the job")
    if operator == "has_words" and level != "device":
        raise SpecError("has_words is for device blocks; use regexp here")
    return operator


def _operator_advice(written: str) -> str:
    name = written[:MAX_NAME_LENGTH].strip().lower()
    close = get_close_matches(name, (*language.ALL, *filter(None, language.ALIASES)), 1)
    if nearest := _OPERATOR_MEANT.get(name) or next(iter(close), None):
        return f"did you mean {nearest}?"
    return f"use one of {', '.join(language.ALL)}"


def _checked_limit(text: str) -> str:
    limit = parse_integer(text or "1")
    if limit is None or limit < 1 or text.startswith("+"):
        raise SpecError("the value must be a whole number of allocations, 1 or more")
    return str(limit)


def _check_value(operator: str, value: str) -> None:
    if operator in language.PRESENCE:
        if value:
            raise SpecError(f"{operator} takes no value; remove it")
    elif operator == "regexp":
        _check_regexp(value)
    elif not value or (operator == "has_words" and not words_of(value)):
        raise SpecError(f"{operator} needs a value; to test for presence, use is_set or is_not_set")
    elif operator in language.VERSIONS and parse_range(value, operator) is None:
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


def _meant_targets(rule: Rule) -> list[str]:
    """The targets that the rule's literals look like, and that its author probably meant.

    If the rule also has a real target, text such as node.js is taken to be a plain value.
    """
    literals = [side for side in (rule.left, rule.right) if not is_target(side)]
    found = [_WITHIN.search(side) for side in literals]
    if not targets_of(rule):
        found += [_AT_THE_START.match(side) for side in literals]
    return [f"${{{match[1]}}}" for match in found if match]


def _check_literals(rule: Rule, level: Level) -> None:
    """Refuses a rule with a mistyped target that always holds, since nobody would notice it.

    A rule that never holds is accepted, because its job waits and the reason shows the rule.
    """
    if targets_of(rule) or not (meant := _meant_targets(rule)):
        return
    if gpu_satisfies(rule, _ANY_GPU) if level == "device" else node_satisfies(rule, _ANY_NODE):
        raise SpecError(
            "both sides are plain text, so this holds everywhere;"
            f" write {quoted(meant[0])} as the whole of its side"
        )


def _check_attribute(attribute: str, level: Level) -> None:
    """Checks the left side, where text that starts with $ is taken to be a mistyped target."""
    if attribute.startswith("$") and not is_target(attribute):
        raise SpecError("a target starts with ${ and ends with }, as in ${meta.rack}")
    _check_target(attribute, level)


def _check_target(side: str, level: Level) -> None:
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
    if nearest := _TARGET_MEANT.get(side) or _nearest(side):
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


def _checked_device_rule(rule: Rule) -> Rule:
    """Normalises a device rule's value. `_normal_form` has put its target on the left."""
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
    if rule.right == IDS:  # a list on the left allows any of its GPUs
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
    """Refuses a mistyped UUID in an exclusion, which would silently exclude nothing."""
    for item in items:
        if normalise_uuid(item) is None and _BROKEN_UUID.fullmatch(item):
            raise SpecError(
                f"{item[:50]} would exclude nothing; copy the whole UUID from `nvidia-smi -L`"
            )


def _canonical(item: str) -> str:
    """An item that is not a UUID stays as it is, so that the job's reason can name it."""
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

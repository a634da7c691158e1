"""The functions that an expression can call. None reads a file, the clock or a random source."""

import base64
import hashlib
import inspect
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from difflib import get_close_matches
from functools import cache
from typing import Any

import msgspec
import re2

from scheduling.spec.hcl.values import (
    Budget,
    ExpressionError,
    Unsupported,
    Value,
    as_bool,
    as_list,
    as_map,
    as_number,
    as_set,
    as_text,
    as_texts,
    as_whole,
    bounded,
    distinct,
    entries,
    identity,
    item_of,
)
from scheduling.spec.text import quoted

_LONGEST_RANGE = 1024  # as in Nomad

_VERB = re.compile(r"%([-+ 0]{0,4})([0-9]{0,3})(\.[0-9]{1,2})?(?:\[([0-9]{1,3})\])?(.?)", re.DOTALL)
_GROUP_REFERENCE = re.compile(r"\$(?:\$|\{(\w{1,99})\}|(\w{1,99}))", re.ASCII)
_STEPS_PER_PATTERN = 200

_MOST_DIGITS = 100
_OUTSIDE_THE_JOB = ("file", "fileexists", "fileset", "filebase64", "timestamp", "uuidv4")

_JSON = msgspec.json.Encoder(order="sorted", decimal_format="number")


def call(name: str, arguments: list[Value], budget: Budget) -> Value:
    if name in _OUTSIDE_THE_JOB:
        raise Unsupported(f"{name}() depends on more than the job. Pass its value as a variable.")
    if name not in _FUNCTIONS:
        near = get_close_matches(name[:30], _FUNCTIONS, n=1, cutoff=0.75)
        advice = f'Did you mean "{near[0]}"?' if near else "Pass its value as a variable."
        raise Unsupported(f"the function {quoted(name)} is not supported. {advice}")
    function, signature = _FUNCTIONS[name], _signature(name)
    # Only a function whose result can far outgrow its arguments takes the budget.
    passed = [budget, *arguments] if "budget" in signature.parameters else arguments
    try:
        signature.bind(*passed)
    except TypeError:
        raise ExpressionError(f"{name}() cannot take {len(arguments)} arguments. Fix it.") from None
    try:
        return function(*passed)
    except ExpressionError as error:
        raise type(error)(f"in {name}(), {error}") from None
    except (ValueError, ArithmeticError, RecursionError):
        raise ExpressionError(f"{name}() has no result for these arguments. Check them.") from None


@cache
def _signature(name: str) -> inspect.Signature:
    return inspect.signature(_FUNCTIONS[name])


def _range(first: Value, second: Value = None, third: Value = None) -> Value:
    start = Decimal(0) if second is None else as_number(first)
    end = as_number(first if second is None else second)
    step = Decimal(1 if start <= end else -1) if third is None else as_number(third)
    length = math.ceil((end - start) / step)
    if not 0 <= length <= _LONGEST_RANGE:
        raise ExpressionError(f"the result must have 0 to {_LONGEST_RANGE} items. Narrow it.")
    return [bounded(start + step * index) for index in range(length)]


def _flatten(items: Value) -> list[Value]:
    return [
        leaf
        for item in as_list(items)
        for leaf in (_flatten(item) if isinstance(item, list) else [item])
    ]


def _first(candidates: list[Value]) -> Value:
    if not candidates:
        raise ExpressionError("every argument is empty. End with one that is not.")
    return candidates[0]


def _lookup(mapping: Value, key: Value, default: Value) -> Value:
    return as_map(mapping).get(as_text(key), default)


def _element(items: Value, index: Value) -> Value:
    return as_list(items)[as_whole(index) % len(as_list(items))]


def _slice(items: Value, start: Value, end: Value) -> Value:
    if not 0 <= as_whole(start) <= as_whole(end) <= len(as_list(items)):
        raise ExpressionError("the indexes lie outside the list. Count from 0 to its length.")
    return as_list(items)[as_whole(start) : as_whole(end)]


def _chunks(items: Value, size: Value) -> Value:
    whole, step = as_list(items), as_whole(size) or len(as_list(items)) or 1
    if step < 0:
        raise ExpressionError("the size is negative. Use 1 or more.")
    return [whole[start : start + step] for start in range(0, len(whole), step)]


def _merge(*maps: Value) -> Value:
    return {key: item for each in maps if each is not None for key, item in as_map(each).items()}


def _intersection(first: Value, *others: Value) -> Value:
    shared = set(map(identity, as_list(first)))
    for other in others:
        shared.intersection_update(map(identity, as_list(other)))
    return as_set([item for item in as_list(first) if identity(item) in shared])


def _subtract(first: Value, second: Value) -> Value:
    removed = set(map(identity, as_list(second)))
    return as_set([item for item in as_list(first) if identity(item) not in removed])


def _product(budget: Budget, *lists: Value) -> Value:
    size = len(lists)
    for each in lists:
        size *= len(as_list(each))
        budget.spend(size)
    return [list(items) for items in itertools.product(*map(as_list, lists))]


def _concat(*lists: Value) -> list[Value]:
    return [item for each in lists for item in as_list(each)]


_COLLECTION_FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "alltrue": lambda items: all(map(as_bool, as_list(items))),
    "anytrue": lambda items: any(map(as_bool, as_list(items))),
    "chunklist": _chunks,
    "coalesce": lambda *values: _first([value for value in values if value is not None]),
    "coalescelist": lambda *lists: _first([each for each in lists if as_list(each)]),
    "compact": lambda items: [as_text(item) for item in as_list(items) if item not in (None, "")],
    "concat": _concat,
    "contains": lambda items, item: identity(item) in map(identity, as_list(items)),
    "distinct": lambda items: distinct(as_list(items)),
    "element": _element,
    "flatten": _flatten,
    "index": item_of,  # Nomad's index() returns an item; Terraform's returns a position
    "keys": lambda mapping: [key for key, _ in entries(as_map(mapping))],
    "length": lambda value: Decimal(len(value if isinstance(value, str) else entries(value))),
    "lookup": _lookup,
    "merge": _merge,
    "range": _range,
    "reverse": lambda value: value[::-1] if isinstance(value, list) else as_text(value)[::-1],
    "reverselist": lambda items: as_list(items)[::-1],
    "setintersection": _intersection,
    "setproduct": _product,
    "setsubtract": _subtract,
    "setunion": lambda *lists: as_set(_concat(*lists)),
    "slice": _slice,
    "sort": lambda items: [*sorted(as_texts(items))],
    "values": lambda mapping: [item for _, item in entries(as_map(mapping))],
    "zipmap": lambda keys, items: dict(zip(as_texts(keys), as_list(items), strict=True)),
}


def _format(budget: Budget, template: Value, *arguments: Value) -> str:
    position = furthest = 0

    def filled(verb: re.Match[str]) -> str:
        nonlocal position, furthest
        flags, width, precision, index, letter = verb.groups("")
        if letter == "%":
            return "%"
        position = int(index) if index else position + 1
        furthest = max(furthest, position)
        if not 1 <= position <= len(arguments):
            raise ExpressionError(f"{quoted(verb[0])} has no argument. Add one.")
        text = _formatted(f"%{flags}{width}{precision}", letter, arguments[position - 1])
        budget.spend_on_text(len(text))
        return text

    budget.spend(as_text(template).count("%"))
    result = _VERB.sub(filled, as_text(template))
    if furthest < len(arguments):
        raise ExpressionError("the template leaves an argument unused. Add a %s, or remove it.")
    return result


def _formatted(style: str, letter: str, value: Value) -> str:
    if letter in ("d", "o", "x", "X"):
        return (style + letter) % as_whole(value)
    if letter in ("e", "E", "f", "g", "G"):
        return (style + letter) % as_number(value)
    if letter in ("s", "v", "t"):
        return (style + "s") % as_text(as_bool(value) if letter == "t" else value)
    if letter == "q":
        return (style + "s") % json.dumps(as_text(value), ensure_ascii=False)
    raise Unsupported(f"{quoted('%' + letter)} is not supported. Use %s, %d, %f, %q, %t or %v.")


def _format_list(budget: Budget, template: Value, *arguments: Value) -> Value:
    lengths = {len(each) for each in arguments if isinstance(each, list)} or {1}
    if len(lengths) > 1:
        raise ExpressionError("the lists differ in length. Make them equal.")
    rows = lengths.pop()
    budget.spend(rows * len(arguments))
    budget.spend_on_text(rows * len(as_text(template)))
    return [
        _format(budget, template, *(a[row] if isinstance(a, list) else a for a in arguments))
        for row in range(rows)
    ]


def _join(budget: Budget, separator: Value, *lists: Value) -> Value:
    items = [item for each in lists for item in as_texts(each)]
    budget.spend_on_text(len(items) * len(as_text(separator)))
    return as_text(separator).join(items)


def _split(separator: Value, text: Value) -> Value:
    return [*(as_text(text).split(as_text(separator)) if separator != "" else as_text(text))]


def _replace(budget: Budget, text: Value, old: Value, new: Value) -> Value:
    budget.spend_on_text(as_text(text).count(as_text(old)) * len(as_text(new)))
    return as_text(text).replace(as_text(old), as_text(new))


def _indent(budget: Budget, spaces: Value, text: Value) -> Value:
    budget.spend_on_text(max(as_whole(spaces), 0))
    return _replace(budget, text, "\n", "\n" + " " * as_whole(spaces))


def _substring(text: Value, offset: Value, length: Value) -> Value:
    rest = as_text(text)[as_whole(offset) :]
    return rest if as_whole(length) < 0 else rest[: as_whole(length)]


def _matches(budget: Budget, pattern: Value, text: str) -> Iterator[Any]:
    options = re2.Options()
    options.log_errors, options.max_mem = False, 2**18
    budget.spend(_STEPS_PER_PATTERN + len(as_text(pattern)))
    try:
        compiled = re2.compile(as_text(pattern), options)
    except re2.error:
        raise ExpressionError(f"{quoted(as_text(pattern))} is not valid RE2. Fix it.") from None
    # Each search may read the rest of the text with the whole program.
    search_cost = len(text) * (1 + compiled.programsize // 10)
    budget.spend_on_text(compiled.programsize + search_cost)
    for match in compiled.finditer(text):
        budget.spend_on_text(search_cost)
        yield match


def _captured(match: Any) -> Value:
    captured: Value = match.groupdict() or list(match.groups()) or match.group()
    return captured


def _regex(budget: Budget, pattern: Value, text: Value) -> Value:
    for match in _matches(budget, pattern, as_text(text)):
        return _captured(match)
    raise ExpressionError("the pattern does not match. Wrap the call in try() or can().")


def _regex_replace(budget: Budget, text: Value, pattern: Value, replacement: Value) -> Value:
    source, position = as_text(text), 0
    pieces: list[str] = []
    for match in _matches(budget, pattern, source):
        if match.end() == position and pieces:
            continue  # Go skips an empty match right after the previous match
        pieces += [source[position : match.start()], _expanded(budget, match, as_text(replacement))]
        position = match.end()
    return "".join(pieces) + source[position:]


def _expanded(budget: Budget, match: Any, replacement: str) -> str:
    groups = {str(n): match.group(n) for n in range(match.re.groups + 1)} | match.groupdict()
    budget.spend(replacement.count("$") + len(groups))
    budget.spend_on_text(len(replacement) + replacement.count("$") * len(match.group()))
    return _GROUP_REFERENCE.sub(
        lambda ref: "$" if ref[0] == "$$" else groups.get(ref[1] or ref[2]) or "", replacement
    )


_TEXT_FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    "chomp": lambda text: as_text(text).rstrip("\r\n"),
    "endswith": lambda text, end: as_text(text).endswith(as_text(end)),
    "format": _format,
    "formatlist": _format_list,
    "indent": _indent,
    "join": _join,
    "lower": lambda text: as_text(text).lower(),
    "regex": _regex,
    "regex_replace": _regex_replace,
    "regexall": lambda budget, pattern, text: [
        _captured(match) for match in _matches(budget, pattern, as_text(text))
    ],
    "replace": _replace,
    "split": _split,
    "startswith": lambda text, start: as_text(text).startswith(as_text(start)),
    "strcontains": lambda text, part: as_text(part) in as_text(text),
    "strlen": lambda text: Decimal(len(as_text(text))),
    "strrev": lambda text: as_text(text)[::-1],
    "substr": _substring,
    "title": lambda text: re.sub(r"\b\w", lambda first: first[0].upper(), as_text(text)),
    "trim": lambda text, cut: as_text(text).strip("".join(set(as_text(cut)))),
    "trimprefix": lambda text, start: as_text(text).removeprefix(as_text(start)),
    "trimspace": lambda text: as_text(text).strip(),
    "trimsuffix": lambda text, end: as_text(text).removesuffix(as_text(end)),
    "upper": lambda text: as_text(text).upper(),
}


def _unless_null(convert: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda value: None if value is None else convert(value)


def _hash(name: str) -> Callable[[Value], Value]:
    return lambda text: hashlib.new(name, as_text(text).encode(), usedforsecurity=False).hexdigest()


def _parse_int(text: Value, base: Value) -> Value:
    if len(as_text(text)) > _MOST_DIGITS:
        raise ExpressionError("the number has too many digits. Shorten it.")
    return bounded(Decimal(int(as_text(text), as_whole(base))))


def _json_decode(text: Value) -> Value:
    value: Value = json.loads(
        as_text(text), parse_int=as_number, parse_float=as_number, parse_constant=as_number
    )
    _JSON.encode(value)  # raises if an escape has made a lone surrogate
    return value


def _json_encode(value: Value) -> Value:
    return _JSON.encode(value).decode()


_FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    **_TEXT_FUNCTIONS,
    **_COLLECTION_FUNCTIONS,
    "abs": lambda number: abs(as_number(number)),
    "ceil": lambda number: Decimal(math.ceil(as_number(number))),
    "floor": lambda number: Decimal(math.floor(as_number(number))),
    "max": lambda *numbers: max(map(as_number, numbers)),
    "min": lambda *numbers: min(map(as_number, numbers)),
    "log": lambda n, base: bounded(Decimal(str(math.log(as_number(n), as_number(base))))),
    "parseint": _parse_int,
    "pow": lambda n, power: bounded(Decimal(str(math.pow(as_number(n), as_number(power))))),
    "signum": lambda number: as_number(number).compare(0),
    "sum": lambda numbers: bounded(sum(map(as_number, as_list(numbers)), Decimal(0))),
    "tobool": _unless_null(as_bool),
    "tolist": _unless_null(lambda value: list(as_list(value))),
    "tomap": _unless_null(as_map),
    "tonumber": _unless_null(as_number),
    "toset": _unless_null(as_set),
    "tostring": _unless_null(as_text),
    "base64decode": lambda text: base64.b64decode(as_text(text), validate=True).decode(),
    "base64encode": lambda text: base64.b64encode(as_text(text).encode()).decode(),
    **{name: _hash(name) for name in ("md5", "sha1", "sha256", "sha512")},
    "jsondecode": _json_decode,
    "jsonencode": _json_encode,
}

"""The functions that an expression can call. None reads a file, the clock or a random source."""

import base64
import hashlib
import inspect
import json
import math
from collections.abc import Callable, Mapping
from decimal import Decimal
from difflib import get_close_matches
from functools import cache

import msgspec

from scheduling.spec.hcl import collection_functions, text_functions
from scheduling.spec.hcl.errors import Budget, ExpressionError, Unsupported
from scheduling.spec.hcl.values import (
    Value,
    as_bool,
    as_list,
    as_map,
    as_number,
    as_set,
    as_text,
    as_whole,
    bounded,
)
from scheduling.spec.messages import quoted

_MOST_DIGITS = 100
_OUTSIDE_THE_JOB = ("file", "fileexists", "fileset", "filebase64", "timestamp", "uuidv4")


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


_JSON = msgspec.json.Encoder(order="sorted", decimal_format="number")

_FUNCTIONS: Mapping[str, Callable[..., Value]] = {
    **text_functions.FUNCTIONS,
    **collection_functions.FUNCTIONS,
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

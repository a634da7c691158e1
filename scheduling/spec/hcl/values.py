"""HCL's values and its conversions between them.

Numbers are Decimals, so that 0.1 * 30 is a whole number, as it is in Nomad.
"""

import re
from decimal import Decimal
from typing import TypeAlias

from scheduling.spec.hcl.errors import ExpressionError
from scheduling.spec.messages import quoted

Value: TypeAlias = "bool | Decimal | str | list[Value] | dict[str, Value] | None"

_NUMBER = re.compile(
    r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][+-]?[0-9]{1,3})?"
)
_LARGEST_EXPONENT = 27  # within Decimal's default precision
OUT_OF_RANGE = "a number is too large or too small. Keep within 1e-27 and 1e27."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class ValueSet(list["Value"]):
    """A set: sorted and distinct. In a loop, each item is its own key."""


def described(value: Value) -> str:
    if isinstance(value, str):
        return f"the text {quoted(value)}"
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a map"
    return "null" if value is None else as_text(value)


def _wrong(value: Value, wanted: str) -> ExpressionError:
    return ExpressionError(f"found {described(value)}. Use {wanted} here.")


def bounded(number: Decimal) -> Decimal:
    if not number.is_finite() or (number and abs(number.adjusted()) > _LARGEST_EXPONENT):
        raise ExpressionError(OUT_OF_RANGE)
    return Decimal(as_text(number)) if number else Decimal(0)  # one spelling for 3.0 and 3


def as_text(value: Value) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, Decimal):
        return f"{value.normalize():f}"
    raise _wrong(value, "text")


def as_number(value: Value) -> Decimal:
    if isinstance(value, Decimal):
        return value
    if isinstance(value, str) and _NUMBER.fullmatch(value):
        return bounded(Decimal(value))
    raise _wrong(value, "a number")


def as_whole(value: Value) -> int:
    number = as_number(value)
    if number != int(number):
        raise _wrong(value, "a whole number")
    return int(number)


def as_bool(value: Value) -> bool:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value in _BOOLEANS:
        return _BOOLEANS[value]
    raise _wrong(value, "true or false")


def as_list(value: Value) -> list[Value]:
    if isinstance(value, list):
        return value
    raise _wrong(value, "a list in [brackets]")


def as_texts(value: Value) -> list[str]:
    return [as_text(item) for item in as_list(value)]


def as_map(value: Value) -> dict[str, Value]:
    if isinstance(value, dict):
        return value
    raise _wrong(value, "a map in {braces}")


def as_set(value: Value) -> ValueSet:
    items = distinct(as_list(value))
    if all(isinstance(item, Decimal) for item in items):
        return ValueSet(sorted(items, key=as_number))
    if any(isinstance(item, list | dict) for item in items):
        return ValueSet(items)
    return ValueSet(sorted(set(as_texts(items))))


def distinct(items: list[Value]) -> list[Value]:
    return list({identity(item): item for item in items}.values())


def identity(value: Value) -> object:
    """Hashable, and equal only for equal values: Python's own == takes true for 1."""
    if isinstance(value, list):
        return tuple(identity(item) for item in value)
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    return type(value), value


def entries(value: Value) -> list[tuple[Value, Value]]:
    """The keys and items that a loop visits."""
    if isinstance(value, dict):
        return [(key, value[key]) for key in sorted(value)]
    if isinstance(value, ValueSet):
        return [(item, item) for item in value]
    if isinstance(value, list):
        return [(Decimal(index), item) for index, item in enumerate(value)]
    raise _wrong(value, "a list or a map")


def item_of(collection: Value, key: Value) -> Value:
    if isinstance(collection, dict):
        if (name := as_text(key)) not in collection:
            raise ExpressionError(f"the map has no key {quoted(name)}. Add it, or use lookup().")
        return collection[name]
    if not isinstance(collection, list):
        raise _wrong(collection, "a list or a map")
    if not 0 <= (index := as_whole(key)) < len(collection):
        raise ExpressionError(f"a list of {len(collection)} has no item {index}. Count from 0.")
    return collection[index]

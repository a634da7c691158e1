"""HCL's values and their conversions, the errors of evaluation, and the budget that limits it.

Numbers are Decimals, so that 0.1 * 30 is a whole number, as it is in Nomad.
"""

import re
from decimal import Decimal
from typing import TypeAlias

from scheduling.spec.limits import MAX_EXPRESSION_STEPS, MAX_NESTING
from scheduling.spec.text import quoted
from scheduling.spec.types import SpecError

_CHARACTERS_PER_STEP = 20

Value: TypeAlias = "bool | Decimal | str | list[Value] | dict[str, Value] | None"

_NUMBER = re.compile(
    r"[+-]?(?:[0-9]{1,40}(?:\.[0-9]{0,40})?|\.[0-9]{1,40})(?:[eE][+-]?[0-9]{1,3})?"
)
_LARGEST_EXPONENT = 27  # within Decimal's default precision
OUT_OF_RANGE = "a number is too large or too small. Keep within 1e-27 and 1e27."
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class ExpressionError(Exception):
    """An expression has no value. `try` and `can` recover from this."""

    line: int | None = None
    recoverable = True


class Unsupported(ExpressionError):
    """An expression that Nomad might evaluate, so `try` must not silently use its fallback."""

    recoverable = False


class TooMuchWork(Exception):
    """A limit was exceeded. `try` and `can` do not recover from this."""


def at_line(line: int, message: object) -> SpecError:
    return SpecError(f"line {line}: {message}")


class Budget:
    """Limits evaluation. Each value is charged its full size, which limits memory too."""

    def __init__(self) -> None:
        self._steps_left = MAX_EXPRESSION_STEPS

    def spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise TooMuchWork(
                f"the job's expressions need more than {MAX_EXPRESSION_STEPS:,} steps. "
                "Use smaller loops and values."
            )

    def spend_on_text(self, length: int) -> None:
        self.spend(1 + length // _CHARACTERS_PER_STEP)

    def spend_on(self, value: object, depth: int = 0) -> None:
        if depth > MAX_NESTING:
            raise TooMuchWork(f"a value is nested more than {MAX_NESTING} deep. Flatten it.")
        self.spend_on_text(len(value) if isinstance(value, str) else 0)
        if isinstance(value, dict):
            value = [*value, *value.values()]
        if isinstance(value, list):
            for item in value:
                self.spend_on(item, depth + 1)


class ValueSet(list["Value"]):
    """An HCL set, whose items are sorted and distinct. In a loop, each item is its own key."""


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
    """A hashable key that is equal only for equal HCL values. In Python, True == 1."""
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

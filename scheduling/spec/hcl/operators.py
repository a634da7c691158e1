"""HCL's unary and binary operators, by the names of python-hcl2's tokens."""

import operator
from collections.abc import Callable
from decimal import Decimal

from scheduling.spec.hcl.values import ExpressionError, Value, as_bool, as_number, bounded, identity

_LOGIC = {"DOUBLE_AMP": all, "DOUBLE_PIPE": any}
_ORDER: dict[str, Callable[[Decimal, Decimal], bool]] = {
    "LT": operator.lt,
    "LEQ": operator.le,
    "GT": operator.gt,
    "GEQ": operator.ge,
}
_ARITHMETIC: dict[str, Callable[[Decimal, Decimal], Decimal]] = {
    "PLUS": operator.add,
    "MINUS": operator.sub,
    "ASTERISK": operator.mul,
    "SLASH": operator.truediv,
    "PERCENT": operator.mod,
}


def unary(kind: str, operand: Value) -> Value:
    return not as_bool(operand) if kind == "NOT" else bounded(-as_number(operand))


def binary(kind: str, left: Value, right: Value) -> Value:
    if kind in ("DOUBLE_EQ", "NEQ"):
        return (identity(left) == identity(right)) == (kind == "DOUBLE_EQ")
    if kind in _LOGIC:
        return _LOGIC[kind]((as_bool(left), as_bool(right)))
    if kind in _ORDER:
        return _ORDER[kind](as_number(left), as_number(right))
    try:
        return bounded(_ARITHMETIC[kind](as_number(left), as_number(right)))
    except ArithmeticError:
        raise ExpressionError("this division has no result. Check the divisor.") from None

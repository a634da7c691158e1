"""Numbers in the spellings that Nomad reads, which are neither all nor only Python's."""

import math
import re

_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,19})")
_DECIMAL = re.compile(r"[+-]?[0-9._]+(e[+-]?[0-9_]+)?", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[+-]?0x(_?[0-9a-f]|\.(?!_))+p[+-]?[0-9]+", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[+-]?inf(inity)?|nan", re.IGNORECASE | re.ASCII)
_BOOLEANS = {
    **dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True),
    **dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False),
}


def parse_integer(text: str) -> int | None:
    """A decimal integer that fits 64 bits."""
    if not (match := _INTEGER.fullmatch(text)):
        return None
    value = int(match[1] + match[2])
    return value if -(2**63) <= value < 2**63 else None


def parse_float(text: str) -> float | None:
    if _NOT_FINITE.fullmatch(text):
        return float(text)
    try:
        if _HEXADECIMAL.fullmatch(text):
            return float.fromhex(text.replace("_", ""))
        if _DECIMAL.fullmatch(text) and math.isfinite(value := float(text)):
            return value
    except (ValueError, OverflowError):
        pass
    return None


def parse_boolean(text: str) -> bool | None:
    return _BOOLEANS.get(text)

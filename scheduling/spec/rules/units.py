"""Quantities such as `40 GiB`, held exactly so that 0.4 kW equals 400 W."""

from decimal import Decimal, InvalidOperation
from fractions import Fraction
from string import ascii_letters
from typing import NamedTuple

from scheduling.caching import cached
from scheduling.spec.rules.numbers import parse_float

# Far beyond any hardware. An exact 1e-999999999 would take minutes to build.
MAX_DIGITS = 100


class Quantity(NamedTuple):
    kind: str  # "size", "bandwidth", "frequency", "power", or empty for a bare number
    amount: Fraction  # in bytes, bytes a second, hertz or watts


_SIZES = {
    **{f"{prefix}iB": 1024**power for power, prefix in enumerate("KMGTPE", 1)},
    **{f"{prefix}B": 1000**power for power, prefix in enumerate("KMGTPE", 1)},
    "kB": 1000,
}
_SCALES: dict[str, dict[str, int] | dict[str, Fraction]] = {
    "size": _SIZES,
    "bandwidth": {f"{unit}/s": scale for unit, scale in _SIZES.items()},
    "frequency": {"MHz": 10**6, "GHz": 10**9},
    "power": {
        f"{prefix}W": Fraction(1000) ** power
        for power, prefix in enumerate(("m", "", "k", "M", "G"), -1)
    },
}
UNITS = {
    unit: Quantity(kind, Fraction(scale))
    for kind, scales in _SCALES.items()
    for unit, scale in scales.items()
}


def units_like(written: str, kind: str) -> list[str]:
    """Those of a kind that it may stand for, in another case or as Kubernetes has them: Gi."""
    spellings = (written.lower(), f"{written.lower()}b" if written[-1:] in ("i", "I") else "")
    alike = (unit for unit in UNITS if unit.lower() in spellings and UNITS[unit].kind == kind)
    by_scale: dict[Quantity, str] = {}
    for unit in alike:
        by_scale.setdefault(UNITS[unit], unit)
    return list(by_scale.values())


def split_unit(text: str) -> tuple[str, str]:
    """`40 GiB` as `40` and `GiB`, whether or not that unit exists."""
    number = text.rstrip(ascii_letters + "/")
    return number.strip(), text[len(number) :]


@cached(8)
def parse_quantity(text: str) -> Quantity | None:
    """A number with a known unit, or with none."""
    number, unit = split_unit(text)
    if unit not in UNITS:
        amount = _exact(text)
        return None if amount is None else Quantity("", amount)
    kind, scale = UNITS[unit]
    amount = _exact(number)
    return None if amount is None else Quantity(kind, amount * scale)


def _exact(number: str) -> Fraction | None:
    if len(number) > MAX_DIGITS or parse_float(number) is None:
        return None
    try:
        value = Decimal(number)
    except InvalidOperation:
        return None
    return Fraction(value) if value.is_finite() and abs(value.adjusted()) <= MAX_DIGITS else None

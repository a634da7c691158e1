"""Parses and compares a rule's values: numbers, quantities, versions, patterns and sets."""

import math
import re
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import lru_cache
from itertools import zip_longest
from string import ascii_letters
from typing import NamedTuple

import re2

from scheduling.caching import cached
from scheduling.spec.rules.language import COMPARISONS, VERSIONS

_INTEGER = re.compile(r"([+-]?)0*([0-9]{1,19})")
_DECIMAL = re.compile(r"[+-]?[0-9._]+(e[+-]?[0-9_]+)?", re.IGNORECASE)
_HEXADECIMAL = re.compile(r"[+-]?0x(_?[0-9a-f]|\.(?!_))+p[+-]?[0-9]+", re.IGNORECASE)
_NOT_FINITE = re.compile(r"[+-]?inf(inity)?|nan", re.IGNORECASE | re.ASCII)
_BOOLEANS = {
    **dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True),
    **dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False),
}

# This is far beyond any hardware. Without a limit, an exact 1e-999999999 would take minutes.
MAX_DIGITS = 100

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

MAX_VERSION_LENGTH = 256
MAX_BOUNDS = 100

_LABELS = r"[0-9A-Za-z~-]+(?:\.[0-9A-Za-z~-]+)*"
_VERSION = re.compile(
    rf"v?(?P<numbers>[0-9]+(?:\.[0-9]+)*)"
    rf"(?:(?:(?P<dash>-)|(?=[A-Za-z~-]))(?P<prerelease>{_LABELS}))?"
    rf"(?:\+{_LABELS})?"
)
_RELATION = re.compile(r"~>|[<>!]=|[<>=]|")
_SPACE = " \t\n\f\r"

MAX_PATTERN_LENGTH = 10_000
MAX_PATTERN_STEPS = 20_000  # RE2 instructions: a short pattern can repeat itself into many
MAX_PATTERN_MEMORY = 2 * 1024 * 1024

_WORD = re.compile(r"[^\W_]+")


def parse_integer(text: str) -> int | None:
    """Parses a decimal integer that fits in 64 bits."""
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


class Quantity(NamedTuple):
    kind: str  # "size", "bandwidth", "frequency", "power", or empty for a bare number
    amount: Fraction  # in bytes, bytes a second, hertz or watts


UNITS = {
    unit: Quantity(kind, Fraction(scale))
    for kind, scales in _SCALES.items()
    for unit, scale in scales.items()
}


def units_like(written: str, kind: str) -> list[str]:
    """The units of a kind that `written` may mean, ignoring case and allowing Kubernetes's Gi."""
    spellings = (written.lower(), f"{written.lower()}b" if written[-1:] in ("i", "I") else "")
    alike = (unit for unit in UNITS if unit.lower() in spellings and UNITS[unit].kind == kind)
    by_scale: dict[Quantity, str] = {}
    for unit in alike:
        by_scale.setdefault(UNITS[unit], unit)
    return list(by_scale.values())


def split_unit(text: str) -> tuple[str, str]:
    """Splits `40 GiB` into `40` and `GiB`, whether or not that unit exists."""
    number = text.rstrip(ascii_letters + "/")
    return number.strip(), text[len(number) :]


@cached(8)
def parse_quantity(text: str) -> Quantity | None:
    """Parses a number that has a known unit or no unit."""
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


class Version(NamedTuple):
    numbers: tuple[int, ...]  # as many as were written
    prerelease: tuple[str, ...]

    @property
    def release(self) -> tuple[int, ...]:
        """The numbers, padded with zeros to at least major, minor and patch."""
        return self.numbers + (0,) * (3 - len(self.numbers))


class Bound(NamedTuple):
    relation: str
    version: Version


@cached(8)
def parse_version(text: str, *, needs_dash: bool = False) -> Version | None:
    """Semantic versions need the dash of `1.2-rc1`; other versions may be written `1.2rc1`."""
    match = _VERSION.fullmatch(text) if len(text) <= MAX_VERSION_LENGTH else None
    if not match or (needs_dash and match["prerelease"] and not match["dash"]):
        return None
    numbers = tuple(map(int, match["numbers"].split(".")))
    if max(numbers) >= 2**63:
        return None
    return Version(numbers, tuple(match["prerelease"].split(".")) if match["prerelease"] else ())


@cached(8)
def parse_range(text: str, operator: str) -> tuple[Bound, ...] | None:
    """Parses text such as `>= 12.0, < 13` into bounds that must all hold."""
    if text.count(",") >= MAX_BOUNDS:
        return None
    bounds = []
    for part in (part.strip(_SPACE) for part in text.split(",")):
        written = _RELATION.sub("", part, count=1)
        relation = part.removesuffix(written) or "="
        version = parse_version(written.lstrip(_SPACE), needs_dash=operator == "semver")
        if version is None or (relation == "~>" and operator == "semver"):
            return None
        bounds.append(Bound(relation, version))
    return tuple(bounds)


def _in_range(text: str, operator: str, range_text: str) -> bool:
    version, bounds = parse_version(text), parse_range(range_text, operator)
    if version is None or bounds is None:
        return False
    if operator == "version" and not all(_is_comparable(version, bound) for bound in bounds):
        return False
    return all(_meets(version, bound) for bound in bounds)


def compare_versions(left: Version, right: Version) -> int:
    """Returns <0, 0 or >0. Version 11 equals 11.0, and a pre-release precedes its release."""
    for ours, theirs in zip_longest(left.numbers, right.numbers, fillvalue=0):
        if ours != theirs:
            return ours - theirs
    if len(left.release) != len(right.release):
        return 0  # Nomad reads no pre-release when it compares 1.2.3 with 1.2.3.0
    if not (left.prerelease and right.prerelease):
        return bool(right.prerelease) - bool(left.prerelease)
    for labels in zip_longest(left.prerelease, right.prerelease, fillvalue=""):
        if labels[0] != labels[1]:
            return -1 if _precedes(*labels) else 1
    return 0


def _precedes(label: str, other: str) -> bool:
    """Nomad's order of unequal pre-release labels: rc.1 < rc.beta, but also rc.beta < rc < rc.1."""
    number, other_number = parse_integer(label), parse_integer(other)
    if not label:
        return other_number is not None
    if not other:
        return number is None
    if number is None:
        return other_number is None and label < other
    return other_number is None or number <= other_number


def _is_comparable(version: Version, bound: Bound) -> bool:
    """The `version` operator orders a pre-release only against another of the same release."""
    if bound.relation in ("=", "!="):
        return True
    if version.prerelease:
        return bool(bound.version.prerelease) and version.release == bound.version.release
    return not (bound.relation == "~>" and bound.version.prerelease)


def _meets(version: Version, bound: Bound) -> bool:
    order = compare_versions(version, bound.version)
    if bound.relation != "~>":
        return COMPARISONS[bound.relation](order, 0)
    fixed = bound.version.numbers[:-1]  # only the last number that was written may grow
    long_enough = len(version.release) >= len(bound.version.release)
    return order >= 0 and long_enough and version.release[: len(fixed)] == fixed


class PatternError(ValueError):
    """The message completes "the regular expression is refused: ..."."""


def check_pattern(pattern: str) -> None:
    if isinstance(problem := _compiled(pattern), str):
        raise PatternError(problem)


def _pattern_matches(pattern: str, text: str) -> bool:
    """An invalid pattern, which can come from a node's own attributes, matches nothing."""
    search = _compiled(pattern)
    return not isinstance(search, str) and search(_utf8(text)) is not None


@lru_cache(maxsize=128)
def _compiled(pattern: str) -> Callable[[bytes], object] | str:
    """The pattern's search function, or what is wrong with it. Failures are cached too."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        return f"it is longer than {MAX_PATTERN_LENGTH:,} characters"
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.max_mem = MAX_PATTERN_MEMORY
    try:
        compiled = re2.compile(_utf8(pattern), options)
    except re2.error as error:
        return str(error.args[0].decode(errors="replace"))
    if compiled.programsize > MAX_PATTERN_STEPS:
        return f"it is too large, at over {MAX_PATTERN_STEPS:,} steps once its repeats are expanded"
    search: Callable[[bytes], object] = compiled.search
    return search


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


@cached(8)
def items_of(text: str) -> frozenset[str]:
    return frozenset(item.strip() for item in text.split(","))


@cached(8)
def words_of(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


def text_satisfies(left: str, operator: str, right: str) -> bool:
    if operator in VERSIONS:
        return _in_range(left, operator, right)
    match operator:
        case "regexp":
            return _pattern_matches(right, left)
        case "set_contains" | "set_contains_all":
            return items_of(right) <= items_of(left)
        case "set_contains_any":
            return not items_of(right).isdisjoint(items_of(left))
        case "has_words":
            return words_of(right) <= words_of(left)
    raise ValueError(f"{operator!r} does not compare two values")

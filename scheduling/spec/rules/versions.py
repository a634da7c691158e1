"""Versions, and the ranges of the `version` and `semver` operators."""

import re
from itertools import zip_longest
from typing import NamedTuple

from scheduling.caching import cached
from scheduling.spec.rules.numbers import parse_integer
from scheduling.spec.rules.operators import COMPARISONS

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


class Version(NamedTuple):
    numbers: tuple[int, ...]  # as many as were written
    prerelease: tuple[str, ...]

    @property
    def release(self) -> tuple[int, ...]:
        """At least major, minor and patch."""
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
    """Bounds that must all hold, from text such as `>= 12.0, < 13`."""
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


def in_range(text: str, operator: str, range_text: str) -> bool:
    version, bounds = parse_version(text), parse_range(range_text, operator)
    if version is None or bounds is None:
        return False
    if operator == "version" and not all(_is_comparable(version, bound) for bound in bounds):
        return False
    return all(_meets(version, bound) for bound in bounds)


def compare_versions(left: Version, right: Version) -> int:
    """Negative, zero or positive. 11 equals 11.0, and a pre-release precedes its release."""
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
    """`version` orders a pre-release only against another of the same release."""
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

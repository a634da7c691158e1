"""Small pieces of English."""

from collections.abc import Sequence

MAX_QUOTED = 160


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], conjunction: str = "and", limit: int = 4) -> str:
    shown = [clipped(item) for item in items[:limit]]
    if len(items) > limit:
        shown.append(f"{len(items) - limit:,} more")
    return f" {conjunction} ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def clipped(text: str, limit: int = MAX_QUOTED) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def size(mib: int, beside: int | None = None) -> str:
    """In GiB, unless it is small or would then look the same as what it stands `beside`."""
    if mib < 1024 or (beside not in (None, mib) and _gib(mib) == _gib(beside or 0)):
        return f"{mib} MiB"
    return f"{_gib(mib)} GiB"


def _gib(mib: int) -> str:
    return f"{mib / 1024:.1f}".removesuffix(".0")

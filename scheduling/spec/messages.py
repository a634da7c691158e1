"""Pieces of the messages that refuse a job."""

from collections.abc import Iterable
from difflib import get_close_matches

_SHOWN_LENGTH = 60
_MOST_CANDIDATES = 200  # comparing is slow, and a job chooses its variables' names


def quoted(text: str) -> str:
    """A user's text, made short and safe to print."""
    short = text if len(text) <= _SHOWN_LENGTH else text[:_SHOWN_LENGTH] + "..."
    return '"' + "".join(c if c.isprintable() else ascii(c)[1:-1] for c in short) + '"'


def suggestion(name: str, valid: Iterable[str]) -> str:
    """The nearest valid name, or else all of them."""
    short = (each for each in valid if len(each) <= _SHOWN_LENGTH)
    by_lower_case = {each.lower(): each for each in sorted(short)[:_MOST_CANDIDATES]}
    if not by_lower_case:
        return "Remove it."
    if near := get_close_matches(name[:_SHOWN_LENGTH].lower(), by_lower_case, n=1):
        return f"Did you mean {quoted(by_lower_case[near[0]])}?"
    return f"Use one of: {', '.join(list(by_lower_case.values())[:40])}."

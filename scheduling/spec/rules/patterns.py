"""Regular expressions. RE2 takes time in proportion to the text and the pattern's size."""

from collections.abc import Callable
from functools import lru_cache

import re2

MAX_PATTERN_LENGTH = 10_000
MAX_PATTERN_STEPS = 20_000  # RE2 instructions: a short pattern can repeat itself into many
MAX_PATTERN_MEMORY = 2 * 1024 * 1024


class PatternError(ValueError):
    """The message completes "the regular expression is refused: ..."."""


def check_pattern(pattern: str) -> None:
    if isinstance(problem := _compiled(pattern), str):
        raise PatternError(problem)


def pattern_matches(pattern: str, text: str) -> bool:
    """A pattern read from a node's own attributes was never checked: a bad one matches nothing."""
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

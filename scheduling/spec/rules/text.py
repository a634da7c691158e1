"""The operators that read both sides as text, for nodes and GPUs alike."""

import re

from scheduling.caching import cached
from scheduling.spec.rules.operators import VERSIONS
from scheduling.spec.rules.patterns import pattern_matches
from scheduling.spec.rules.versions import in_range

_WORD = re.compile(r"[^\W_]+")


@cached(8)
def items_of(text: str) -> frozenset[str]:
    return frozenset(item.strip() for item in text.split(","))


@cached(8)
def words_of(text: str) -> frozenset[str]:
    return frozenset(_WORD.findall(text.casefold()))


def text_satisfies(left: str, operator: str, right: str) -> bool:
    if operator in VERSIONS:
        return in_range(left, operator, right)
    match operator:
        case "regexp":
            return pattern_matches(right, left)
        case "set_contains" | "set_contains_all":
            return items_of(right) <= items_of(left)
        case "set_contains_any":
            return not items_of(right).isdisjoint(items_of(left))
        case "has_words":
            return words_of(right) <= words_of(left)
    raise ValueError(f"{operator!r} does not compare two values")

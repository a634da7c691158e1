"""Counts the nodes that each rule removes."""

from collections.abc import Callable, Sequence

from msgspec import Struct

from scheduling.engine.bitsets import without
from scheduling.engine.reasons.wording import clipped

SEARCH_LIMIT = "the search limit"


class Removal(Struct, frozen=True):
    rule: str  # completes "ruled out by ..."
    nodes: int
    # Sentences on how near those nodes came. Asked for only if they will be shown.
    details: Callable[[int], Sequence[str]] | None = None


class Sieve:
    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self.removals: list[Removal] = []

    def keep(
        self, rule: str, nodes: int, details: Callable[[int], Sequence[str]] | None = None
    ) -> None:
        self.remove(rule, without(self.nodes, nodes), details)

    def remove(
        self, rule: str, nodes: int, details: Callable[[int], Sequence[str]] | None = None
    ) -> None:
        if nodes := nodes & self.nodes:
            self.nodes ^= nodes
            self.removals.append(Removal(clipped(rule), nodes, details))

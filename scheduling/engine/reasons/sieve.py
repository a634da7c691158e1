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
        self._removals: dict[str, Removal] = {}

    @property
    def removals(self) -> list[Removal]:
        return list(self._removals.values())

    def keep(
        self, rule: str, nodes: int, details: Callable[[int], Sequence[str]] | None = None
    ) -> None:
        self.remove(rule, without(self.nodes, nodes), details)

    def remove(
        self, rule: str, nodes: int, details: Callable[[int], Sequence[str]] | None = None
    ) -> None:
        if nodes := nodes & self.nodes:
            self.nodes ^= nodes
            first = self._removals.get(rule) or Removal(clipped(rule), 0, details)
            self._removals[rule] = Removal(first.rule, first.nodes | nodes, first.details)

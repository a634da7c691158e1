"""Counts the nodes that each rule removes."""

from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine.bitsets import without
from scheduling.engine.reasons.wording import clipped

SEARCH_LIMIT = "the search limit"

# Each is given the nodes removed, and is called only if it will be shown.
NearMiss = Callable[[int], str]  # how near they came, with no full stop; it may say nothing
Notes = Callable[[int], Sequence[str]]  # sentences that are true whatever other nodes have


class Removal(Struct, frozen=True):
    rule: str  # completes "ruled out by ..."
    nodes: int
    miss: NearMiss | None = None
    notes: Notes | None = None


class Sieve:
    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self._removals: dict[str, Removal] = {}

    @property
    def removals(self) -> list[Removal]:
        return list(self._removals.values())

    def keep(
        self, rule: str, nodes: int, miss: NearMiss | None = None, notes: Notes | None = None
    ) -> None:
        self.remove(rule, without(self.nodes, nodes), miss, notes)

    def remove(
        self, rule: str, nodes: int, miss: NearMiss | None = None, notes: Notes | None = None
    ) -> None:
        if nodes := nodes & self.nodes:
            self.nodes ^= nodes
            latest = Removal(clipped(rule), nodes, miss, notes)
            if earlier := self._removals.pop(rule, None):
                # A later device block has the same rule, and the miss would not cover both.
                latest = replace(latest, nodes=earlier.nodes | nodes, miss=None)
            self._removals[rule] = latest

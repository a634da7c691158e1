"""Spread: the regret of one more instance grows with each that shares its attribute value."""

from collections import Counter
from collections.abc import Iterator

from scheduling.engine.bitsets import union, without
from scheduling.engine.fleet import Fleet
from scheduling.engine.regret import PER_WEIGHT
from scheduling.spec.types import Spread

OTHERS = "*"
# A value with no share ranks as one that has twice its share.
UNWANTED = 2


class Spreader:
    def __init__(self, fleet: Fleet, spread: Spread, count: int) -> None:
        self._column = fleet.attributes.columns[spread.attribute]
        self._weight = abs(spread.weight) * PER_WEIGHT
        self._count = count
        self._percents = dict(spread.targets)
        if self._percents:
            self._percents.setdefault(OTHERS, max(0, 100 - sum(self._percents.values())))
            listed = (value for value in (None, *self._percents) if value != OTHERS)
            listing = union(self._column.nodes.get(value, 0) for value in listed)
            self._others = without(fleet.roster.everyone, listing)
        self._instances: Counter[str | None] = Counter()
        self._charged: dict[str | None, int] = {}  # of the values counted since the last call

    def first_regrets(self) -> Iterator[tuple[int, int]]:
        """Nodes, and their regret before there is any instance."""
        yield self._nodes(None), self._regret(None)
        for value in self._percents:
            if nodes := self._nodes(value):
                yield nodes, self._regret(value)

    def count(self, slot: int) -> int:
        """One more instance is on this node. Returns the nodes that it makes less attractive."""
        value = self._column.values[slot]
        if self._percents and value is not None and value not in self._percents:
            value = OTHERS
        before = self._regret(value)
        self._instances[value] += 1
        self._charged.setdefault(value, before)
        return self._nodes(value) if self._regret(value) > before else 0

    def further_regrets(self) -> Iterator[tuple[int, int]]:
        """What the instances counted since the last call add."""
        by_amount: dict[int, int] = {}
        for value, charged in self._charged.items():
            amount = self._regret(value) - charged
            by_amount[amount] = by_amount.get(amount, 0) | self._nodes(value)
        self._charged.clear()
        return ((nodes, amount) for amount, nodes in by_amount.items())

    def _nodes(self, value: str | None) -> int:
        if self._percents and value == OTHERS:
            return self._others
        return self._column.nodes.get(value, 0)

    def _regret(self, value: str | None) -> int:
        """Of the next instance. With targets, the whole weight is reached with the full share."""
        instances = self._instances.get(value, 0)
        if not self._percents:
            return self._weight * (self._count + 1 if value is None else instances)
        share = 0 if value is None else self._percents[value] * self._count
        if share <= 0:
            return UNWANTED * self._weight
        # Half an instance more rounds shares to the nearest. Dividing last keeps ties exact.
        return (2 * instances + 1) * 50 * self._weight // share

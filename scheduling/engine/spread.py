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
        self._added: Counter[str | None] = Counter()

    def first_regrets(self) -> Iterator[tuple[int, int]]:
        """Nodes, and their regret before there is any instance."""
        unset = self._column.nodes.get(None, 0)
        yield unset, self._weight * (UNWANTED if self._percents else self._count + 1)
        for value in self._percents:
            if nodes := self._nodes(value):
                # Starting half a step in rounds shares to the nearest instance, not down.
                step = self._step(value)
                yield nodes, step // 2 if step else UNWANTED * self._weight

    def count(self, slot: int) -> int:
        """One more instance is on this node. Returns the nodes that it makes less attractive."""
        value = self._column.values[slot]
        if self._percents and value is not None and value not in self._percents:
            value = OTHERS
        self._added[value] += 1
        return self._nodes(value) if self._step(value) else 0

    def further_regrets(self) -> Iterator[tuple[int, int]]:
        """What the instances counted since the last call add."""
        by_amount: dict[int, int] = {}
        for value, instances in self._added.items():
            amount = instances * self._step(value)
            by_amount[amount] = by_amount.get(amount, 0) | self._nodes(value)
        self._added.clear()
        return ((nodes, amount) for amount, nodes in by_amount.items())

    def _nodes(self, value: str | None) -> int:
        if self._percents and value == OTHERS:
            return self._others
        return self._column.nodes.get(value, 0)

    def _step(self, value: str | None) -> int:
        """The whole weight for an even spread; else the weight is reached with the full share."""
        if value is None:
            return 0
        if not self._percents:
            return self._weight
        share = self._percents[value] * self._count
        return max(1, 100 * self._weight // share) if share > 0 else 0

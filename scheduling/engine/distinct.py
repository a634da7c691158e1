"""distinct_hosts and distinct_property: the nodes that a job's own instances rule out."""

from collections import Counter
from collections.abc import Iterable

from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Distinct


class Limit:
    def __init__(self, fleet: Fleet, rule: Distinct, slots: Iterable[int]) -> None:
        self.rule = rule
        self._column = fleet.attributes.columns[rule.attribute] if rule.attribute else None
        self._used: Counter[str | None] = Counter()
        self.barred = 0 if rule.limit > 0 else fleet.roster.everyone
        for slot in slots:
            self.count(slot)

    def count(self, slot: int) -> None:
        """One more instance is on this node."""
        if self._column is None:
            self.barred |= 1 << slot
            return
        value = self._column.values[slot]
        self._used[value] += 1
        if self._used[value] == self.rule.limit:
            self.barred |= self._column.nodes[value]

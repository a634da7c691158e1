"""distinct_hosts and distinct_property: the nodes that a job's own instances rule out."""

from collections import Counter
from collections.abc import Iterable

from scheduling.engine.bitsets import without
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

    def room(self, nodes: int) -> int:
        """How many more instances it allows on these nodes."""
        nodes = without(nodes, self.barred)
        if self._column is None:
            return nodes.bit_count()
        values = (value for value, alike in self._column.nodes.items() if alike & nodes)
        return sum(self.rule.limit - self._used.get(value, 0) for value in values)

    def count(self, slot: int) -> None:
        """One more instance is on this node."""
        if self._column is None:
            self.barred |= 1 << slot
            return
        value = self._column.values[slot]
        self._used[value] += 1
        if self._used[value] == self.rule.limit:
            self.barred |= self._column.nodes[value]

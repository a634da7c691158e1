"""Which nodes are best for a group's next instance."""

from collections.abc import Iterable, Iterator

from scheduling.engine.bitsets import Gauge, bitset, union, without
from scheduling.engine.distinct import Limit
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.node_tests import MeetsRule
from scheduling.engine.ranking import Ranking
from scheduling.engine.regret import regret_of
from scheduling.engine.spread import Spreader


class Standings:
    def __init__(self, fleet: Fleet, need: Need, nodes: int) -> None:
        self.regret = Gauge()
        self._by_name = fleet.roster.by_name
        self._siblings = Gauge()
        self.limits = [Limit(fleet, rule) for rule in need.distinct]
        self._spreaders = [Spreader(fleet, spread, need.group.count) for spread in need.spreads]
        self._shared = bool(need.spreads) or any(rule.attribute for rule in need.distinct)
        for affinity in need.affinities:
            matching = fleet.attributes.passing(MeetsRule(affinity.rule), nodes)
            self.regret.add(matching, regret_of(affinity, True))
            self.regret.add(nodes ^ matching, regret_of(affinity, False))
        for spreader in self._spreaders:
            for alike, regret in spreader.first_regrets():
                self.regret.add(alike, regret)

    @property
    def barred(self) -> int:
        return union(limit.barred for limit in self.limits)

    def count_other_groups(self, slots: Iterable[int]) -> None:
        if limits := [limit for limit in self.limits if limit.rule.whole_job]:
            for slot in slots:
                for limit in limits:
                    limit.count(slot)

    def count(self, slot: int) -> int:
        """One more instance is on this node. Returns the others that lose their standing by it."""
        self._siblings.add(1 << slot, 1)
        losers = 0
        for spreader in self._spreaders:
            losers |= spreader.count(slot)
        for limit in self.limits:
            limit.count(slot)
            losers |= limit.barred
        return losers

    def take_best(self, ranking: Ranking) -> Iterator[int]:
        """Counts an instance on each of the nodes that tie for first place, by name.

        An instance only ever lowers standings, so the rest of a tie need not be ranked again.
        """
        best = self._best(ranking)
        if not self._shared:
            for slot in self._by_name.walk(best):
                self.count(slot)
                yield slot
            return
        while best:
            slot = next(self._by_name.walk(best))
            best = without(best, self.count(slot) | bitset([slot]))
            yield slot

    def _best(self, ranking: Ranking) -> int:
        for spreader in self._spreaders:
            for alike, regret in spreader.further_regrets():
                self.regret.add(alike, regret)
        nodes = self._least_regret(ranking, without(ranking.served, self.barred))
        return nodes and ranking.fits.lowest(self._siblings.lowest(nodes)[1])

    def _least_regret(self, ranking: Ranking, nodes: int) -> int:
        by_total: dict[int, int] = {}
        for of_cards, tier in ranking.regrets:
            if tier := tier & nodes:
                of_node, lowest = self.regret.lowest(tier)
                by_total[of_cards + of_node] = by_total.get(of_cards + of_node, 0) | lowest
        return by_total[min(by_total)] if by_total else 0

"""Which nodes are best for a group's next instance."""

from collections.abc import Iterator

from scheduling.engine import allowance
from scheduling.engine.bitsets import Gauge, union, without
from scheduling.engine.draft import Draft
from scheduling.engine.needs import Need
from scheduling.engine.node_tests import MeetsRule
from scheduling.engine.ranking import Ranking
from scheduling.engine.regret import regret_of
from scheduling.engine.spread import Spreader


class Standings:
    def __init__(self, draft: Draft, need: Need, nodes: int) -> None:
        fleet = draft.fleet
        self.regret = Gauge()
        self._by_name = fleet.roster.by_name
        self._siblings = Gauge()
        self._limits = draft.limits(need)
        self._spreaders = [Spreader(fleet, spread, need.group.count) for spread in need.spreads]
        self._affects_others = bool(need.spreads) or any(rule.attribute for rule in need.distinct)
        for affinity in need.affinities:
            matching = fleet.attributes.passing(MeetsRule(affinity.rule), nodes)
            self.regret.add(matching, regret_of(affinity, True))
            self.regret.add(nodes ^ matching, regret_of(affinity, False))
        for spreader in self._spreaders:
            for alike, regret in spreader.first_regrets():
                self.regret.add(alike, regret)
        for slot in draft.slots_of(need):
            allowance.check()
            self._count_preferences(slot)

    @property
    def barred(self) -> int:
        return union(limit.barred for limit in self._limits)

    def count(self, slot: int) -> int:
        """One more instance is on this node. Returns the others that lose their standing by it."""
        losers = self._count_preferences(slot)
        for limit in self._limits:
            limit.count(slot)
            losers |= limit.barred
        return losers

    def take_best(self, ranking: Ranking) -> Iterator[int]:
        """Counts an instance on each of the nodes that tie for first place, by name.

        An instance only ever lowers standings, so the rest of a tie need not be ranked again.
        """
        best = self._best(ranking)
        if not self._affects_others:
            for slot in self._by_name.walk(best):
                self.count(slot)
                yield slot
            return
        while best:
            slot = next(self._by_name.walk(best))
            best = without(best, self.count(slot) | 1 << slot)
            yield slot

    def take_tightest(self, ranking: Ranking, begun: int) -> Iterator[int]:
        """Counts one instance, whatever the preferences: on a `begun` node if one has room."""
        nodes = without(ranking.served, self.barred)
        if tightest := ranking.fits.lowest(nodes & begun or nodes):
            slot = next(self._by_name.walk(tightest))
            self.count(slot)
            yield slot

    def _count_preferences(self, slot: int) -> int:
        self._siblings.add(1 << slot, 1)
        losers = 0
        for spreader in self._spreaders:
            losers |= spreader.count(slot)
        return losers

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

"""How well the cards of each node serve one need, remembered until the node changes."""

from scheduling.engine.bitsets import Tiers, bitset, members, without
from scheduling.engine.cards.blocks import GpuNeed
from scheduling.engine.cards.choice import Choice, Miss, choose
from scheduling.engine.cards.menu import Menu, own_menu, plain_menu
from scheduling.engine.snapshot.machine import Machine
from scheduling.engine.snapshot.memory import Recent
from scheduling.engine.snapshot.roster import Roster
from scheduling.engine.snapshot.view import Cards, View

REMEMBERED_NEEDS = 512


class Ranking:
    def __init__(self) -> None:
        self.known = 0
        self.served = 0
        self.undecided = 0
        self.regrets: Tiers[int] = Tiers()
        self.fits: Tiers[tuple[int, ...]] = Tiers()

    def within(self, nodes: int) -> "Ranking":
        part = Ranking()
        part.known, part.served = self.known & nodes, self.served & nodes
        part.undecided = self.undecided & nodes
        part.regrets, part.fits = self.regrets.copy(), self.fits.copy()
        return part

    def file(self, nodes: int, choice: Choice | Miss) -> None:
        self.known |= nodes
        if choice is Miss.UNDECIDED:
            self.undecided |= nodes
        elif choice is not Miss.IMPOSSIBLE:
            self.served |= nodes
            self.regrets.put(choice.regret, nodes)
            self.fits.put(choice.fit, nodes)

    def forget(self, nodes: int) -> None:
        self.known = without(self.known, nodes)
        self.served &= self.known
        self.undecided &= self.known
        self.regrets.drop(nodes)
        self.fits.drop(nodes)


class _Remembered:
    def __init__(self, revision: int) -> None:
        self.revision = revision
        self.ranking = Ranking()


class Rankings:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._remembered: Recent[tuple[View, GpuNeed], _Remembered] = Recent(
            REMEMBERED_NEEDS, lambda key: _Remembered(key[0].journal.revision)
        )

    def rank(self, view: View, need: GpuNeed, nodes: int) -> Ranking:
        """The caller's own copy. Its tiers may list nodes beyond those that it says are served."""
        # Pinned jobs concern few nodes and rarely repeat, so they would only evict the others.
        ranking = Ranking() if need.allow_lists else self._caught_up(view, need)
        if unknown := without(nodes, ranking.known):
            apart = self.singled_out(need, unknown)
            for slot in members(apart):
                menu = own_menu(need, self._roster.machines[slot])
                ranking.file(1 << slot, choose_from(menu, view.rooms[slot].cards))
            for cards, alike in view.look_alikes(unknown ^ apart):
                ranking.file(alike, choose_from(plain_menu(need, cards.layout), cards))
        return ranking.within(nodes)

    def singled_out(self, need: GpuNeed, nodes: int) -> int:
        if need.singled_out is None:
            return nodes
        return nodes & bitset(self._roster.listing(need.singled_out)) if need.singled_out else 0

    def _caught_up(self, view: View, need: GpuNeed) -> Ranking:
        remembered = self._remembered[view, need]
        if remembered.revision != view.journal.revision:
            remembered.ranking.forget(view.journal.changed_since(remembered.revision))
            remembered.revision = view.journal.revision
        return remembered.ranking


def menu_of(need: GpuNeed, machine: Machine) -> Menu:
    named = need.singled_out
    if named is None or (named and machine.positions(named)):
        return own_menu(need, machine)
    return plain_menu(need, machine.layout)


def choose_from(menu: Menu, cards: Cards) -> Choice | Miss:
    return choose(menu, cards.free, cards.busy)

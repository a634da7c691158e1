"""How well the cards of each node serve one need, remembered until the node changes."""

from scheduling.caching import ENTRY, MIB
from scheduling.engine import allowance
from scheduling.engine.bitsets import Tiers, bitset, members, without
from scheduling.engine.capacity import Cards, View
from scheduling.engine.card_choice import Choice, Miss, Offer, choose, own_offer, plain_offer
from scheduling.engine.device_blocks import GpuNeed, anonymous
from scheduling.engine.machine import Machine
from scheduling.engine.memo import Recent
from scheduling.engine.needs import Need
from scheduling.engine.roster import Roster

REMEMBERED_NEEDS = 64 * MIB
SETS_IN_A_RANKING = 16  # about, counting its tiers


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
            REMEMBERED_NEEDS,
            lambda key: _Remembered(key[0].journal.revision),
            lambda key: 4 * ENTRY + key[1].size + SETS_IN_A_RANKING * roster.size_of_a_set,
        )

    def rank(self, view: View, need: Need, nodes: int) -> Ranking:
        """The caller's own copy. Its tiers may list nodes beyond those that it says are served."""
        allowance.check()
        gpus = need.gpus
        apart = self.singled_out(gpus, nodes)
        examined = self._within_budget(view, nodes, apart, need.budget.solutions)
        if gpus.singled_out is None:
            ranking = self._remembering(view, gpus, examined)
        else:
            # Named GPUs concern few nodes and rarely come again, so those are not remembered.
            plain = without(examined, apart)
            ranking = self._remembering(view, anonymous(gpus), plain) if plain else Ranking()
            self._solve_each(ranking, view, gpus, examined & apart)
        ranking.file(nodes ^ examined, Miss.UNDECIDED)
        return ranking

    def singled_out(self, need: GpuNeed, nodes: int) -> int:
        if need.singled_out is None:
            return nodes
        return nodes & bitset(self._roster.listing(need.singled_out)) if need.singled_out else 0

    def _within_budget(self, view: View, nodes: int, apart: int, most: int) -> int:
        if view.variety + apart.bit_count() <= most:
            return nodes
        left = nodes
        for _ in range(most):
            if (slot := next(self._roster.by_name.walk(left), None)) is None:
                break
            alike = 1 << slot if apart >> slot & 1 else without(view.alike(slot), apart)
            left = without(left, alike)
        return nodes ^ left

    def _remembering(self, view: View, need: GpuNeed, nodes: int) -> Ranking:
        ranking = self._caught_up(view, need)
        unknown = without(nodes, ranking.known)
        if need.singled_out is None:
            self._solve_each(ranking, view, need, unknown)
        else:
            for cards, alike in view.look_alikes(unknown):
                ranking.file(alike, choose_from(plain_offer(need, cards.layout), cards))
        return ranking.within(nodes)

    def _solve_each(self, ranking: Ranking, view: View, need: GpuNeed, nodes: int) -> None:
        if nodes:
            ranking.forget(nodes)
        for slot in members(nodes):
            offer = own_offer(need, self._roster.machines[slot])
            ranking.file(1 << slot, choose_from(offer, view.rooms[slot].cards))

    def _caught_up(self, view: View, need: GpuNeed) -> Ranking:
        remembered = self._remembered[view, need]
        if remembered.revision != view.journal.revision:
            remembered.ranking.forget(view.journal.changed_since(remembered.revision))
            remembered.revision = view.journal.revision
        return remembered.ranking


def offer_of(need: GpuNeed, machine: Machine) -> Offer:
    named = need.singled_out
    if named is None or (named and machine.positions(named)):
        return own_offer(need, machine)
    return plain_offer(need, machine.layout)


def choose_from(offer: Offer, cards: Cards) -> Choice | Miss:
    allowance.check()
    return choose(offer, cards.free, cards.busy)

"""A plan in the making: the instances picked so far, laid over a view that stays untouched."""

from collections.abc import Sequence

from msgspec import Struct

from scheduling.engine.bitsets import bitset, union
from scheduling.engine.cards.choice import Choice, Miss
from scheduling.engine.cards.menu import Menu
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.ranking import choose_from, menu_of
from scheduling.engine.snapshot.holdings import NOTHING, Usage
from scheduling.engine.snapshot.view import Cards, Room, View
from scheduling.engine.types import Placement


class Pick(Struct):
    need: Need
    instance: int
    slot: int
    cards: Sequence[int]  # of each block


class Draft:
    def __init__(self, fleet: Fleet, view: View) -> None:
        self.fleet = fleet
        self.view = view
        self.picks: list[Pick] = []
        self.rooms: dict[int, Room] = {}  # where they differ from the view's
        self.undecided = False  # a search was given up, so more might have fitted
        self.rearrangements = 0

    @property
    def changed(self) -> int:
        return bitset(self.rooms)

    def room(self, slot: int) -> Room:
        return self.rooms.get(slot) or self.view.rooms[slot]

    def keep(self, placements: Sequence[Placement]) -> None:
        """Leaves these where they are, in a view that knows of no holders."""
        usage = Usage(placements)
        for slot in self.fleet.slots_of(usage) & self.view.rooms.keys():
            machine = self.fleet.roster.machines[slot]
            amounts = usage.amounts.get(machine.name, NOTHING)
            self.rooms[slot] = self.room(slot).less(machine.positions(usage.uuids), *amounts)

    def choice(self, need: Need, slot: int) -> Choice | Miss:
        menu = menu_of(need.gpus, self.fleet.roster.machines[slot])
        return choose_from(menu, self.room(slot).cards)

    def add(self, need: Need, instance: int, slot: int, cards: Sequence[int]) -> None:
        self.picks.append(Pick(need, instance, slot, cards))
        amounts = need.cpu_mhz, need.memory_mib, need.disk_mib
        self.rooms[slot] = self.room(slot).less(union(cards), *amounts)

    def make_way(self, need: Need, slot: int) -> Sequence[int] | None:
        """Deals the cards of the picks on a node again, to find some for one more instance."""
        self.rearrangements += 1
        machine, room = self.fleet.roster.machines[slot], self.room(slot)
        picks = [pick for pick in self.picks if pick.slot == slot]
        needs = [*(pick.need for pick in picks), need]
        courses = [course for each in needs for course in menu_of(each.gpus, machine).courses]
        free = room.cards.free | union(union(pick.cards) for pick in picks)
        cards = Cards(machine.layout, free, self.view.rooms[slot].cards.busy & free)
        choice = choose_from(Menu(machine.layout.topology, tuple(courses)), cards)
        if isinstance(choice, Miss):
            self.undecided |= choice is Miss.UNDECIDED
            return None
        dealt = iter(choice.cards)
        for pick in picks:
            pick.cards = [next(dealt) for _ in pick.cards]
        whole = Room(cards, room.cpu_mhz, room.memory_mib, room.disk_mib)
        self.rooms[slot] = whole.less(union(union(pick.cards) for pick in picks), *NOTHING)
        return list(dealt)

    def placement(self, pick: Pick) -> Placement:
        need, machine = pick.need, self.fleet.roster.machines[pick.slot]
        gpus, first = {}, 0
        for task in need.group.tasks:
            last = first + len(task.devices)
            gpus[task.name] = tuple(map(machine.uuids, pick.cards[first:last]))
            first = last
        amounts = need.cpu_mhz, need.memory_mib, need.disk_mib
        return Placement(need.group.name, pick.instance, machine.name, gpus, *amounts)

"""The snapshot that the engine reads: nodes, holds and bookings, updated in place."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from scheduling.caching import MIB, size_of
from scheduling.engine.capacity import NOTHING, Cards, Claim, Holdings, Room, View, claim_of
from scheduling.engine.card_fit import Rankings
from scheduling.engine.machine import Machine
from scheduling.engine.memo import Memo
from scheduling.engine.node_tests import Attributes
from scheduling.engine.packing import Strandings
from scheduling.engine.promises import Bookings, Promised
from scheduling.engine.roster import Roster
from scheduling.engine.types import Hold, Node, Placement

T = TypeVar("T")

REMEMBERED_ANSWERS = 128 * MIB
SIZE_OF_AN_INSTANCE = 600  # in bytes, in a draft or a reservation


class Fleet:
    """A Fleet is not thread-safe, even for reading, because planning fills its caches."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.roster = Roster()
        self.holdings = Holdings()
        self.bookings = Bookings()
        self.attributes = Attributes(self.roster)
        self.rankings = Rankings(self.roster)
        self.strandings = Strandings(self.roster)
        self._until_nodes_change: Memo[Hashable, Any] = Memo(
            REMEMBERED_ANSWERS, lambda _, kept: kept[1]
        )
        self._kept_now, self._kept_once_drained = _Kept(self.roster), _Kept(self.roster)
        self._gone: frozenset[str] = frozenset()
        self._given: Mapping[int, Room] = {}
        self._now = View(self._room_now, counts_holds=True)
        self._beside = View(self._room_beside_promises, counts_holds=True)
        self._as_given = View(lambda slot: self._given.get(slot), counts_holds=True)
        self._drained = View(self._room_once_drained)
        self._idle = View(self._room_if_idle)
        self._installed = View(self._room_as_installed)
        for node in sorted(nodes, key=lambda node: node.description.name):
            self.put_node(node)

    def put_node(self, node: Node) -> None:
        """Adds the node, or replaces the node that has the same name."""
        affected = self.roster.put(node)
        self.holdings.note_slices(node.description.fingerprint.gpus)
        self._node_changed(self.roster.slots[node.description.name], affected)

    def remove_node(self, name: str) -> None:
        if (slot := self.roster.slots.get(name)) is not None:
            self._node_changed(slot, self.roster.remove(name))

    def hold(self, hold: Hold) -> None:
        self.holdings.add(hold)
        for slot in self._holds_changed(hold.placement.uuids, hold.placement.node):
            self.holdings.note_slices(self.roster.machines[slot].gpus)

    def release(self, allocation_id: str) -> None:
        placement = self.holdings.pop(allocation_id).placement
        uuids = placement.uuids
        self._holds_changed(uuids + self.holdings.forget_slices(uuids), placement.node)

    def pools(self) -> set[str]:
        return set(self.roster.pools)

    def now(self) -> View:
        """The view of what is in service and free."""
        return self._now.refreshed()

    def beside(self, promised: Promised, gone: frozenset[str] = frozenset()) -> View:
        """The view of what is free and not promised, as if the allocations `gone` had ended.

        The next call changes the returned view.
        """
        if not (promised or gone):
            return self.now()
        self._beside.outdate(self._kept_now.become(promised))
        changed = (self.holdings[each] for each in gone ^ self._gone if each in self.holdings)
        self._beside.outdate(self.slots_of(hold.placement for hold in changed))
        self._gone = gone
        return self._beside.refreshed()

    def drained(self, promised: Promised) -> View:
        """The view of what is in service and not promised, with held GPUs marked as busy."""
        self._drained.outdate(self._kept_once_drained.become(promised))
        return self._drained.refreshed()

    def view_of(self, rooms: Mapping[int, Room]) -> View:
        """A view of only these nodes. The next call changes the returned view."""
        self._as_given.outdate(rooms.keys() | self._given.keys())
        self._given = rooms
        return self._as_given.refreshed()

    def idle(self) -> View:
        """The view of what is in service, as if nothing were held."""
        return self._idle.refreshed()

    def installed(self) -> View:
        """The view of all the hardware, in service or not."""
        return self._installed.refreshed()

    def until_nodes_change(self, key: Hashable, instances: int, work_out: Callable[[], T]) -> T:
        """Caches an answer that does not depend on holds. `instances` estimates its size."""

        def with_weight(_: Hashable) -> tuple[T, int]:
            return work_out(), size_of(key) + SIZE_OF_AN_INSTANCE * (
                instances + len(self.roster.slots)
            )

        answer: T = self._until_nodes_change.recall(key, with_weight)[0]
        return answer

    def slots_of(self, placements: Iterable[Placement]) -> set[int]:
        return {slot for each in placements for slot in self._slots_of(each.uuids, (each.node,))}

    def claims_on(self, slot: int) -> list[tuple[Hold, Claim]]:
        """What each holder takes of this node, even through a moved card or a MIG slice."""
        machine = self.roster.machines[slot]
        holds = {hold.allocation: hold for hold in self.holdings.of_node(machine.name)}
        claims = []
        for position, gpu in enumerate(machine.gpus):
            for hold in self.holdings.on(gpu.uuid, gpu.parent):
                if gpu.uuid in hold.placement.uuids:
                    holds[hold.allocation] = hold
                else:
                    claims.append((hold, Claim(1 << position)))
        return claims + [(hold, claim_of(machine, hold.placement)) for hold in holds.values()]

    def promises_on(self, machine: Machine, promised: Promised) -> list[Claim]:
        self._beside.outdate(self._kept_now.become(promised))
        return self._kept_now.claims_on(machine)

    def _node_changed(self, slot: int, affected: set[int]) -> None:
        self.attributes.reread(slot)
        self._until_nodes_change.clear()
        for view in (self._now, self._beside, self._drained, self._idle, self._installed):
            view.outdate(affected)
        self._as_given.outdate(self._given)
        self._given = {}

    def _holds_changed(self, uuids: list[str], node: str) -> set[int]:
        slots = self._slots_of(uuids, (node,))
        for view in (self._now, self._beside, self._drained):
            view.outdate(slots)
        return slots

    def _slots_of(self, uuids: Iterable[str], names: Iterable[str]) -> set[int]:
        slots = self.roster.slots
        return self.roster.listing(uuids) | {slots[name] for name in names if name in slots}

    def _room_now(self, slot: int) -> Room | None:
        if (room := self._room_if_idle(slot)) is None:
            return None
        machine = self.roster.machines[slot]
        held, cards = self.holdings.blocked(machine.gpus) & room.cards.free, room.cards
        shared = self.holdings.shared(machine, held)
        cpu, memory, disk = self.holdings.amounts.get(machine.name, NOTHING)
        return Room(
            Cards(cards.layout, cards.free ^ held, 0, shared),
            room.cpu_mhz - cpu,
            room.memory_mib - memory,
            room.disk_mib - disk,
        )

    def _room_beside_promises(self, slot: int) -> Room | None:
        if not self._gone:
            room = self._room_now(slot)
        elif room := self._room_if_idle(slot):
            claims = self.claims_on(slot)
            room = room.after(claim for hold, claim in claims if hold.allocation not in self._gone)
        return room and room.after(self._kept_now.claims_on(self.roster.machines[slot]))

    def _room_once_drained(self, slot: int) -> Room | None:
        machine = self.roster.machines.get(slot)
        if machine is None or machine.node.unavailable:
            return None
        room = self._offered(machine, self.holdings.blocked(machine.gpus))
        return room.after(self._kept_once_drained.claims_on(machine))

    def _room_if_idle(self, slot: int) -> Room | None:
        machine = self.roster.machines.get(slot)
        if machine is None or machine.node.unavailable:
            return None
        return self._offered(machine)

    def _room_as_installed(self, slot: int) -> Room | None:
        machine = self.roster.machines.get(slot)
        return None if machine is None else self._whole(machine, machine.layout.topology.cards)

    def _offered(self, machine: Machine, busy: int = 0) -> Room:
        room, taken = self._whole(machine, machine.in_service, busy), machine.node.taken
        return room if taken == NOTHING else room.less(Claim(0, amounts=taken))

    def _whole(self, machine: Machine, cards: int, busy: int = 0) -> Room:
        cards &= self.roster.at_home(machine)
        host = machine.description.fingerprint.host
        return Room(
            Cards(machine.layout, cards, busy & cards), host.cpu_mhz, host.memory_mib, host.disk_mib
        )


class _Kept:
    """The promises that one view leaves out. Jobs in a row mostly differ in few of them."""

    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._promised = Promised()
        self._booked: frozenset[str] = frozenset()
        self._places: dict[str, list[Placement]] = {}  # by node

    def become(self, promised: Promised) -> set[int]:
        """Returns the nodes whose room changes."""
        changed: set[int] = set()
        if promised.bookings != self._promised.bookings:
            booked = frozenset[str]().union(*(each.uuids for each in promised.bookings))
            changed |= self._roster.listing(booked ^ self._booked)
            self._booked = booked
        if promised.places != self._promised.places:
            places: dict[str, list[Placement]] = {}
            for place in promised.places:
                places.setdefault(place.node, []).append(place)
            for node in (places.keys() | self._places.keys()) & self._roster.slots.keys():
                if places.get(node) != self._places.get(node):
                    changed.add(self._roster.slots[node])
            self._places = places
        self._promised = promised
        return changed

    def claims_on(self, machine: Machine) -> list[Claim]:
        claims = [claim_of(machine, place) for place in self._places.get(machine.name, ())]
        for position, gpu in enumerate(machine.gpus if self._booked else ()):
            if gpu.uuid in self._booked or gpu.parent in self._booked:
                claims.append(Claim(1 << position))
        return claims

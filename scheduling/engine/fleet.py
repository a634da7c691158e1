"""The snapshot that the engine reads: nodes and holds, updated in place."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from scheduling.caching import MIB, size_of
from scheduling.engine.capacity import NOTHING, Cards, Holdings, Room, Usage, View
from scheduling.engine.card_fit import Rankings
from scheduling.engine.machine import Machine
from scheduling.engine.memo import Memo
from scheduling.engine.node_tests import Attributes
from scheduling.engine.roster import Roster
from scheduling.engine.types import Hold, Node, Reservation

T = TypeVar("T")

REMEMBERED_ANSWERS = 128 * MIB
SIZE_OF_AN_INSTANCE = 600  # in bytes, in a draft or a reservation


class Fleet:
    """A Fleet is not thread-safe, even for reading, because planning fills its caches."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self.roster = Roster()
        self.holdings = Holdings()
        self.attributes = Attributes(self.roster)
        self.rankings = Rankings(self.roster)
        self._until_nodes_change: Memo[Hashable, Any] = Memo(
            REMEMBERED_ANSWERS, lambda _, kept: kept[1]
        )
        self._reservation: Reservation | None = None
        self._reserved = Usage()
        self._now = View(self._room_now, counts_holds=True)
        self._unreserved = View(self._room_unreserved, counts_holds=True)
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

    def unreserved(self, reservation: Reservation) -> View:
        """The view of what is free and not reserved. The next call changes the returned view."""
        # A pass over the queue gives the same reservation for every job, so it is applied only
        # once.
        if reservation is not self._reservation and reservation != self._reservation:
            reserved = Usage(reservation.placements)
            self._unreserved.outdate(self.slots_of(self._reserved) | self.slots_of(reserved))
            self._reserved = reserved
        self._reservation = reservation
        return self._unreserved.refreshed()

    def drained(self) -> View:
        """The view of what is in service, with the GPUs that are still held marked as busy."""
        return self._drained.refreshed()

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

    def slots_of(self, usage: Usage) -> set[int]:
        return self._slots_of(usage.uuids, usage.amounts)

    def _node_changed(self, slot: int, affected: set[int]) -> None:
        self.attributes.reread(slot)
        self._until_nodes_change.clear()
        for view in (self._now, self._unreserved, self._drained, self._idle, self._installed):
            view.outdate(affected)

    def _holds_changed(self, uuids: list[str], node: str) -> set[int]:
        slots = self._slots_of(uuids, (node,))
        for view in (self._now, self._unreserved, self._drained):
            view.outdate(slots)
        return slots

    def _slots_of(self, uuids: Iterable[str], names: Iterable[str]) -> set[int]:
        slots = self.roster.slots
        return self.roster.listing(uuids) | {slots[name] for name in names if name in slots}

    def _room_now(self, slot: int) -> Room | None:
        if (room := self._room_if_idle(slot)) is None:
            return None
        machine = self.roster.machines[slot]
        held = self.holdings.usage.amounts.get(machine.name, NOTHING)
        return room.less(self.holdings.blocked(machine.gpus), *held)

    def _room_unreserved(self, slot: int) -> Room | None:
        if (room := self._room_now(slot)) is None:
            return None
        machine = self.roster.machines[slot]
        reserved = self._reserved.amounts.get(machine.name, NOTHING)
        return room.less(machine.positions(self._reserved.uuids), *reserved)

    def _room_once_drained(self, slot: int) -> Room | None:
        machine = self.roster.machines.get(slot)
        if machine is None or machine.node.unavailable:
            return None
        return self._whole(machine, machine.in_service, self.holdings.blocked(machine.gpus))

    def _room_if_idle(self, slot: int) -> Room | None:
        machine = self.roster.machines.get(slot)
        if machine is None or machine.node.unavailable:
            return None
        return self._whole(machine, machine.in_service)

    def _room_as_installed(self, slot: int) -> Room | None:
        machine = self.roster.machines.get(slot)
        return None if machine is None else self._whole(machine, machine.layout.topology.cards)

    def _whole(self, machine: Machine, cards: int, busy: int = 0) -> Room:
        cards &= self.roster.at_home(machine)
        host = machine.description.fingerprint.host
        return Room(
            Cards(machine.layout, cards, busy & cards), host.cpu_mhz, host.memory_mib, host.disk_mib
        )

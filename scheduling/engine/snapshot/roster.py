"""Which nodes there are, and which GPUs they list."""

from collections import Counter
from collections.abc import Iterable

from scheduling.engine.snapshot.machine import Machine, machine_of
from scheduling.engine.snapshot.name_order import NameOrder
from scheduling.engine.types import Node


class Roster:
    def __init__(self) -> None:
        self.machines: dict[int, Machine] = {}
        self.slots: dict[str, int] = {}
        self.everyone = 0
        self.by_name = NameOrder()
        self.pools: Counter[str] = Counter()
        self.departed: dict[str, str] = {}  # GPUs that a node withholds and no longer lists: why
        self._spare_slots: list[int] = []
        # A card that was moved is listed twice until its old node is read again.
        self._listed_on: dict[str, tuple[int, ...]] = {}

    @property
    def size_of_a_set(self) -> int:
        """In bytes, of a set of nodes."""
        return 32 + len(self.slots) // 7

    def put(self, node: Node) -> set[int]:
        """Returns the slots of this node and of those that list, or listed, one of its GPUs."""
        name = node.description.name
        slot = self.slots.get(name)
        affected = set() if slot is None else self._unlist(self.machines[slot])
        if slot is None:
            slot = self._enrol(name)
        self.machines[slot] = machine_of(node, slot)
        return affected | self._list(self.machines[slot])

    def remove(self, name: str) -> set[int]:
        slot = self.slots.pop(name)
        self.everyone ^= 1 << slot
        self.by_name.remove(name, slot)
        self._spare_slots.append(slot)
        return self._unlist(self.machines.pop(slot))

    def listing(self, uuids: Iterable[str]) -> set[int]:
        """The slots that list any of these cards, or a slice of one."""
        return {slot for uuid in uuids for slot in self._listed_on.get(uuid, ())}

    def home_of(self, uuid: str) -> Machine | None:
        """The one node that may offer this GPU."""
        listing = (self.machines[slot] for slot in self._listed_on.get(uuid, ()))
        return min(listing, key=lambda at: (bool(at.node.unavailable), at.name), default=None)

    def at_home(self, machine: Machine) -> int:
        """The positions of the GPUs that no other node has a better claim to."""
        cards = (1 << len(machine.gpus)) - 1
        for position, gpu in enumerate(machine.gpus):
            if len(self._listed_on[gpu.uuid]) > 1 and self.home_of(gpu.uuid) is not machine:
                cards ^= 1 << position
        return cards

    def _enrol(self, name: str) -> int:
        slot = self._spare_slots.pop() if self._spare_slots else len(self.slots)
        self.slots[name] = slot
        self.everyone |= 1 << slot
        self.by_name.add(name, slot)
        return slot

    def _list(self, machine: Machine) -> set[int]:
        self.pools[machine.description.labels.pool] += 1
        self.departed |= _departed(machine)
        here, affected = (machine.slot,), {machine.slot}
        for uuid in _uuids_on(machine):
            elsewhere = self._listed_on.get(uuid, ())
            self._listed_on[uuid] = elsewhere + here
            affected.update(elsewhere)
        return affected

    def _unlist(self, machine: Machine) -> set[int]:
        self.pools -= Counter([machine.description.labels.pool])
        for uuid in _departed(machine):
            self.departed.pop(uuid, None)
        affected = {machine.slot}
        for uuid in _uuids_on(machine):
            listing = self._listed_on.pop(uuid)
            if len(listing) > 1:
                self._listed_on[uuid] = tuple(slot for slot in listing if slot != machine.slot)
                affected.update(listing)
        return affected


def _departed(machine: Machine) -> dict[str, str]:
    withheld = machine.node.withheld
    return (
        {uuid: withheld[uuid] for uuid in withheld.keys() - _uuids_on(machine)} if withheld else {}
    )


def _uuids_on(machine: Machine) -> set[str]:
    gpus = machine.description.fingerprint.gpus
    return {gpu.uuid for gpu in gpus} | {gpu.parent for gpu in gpus if gpu.parent}

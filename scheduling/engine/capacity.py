"""What the live allocations hold, and the room that they leave on every node."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator

from msgspec import Struct

from gpuledger_agent.wire import Gpu
from scheduling.engine import allowance
from scheduling.engine.bitsets import NodeCounters, bitset
from scheduling.engine.machine import Layout
from scheduling.engine.memo import Journal
from scheduling.engine.types import Hold, Placement

Amounts = tuple[int, int, int]  # CPU, memory and disk
NOTHING: Amounts = (0, 0, 0)


class Usage:
    """The GPUs that some placements take, and the CPU, memory and disk they take on each node."""

    def __init__(self, placements: Iterable[Placement] = ()) -> None:
        self.uuids: Counter[str] = Counter()
        self.amounts: dict[str, Amounts] = {}
        for placement in placements:
            self.count(placement, +1)

    def count(self, placement: Placement, sign: int) -> None:
        for uuid in placement.uuids:
            self.uuids[uuid] = self.uuids.get(uuid, 0) + sign
            if not self.uuids[uuid]:
                del self.uuids[uuid]
        cpu, memory, disk = self.amounts.pop(placement.node, NOTHING)
        amounts = (
            cpu + sign * placement.cpu_mhz,
            memory + sign * placement.memory_mib,
            disk + sign * placement.disk_mib,
        )
        if amounts != NOTHING:
            self.amounts[placement.node] = amounts


class Holdings:
    """The live allocations, indexed by job and by GPU."""

    def __init__(self) -> None:
        self.usage = Usage()
        self._holds: dict[str, Hold] = {}
        self._by_job: dict[str, dict[str, Hold]] = {}
        self._by_uuid: dict[str, tuple[Hold, ...]] = {}
        # The card of each held MIG slice. A slice may vanish from its node's report while it is
        # held.
        self._parents: dict[str, str] = {}
        self._held_slices: dict[str, set[str]] = {}

    def add(self, hold: Hold) -> None:
        self._holds[hold.allocation] = hold
        self._by_job.setdefault(hold.job, {})[hold.allocation] = hold
        self.usage.count(hold.placement, +1)
        for uuid in hold.placement.uuids:
            self._by_uuid[uuid] = (*self._by_uuid.get(uuid, ()), hold)

    def pop(self, allocation: str) -> Hold:
        hold = self._holds.pop(allocation)
        del self._by_job[hold.job][allocation]
        if not self._by_job[hold.job]:
            del self._by_job[hold.job]
        self.usage.count(hold.placement, -1)
        for uuid in set(hold.placement.uuids):
            if others := tuple(other for other in self._by_uuid.pop(uuid) if other is not hold):
                self._by_uuid[uuid] = others
        return hold

    def of_job(self, job: str) -> Collection[Hold]:
        return self._by_job[job].values() if job in self._by_job else ()

    def note_slices(self, gpus: Iterable[Gpu]) -> None:
        """Records the card of each held MIG slice among `gpus`."""
        for gpu in gpus:
            if gpu.parent and gpu.uuid in self._by_uuid and gpu.uuid not in self._parents:
                self._parents[gpu.uuid] = gpu.parent
                self._held_slices.setdefault(gpu.parent, set()).add(gpu.uuid)

    def forget_slices(self, uuids: Iterable[str]) -> list[str]:
        """Forgets the slices among `uuids` that are no longer held, and returns their cards."""
        cards = []
        for uuid in uuids:
            if uuid not in self._by_uuid and (card := self._parents.pop(uuid, None)):
                cards.append(card)
                self._held_slices[card].remove(uuid)
                if not self._held_slices[card]:
                    del self._held_slices[card]
        return cards

    def blocked(self, gpus: Iterable[Gpu]) -> int:
        """The positions of the GPUs that are held, or whose card or one of whose slices is held."""
        held, cards = self._by_uuid, 0
        for position, gpu in enumerate(gpus):
            if gpu.uuid in held or gpu.parent in held or gpu.uuid in self._held_slices:
                cards |= 1 << position
        return cards

    def blocking(self, uuid: str, parent: str | None = None) -> Hold | None:
        """A hold on this GPU, on its card or on one of its slices."""
        family = (uuid, parent or "", *self._held_slices.get(uuid, ()))
        holds = (hold for member in family for hold in self._by_uuid.get(member, ()))
        return min(holds, key=lambda hold: hold.allocation, default=None)


class Cards(Struct, frozen=True, gc=False):
    """The GPUs that a node has to give. Nodes with equal Cards form an equivalence class."""

    layout: Layout
    free: int  # positions
    busy: int = 0  # the positions in `free` that a holder must leave first


class Room(Struct, frozen=True, gc=False):
    cards: Cards
    cpu_mhz: int
    memory_mib: int
    disk_mib: int

    def has(self, cpu_mhz: int, memory_mib: int, disk_mib: int) -> bool:
        # A request for zero fits even on a node whose allocations hold more than it has.
        return (
            (cpu_mhz <= self.cpu_mhz or not cpu_mhz)
            and (memory_mib <= self.memory_mib or not memory_mib)
            and (disk_mib <= self.disk_mib or not disk_mib)
        )

    def less(self, taken: int, cpu_mhz: int, memory_mib: int, disk_mib: int) -> "Room":
        return Room(
            Cards(self.cards.layout, self.cards.free & ~taken, self.cards.busy & ~taken),
            self.cpu_mhz - cpu_mhz,
            self.memory_mib - memory_mib,
            self.disk_mib - disk_mib,
        )


class View:
    """The room on every node under one assumption, which `measure` applies to a single node.

    Changed nodes are measured only when `refreshed` is called, so an unread view costs nothing.
    """

    def __init__(self, measure: Callable[[int], Room | None], counts_holds: bool = False) -> None:
        self.counts_holds = counts_holds
        self.rooms: dict[int, Room] = {}
        self.open = 0  # the nodes that accept work
        self.gpus = NodeCounters()
        self.cpu = NodeCounters()
        self.memory = NodeCounters()
        self.disk = NodeCounters()
        self.journal = Journal()
        self._measure = measure
        self._classes: dict[Cards, int] = {}
        self._outdated: set[int] = set()

    def outdate(self, slots: Iterable[int]) -> None:
        self._outdated.update(slots)

    def refreshed(self) -> "View":
        if not self._outdated:
            return self
        began = allowance.spent()
        flips: dict[tuple[NodeCounters, int], int] = {}
        all_counters = (self.gpus, self.cpu, self.memory, self.disk)
        for slot in self._outdated:
            before, after = self.rooms.get(slot), self._measure(slot)
            if before == after:
                continue
            self._refile(slot, before, after)
            for counters, old, new in zip(
                all_counters, _readings(before), _readings(after), strict=True
            ):
                if old != new:
                    flips[counters, old ^ new] = flips.get((counters, old ^ new), 0) | 1 << slot
        for (counters, digits), nodes in flips.items():
            counters.flip(nodes, digits)
        self.journal.record(bitset(self._outdated))
        self._outdated = set()
        allowance.exempt(began)
        return self

    def equivalence_classes(self, nodes: int) -> Iterator[tuple[Cards, int]]:
        """Groups open nodes by their layout and free positions."""
        while nodes:
            allowance.check()
            cards = self.rooms[nodes.bit_length() - 1].cards
            alike = nodes & self._classes[cards]
            yield cards, alike
            nodes ^= alike

    @property
    def class_count(self) -> int:
        """The number of equivalence classes among all the open nodes."""
        return len(self._classes)

    def class_of(self, slot: int) -> int:
        return self._classes[self.rooms[slot].cards]

    def _refile(self, slot: int, before: Room | None, after: Room | None) -> None:
        node = 1 << slot
        if before is not None:
            del self.rooms[slot]
            if rest := self._classes.pop(before.cards) ^ node:
                self._classes[before.cards] = rest
        if after is not None:
            self.rooms[slot] = after
            self._classes[after.cards] = self._classes.get(after.cards, 0) | node
        if before is None or after is None:
            self.open ^= node


def _readings(room: Room | None) -> tuple[int, int, int, int]:
    if room is None:
        return 0, 0, 0, 0
    # A node that lost hardware may have less than its allocations hold.
    cpu, memory, disk = max(room.cpu_mhz, 0), max(room.memory_mib, 0), max(room.disk_mib, 0)
    return room.cards.free.bit_count(), cpu, memory, disk

"""The room on every node, indexed by amount and by look-alike."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct

from scheduling.engine import allowance
from scheduling.engine.bitsets import Gauge, bitset
from scheduling.engine.snapshot.layout import Layout
from scheduling.engine.snapshot.memory import Journal


class Cards(Struct, frozen=True, gc=False):
    layout: Layout
    free: int  # positions
    busy: int = 0  # those of `free` that would have to drain first


class Room(Struct, frozen=True, gc=False):
    cards: Cards
    cpu_mhz: int
    memory_mib: int
    disk_mib: int

    def has(self, cpu_mhz: int, memory_mib: int, disk_mib: int) -> bool:
        # Asking for none is fine even on a node that holds more than it has.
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
    """Changes wait until it is `refreshed` for reading, so an unread view costs nothing."""

    def __init__(self, measure: Callable[[int], Room | None], counts_holds: bool = False) -> None:
        self.counts_holds = counts_holds
        self.rooms: dict[int, Room] = {}
        self.open = 0  # the nodes that take work
        self.gpus, self.cpu, self.memory, self.disk = Gauge(), Gauge(), Gauge(), Gauge()
        self.journal = Journal()
        self._measure = measure
        self._alike: dict[Cards, int] = {}
        self._outdated: set[int] = set()

    def outdate(self, slots: Iterable[int]) -> None:
        self._outdated.update(slots)

    def refreshed(self) -> "View":
        if not self._outdated:
            return self
        began = allowance.spent()
        flips: dict[tuple[Gauge, int], int] = {}
        gauges = (self.gpus, self.cpu, self.memory, self.disk)
        for slot in self._outdated:
            before, after = self.rooms.get(slot), self._measure(slot)
            if before == after:
                continue
            self._refile(slot, before, after)
            for gauge, old, new in zip(gauges, _readings(before), _readings(after), strict=True):
                if old != new:
                    flips[gauge, old ^ new] = flips.get((gauge, old ^ new), 0) | 1 << slot
        for (gauge, digits), nodes in flips.items():
            gauge.flip(nodes, digits)
        self.journal.record(bitset(self._outdated))
        self._outdated = set()
        allowance.exempt(began)
        return self

    def look_alikes(self, nodes: int) -> Iterator[tuple[Cards, int]]:
        """Splits open nodes by their layout and free positions."""
        while nodes:
            allowance.check()
            cards = self.rooms[nodes.bit_length() - 1].cards
            alike = nodes & self._alike[cards]
            yield cards, alike
            nodes ^= alike

    @property
    def variety(self) -> int:
        """How many parts `look_alikes` can give at most."""
        return len(self._alike)

    def alike(self, slot: int) -> int:
        return self._alike[self.rooms[slot].cards]

    def _refile(self, slot: int, before: Room | None, after: Room | None) -> None:
        node = 1 << slot
        if before is not None:
            del self.rooms[slot]
            if rest := self._alike.pop(before.cards) ^ node:
                self._alike[before.cards] = rest
        if after is not None:
            self.rooms[slot] = after
            self._alike[after.cards] = self._alike.get(after.cards, 0) | node
        if before is None or after is None:
            self.open ^= node


def _readings(room: Room | None) -> tuple[int, int, int, int]:
    if room is None:
        return 0, 0, 0, 0
    # A node that shrank may hold more than it has.
    cpu, memory, disk = max(room.cpu_mhz, 0), max(room.memory_mib, 0), max(room.disk_mib, 0)
    return room.cards.free.bit_count(), cpu, memory, disk

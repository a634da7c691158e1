"""The fleet's nodes, indexed by slot, by name and by the GPUs that they list."""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from scheduling.engine.bitsets import bitset, members
from scheduling.engine.machine import Kind, Machine, machine_of
from scheduling.engine.types import Node

PAGE_SIZE = 32


class NameOrder:
    """Iterates over any set of nodes in the order of their names.

    Names are kept in sorted pages. Each page has the set of all the nodes up to its end, so a
    binary search finds the first page that holds a member of a set.
    """

    def __init__(self) -> None:
        self._pages: list[list[tuple[str, int]]] = []
        self._up_to: list[int] = []
        self._names: dict[int, str] = {}

    def add(self, name: str, slot: int) -> None:
        if not self._pages:
            self._pages.append([])
            self._up_to.append(0)
        page = self._page_of(name)
        self._names[slot] = name
        insort(self._pages[page], (name, slot))
        self._flip(page, slot)
        if len(self._pages[page]) == 2 * PAGE_SIZE:
            self._split(page)

    def remove(self, name: str, slot: int) -> None:
        page = self._page_of(name)
        del self._names[slot]
        self._pages[page].remove((name, slot))
        self._flip(page, slot)
        if not self._pages[page]:
            del self._pages[page], self._up_to[page]

    def walk(self, nodes: int) -> Iterator[int]:
        while nodes:
            page = bisect_left(self._up_to, True, key=lambda seen: seen & nodes != 0)
            found = self._up_to[page] & nodes
            yield from self._walk_page(page, found)
            nodes ^= found

    def first(self, nodes: int, most: int) -> int:
        return nodes if nodes.bit_count() <= most else bitset(islice(self.walk(nodes), most))

    def _walk_page(self, page: int, found: int) -> Iterator[int]:
        if found.bit_count() < PAGE_SIZE // 4:
            return iter(sorted(members(found), key=self._names.__getitem__))
        return (slot for _, slot in self._pages[page] if found >> slot & 1)

    def _page_of(self, name: str) -> int:
        return bisect_left(self._pages, name, hi=len(self._pages) - 1, key=lambda p: p[-1][0])

    def _flip(self, page: int, slot: int) -> None:
        node = 1 << slot
        self._up_to[page:] = [seen ^ node for seen in self._up_to[page:]]

    def _split(self, page: int) -> None:
        first, second = self._pages[page][:PAGE_SIZE], self._pages[page][PAGE_SIZE:]
        self._pages[page : page + 1] = [first, second]
        self._up_to.insert(page, self._up_to[page] ^ bitset(slot for _, slot in second))


class Roster:
    def __init__(self) -> None:
        self.machines: dict[int, Machine] = {}
        self.slots: dict[str, int] = {}
        self.all_nodes = 0
        self._by_via: dict[str, int] = {}
        self.by_name = NameOrder()
        self.pools: Counter[str] = Counter()
        self.kinds: Counter[Kind] = Counter()  # how many GPUs there are of each
        # The reason for each GPU that a node withholds and no longer lists.
        self.departed: dict[str, str] = {}
        self._spare_slots: list[int] = []
        # A card that was moved is listed twice until its old node is read again.
        self._listed_on: dict[str, tuple[int, ...]] = {}

    @property
    def size_of_a_set(self) -> int:
        """The size in bytes of one set of nodes."""
        return 32 + len(self.slots) // 7

    def put(self, node: Node) -> set[int]:
        """Returns the slots of this node and of the nodes that list, or listed, one of its GPUs."""
        name = node.description.name
        slot = self.slots.get(name)
        affected = set() if slot is None else self._unlist(self.machines[slot])
        if slot is None:
            slot = self._enrol(name)
        self.machines[slot] = machine_of(node, slot)
        return affected | self._list(self.machines[slot])

    def remove(self, name: str) -> set[int]:
        slot = self.slots.pop(name)
        self.all_nodes ^= 1 << slot
        self.by_name.remove(name, slot)
        self._spare_slots.append(slot)
        return self._unlist(self.machines.pop(slot))

    def nodes_for(self, via: str) -> int:
        """The nodes that take jobs that are handed over to this mirror, or with "", to none."""
        return self._by_via.get(via, 0)

    @property
    def mirrors(self) -> list[str]:
        """The mirrors that have nodes for handed-over jobs."""
        return sorted(via for via, nodes in self._by_via.items() if via and nodes)

    def listing(self, uuids: Iterable[str]) -> set[int]:
        """The slots of the nodes that list any of these GPUs, or a slice of one."""
        return {slot for uuid in uuids for slot in self._listed_on.get(uuid, ())}

    def home_of(self, uuid: str) -> Machine | None:
        """The one node that may offer this GPU, even if several nodes list it."""
        listing = (self.machines[slot] for slot in self._listed_on.get(uuid, ()))
        return min(listing, key=lambda at: (bool(at.node.unavailable), at.name), default=None)

    def at_home(self, machine: Machine) -> int:
        """The positions of the GPUs whose home is this node."""
        cards = (1 << len(machine.gpus)) - 1
        for position, gpu in enumerate(machine.gpus):
            if len(self._listed_on[gpu.uuid]) > 1 and self.home_of(gpu.uuid) is not machine:
                cards ^= 1 << position
        return cards

    def _enrol(self, name: str) -> int:
        slot = self._spare_slots.pop() if self._spare_slots else len(self.slots)
        self.slots[name] = slot
        self.all_nodes |= 1 << slot
        self.by_name.add(name, slot)
        return slot

    def _list(self, machine: Machine) -> set[int]:
        self.pools[machine.description.labels.pool] += 1
        self._by_via[machine.node.via] = self.nodes_for(machine.node.via) | 1 << machine.slot
        self.kinds.update(machine.layout.kinds)
        self.departed |= _departed(machine)
        here, affected = (machine.slot,), {machine.slot}
        for uuid in _uuids_on(machine):
            elsewhere = self._listed_on.get(uuid, ())
            self._listed_on[uuid] = elsewhere + here
            affected.update(elsewhere)
        return affected

    def _unlist(self, machine: Machine) -> set[int]:
        self.pools -= Counter([machine.description.labels.pool])
        self._by_via[machine.node.via] ^= 1 << machine.slot
        self.kinds -= Counter(machine.layout.kinds)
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

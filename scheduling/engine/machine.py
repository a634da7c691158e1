"""One node as the engine stores it: its GPUs by position, their kinds and their topology.

Equal kinds, layouts and topologies are interned, so they are compared and cached by identity.
"""

from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import combinations
from operator import attrgetter
from weakref import WeakValueDictionary

from msgspec import Struct

from gpuledger_agent.uuids import is_slice
from gpuledger_agent.wire import Gpu, NodeDescription
from scheduling.engine.bitsets import bitset, members, union
from scheduling.engine.types import Node

# PCIe distances on NVML's scale, for pairs of GPUs that NVML did not measure.
SAME_NUMA_NODE = 40
UNKNOWN = 45
ACROSS_SOCKETS = 50

CLIQUE_STEPS = 1024  # a node whose cards are all linked takes one step for each

# These fields are not part of a GPU's kind, and no rule can read any but the UUID. A new field of
# Gpu is part of the kind unless it is listed here.
_OF_ONE_CARD = {"uuid", "index", "minor", "pci_bus_id", "parent", "mig_enabled", "fault"}
_OF_WIRING = {"numa_node", "nvlinks", "pcie_distances", "slot", "module_id"}
_ON_RECORD = {"serial", "part_number", "vbios", "ecc_enabled", "gpu_instance", "compute_instance"}
_OF_SLICING = {"has_unnamed_slices", "profile_id", "placement_start"}
_UNREAD = _OF_ONE_CARD | _OF_WIRING | _ON_RECORD | _OF_SLICING
_KIND_FIELDS = [field.name for field in fields(Gpu) if field.name not in _UNREAD]
_kind_values = attrgetter(*_KIND_FIELDS)


@dataclass(frozen=True, eq=False)
class Topology:
    """The NVLinks and PCIe distances between the GPUs of a node."""

    cards: int  # every position
    links: tuple[int, ...]  # the NVLink peers of each position
    linked_sets: tuple[int, ...]
    distances: tuple[tuple[int, ...], ...]  # over PCIe; empty if nothing is known

    @property
    def is_flat(self) -> bool:
        return not self.linked_sets and not self.distances

    @cached_property
    def cliques(self) -> tuple[tuple[int, ...], bool]:
        """The maximal sets in which every two cards are linked, and whether some may be missing.

        They overlap where cards are wired as a mesh. This is Bron-Kerbosch, with pivots.
        """
        found, stack = [], [(0, self.cards, 0)]
        for _ in range(CLIQUE_STEPS):
            if not stack:
                break
            clique, untried, tried = stack.pop()
            if not (near := members(untried | tried)):
                found.append(clique)
                continue
            _, pivot = max(((self.links[at] & untried).bit_count(), at) for at in near)
            for at in members(untried & ~self.links[pivot]):
                stack.append((clique | 1 << at, untried & self.links[at], tried & self.links[at]))
                untried, tried = untried ^ 1 << at, tried | 1 << at
        return tuple(sorted(found)), bool(stack)

    def distance(self, one: int, other: int) -> int:
        return self.distances[one][other] if self.distances else UNKNOWN

    def span(self, cards: int) -> tuple[int, int, int]:
        """The number of pairs with no NVLink, their total PCIe distance, and that of all pairs."""
        if self.is_flat:
            pairs = cards.bit_count() * (cards.bit_count() - 1) // 2
            return pairs, pairs * UNKNOWN, pairs * UNKNOWN
        unlinked = unlinked_distance = total = 0
        for one, other in combinations(members(cards), 2):
            distance = self.distance(one, other)
            total += distance
            if not self.links[one] >> other & 1:
                unlinked += 1
                unlinked_distance += distance
        return unlinked, unlinked_distance, total

    def sets_broken(self, cards: int, free: int) -> int:
        """How many wholly free sets of NVLinked cards `cards` takes only a part of."""
        return sum(s & free == s and s & cards not in (0, s) for s in self.linked_sets)

    def ties_cut(self, cards: int, free: int) -> tuple[int, int]:
        """The NVLinks, and the PCIe closeness, between `cards` and the cards left free."""
        taken, left = members(cards), free & ~cards
        links = sum((self.links[one] & left).bit_count() for one in taken)
        if not self.distances:
            return links, 0
        others = members(left)
        # Closeness is squared, so that one close neighbour outweighs several distant ones.
        return links, sum(
            (ACROSS_SOCKETS - self.distances[one][other]) ** 2 for one in taken for other in others
        )


@dataclass(frozen=True, eq=False)
class Kind:
    example: Gpu  # its UUID has a comma, so that no list of UUIDs can name it


@dataclass(frozen=True, eq=False)
class Layout:
    kinds: tuple[Kind, ...]  # the kind at each position
    models: tuple[int, ...]  # the positions of each vendor and model
    topology: Topology
    degraded: int  # positions

    @property
    def examples(self) -> list[Gpu]:
        return [kind.example for kind in self.kinds]

    def memory_of(self, position: int) -> int:
        """In MiB. It is 0 if unknown, so such a card is never shared."""
        return self.kinds[position].example.memory_mib or 0


class Machine(Struct, frozen=True, eq=False):
    """A changed node gets a new Machine, so caches may use a Machine's identity as a key."""

    slot: int
    name: str
    node: Node
    gpus: tuple[Gpu, ...]  # by position; a card split into MIG slices is left out
    layout: Layout
    in_service: int  # positions

    @property
    def description(self) -> NodeDescription:
        return self.node.description

    def listed_uuids(self) -> set[str]:
        return {gpu.uuid for gpu in self.description.fingerprint.gpus}

    def uuids(self, cards: int) -> tuple[str, ...]:
        return tuple([self.gpus[position].uuid for position in members(cards)])

    def positions(self, uuids: Container[str]) -> int:
        cards = 0
        for position, gpu in enumerate(self.gpus):
            if gpu.uuid in uuids:
                cards |= 1 << position
        return cards


_topologies: WeakValueDictionary[tuple[object, ...], Topology] = WeakValueDictionary()

_kinds: WeakValueDictionary[tuple[object, ...], Kind] = WeakValueDictionary()
_layouts: WeakValueDictionary[tuple[object, ...], Layout] = WeakValueDictionary()


def machine_of(node: Node, slot: int) -> Machine:
    listed = {gpu.uuid: gpu for gpu in node.description.fingerprint.gpus}
    parents = {gpu.parent for gpu in listed.values()}
    gpus = [gpu for gpu in listed.values() if not gpu.mig_enabled and gpu.uuid not in parents]
    gpus.sort(key=_position)
    out = {*node.withheld, *(gpu.uuid for gpu in listed.values() if gpu.fault)}
    in_service = 0
    for position, gpu in enumerate(gpus):
        if gpu.uuid not in out and gpu.parent not in out:
            in_service |= 1 << position
    layout = layout_of(gpus, node.degraded)
    return Machine(slot, node.description.name, node, tuple(gpus), layout, in_service)


def _position(gpu: Gpu) -> tuple[bool, int | None, str, str]:
    """A card's slices are sorted by profile, so that cards split the same way get one layout."""
    return gpu.index is None, gpu.index, gpu.model if gpu.parent else "", gpu.uuid


def layout_of(gpus: Sequence[Gpu], degraded_cards: Collection[str] = ()) -> Layout:
    topology, degraded = _topology_of(gpus), 0
    if degraded_cards:
        degraded = bitset(at for at, e in enumerate(gpus) if (e.parent or e.uuid) in degraded_cards)
    key = (topology, degraded, *[(_kind_values(gpu), is_slice(gpu.uuid)) for gpu in gpus])
    layout = _layouts.get(key)
    if layout is None:
        layout = _layouts[key] = _new_layout(gpus, topology, degraded)
    return layout


def _new_layout(gpus: Sequence[Gpu], topology: Topology, degraded: int) -> Layout:
    models: dict[tuple[str, str], int] = {}
    for position, gpu in enumerate(gpus):
        model = gpu.vendor, gpu.model
        models[model] = models.get(model, 0) | 1 << position
    return Layout(tuple(map(_kind_of, gpus)), tuple(models.values()), topology, degraded)


def _kind_of(gpu: Gpu) -> Kind:
    values = _kind_values(gpu)
    key = (values, is_slice(gpu.uuid))
    kind = _kinds.get(key)
    if kind is None:
        uuid = "MIG-," if is_slice(gpu.uuid) else "GPU-,"
        kind = _kinds[key] = Kind(Gpu(uuid, **dict(zip(_KIND_FIELDS, values, strict=True))))
    return kind


def _topology_of(gpus: Sequence[Gpu]) -> Topology:
    links, distances = _links(gpus), _distances(gpus)
    topology = _topologies.get((links, distances))
    if topology is None:
        topology = Topology((1 << len(gpus)) - 1, links, _linked_sets(links), distances)
        _topologies[links, distances] = topology
    return topology


def _links(gpus: Sequence[Gpu]) -> tuple[int, ...]:
    positions = {gpu.uuid: position for position, gpu in enumerate(gpus)}
    links = [0] * len(gpus)
    for one, gpu in enumerate(gpus):
        for peer in gpu.nvlinks:
            if (other := positions.get(peer, one)) != one:
                links[one] |= 1 << other
                links[other] |= 1 << one
    return tuple(links)


def _linked_sets(links: Sequence[int]) -> tuple[int, ...]:
    sets: list[int] = []
    for position, peers in enumerate(links):
        if peers:
            near = peers | 1 << position
            joined = near | union(s for s in sets if s & near)
            sets = [*(s for s in sets if not s & near), joined]
    return tuple(sets)


def _distances(gpus: Sequence[Gpu]) -> tuple[tuple[int, ...], ...]:
    if not any(gpu.pcie_distances or gpu.numa_node is not None for gpu in gpus):
        return ()
    rows = [[0] * len(gpus) for _ in gpus]
    for one, other in combinations(range(len(gpus)), 2):
        rows[one][other] = rows[other][one] = _distance(gpus[one], gpus[other])
    return tuple(map(tuple, rows))


def _distance(one: Gpu, other: Gpu) -> int:
    if other.uuid in one.pcie_distances:
        return one.pcie_distances[other.uuid]
    if one.uuid in other.pcie_distances:
        return other.pcie_distances[one.uuid]
    if one.numa_node is None or other.numa_node is None:
        return UNKNOWN
    return SAME_NUMA_NODE if one.numa_node == other.numa_node else ACROSS_SOCKETS

"""How the cards of a node are wired, and what a set of them costs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from weakref import WeakValueDictionary

from gpuledger_agent.wire import Gpu
from scheduling.engine.bitsets import members, union

# On NVML's scale, for pairs that it did not measure.
SAME_NUMA_NODE = 40
UNKNOWN = 45
ACROSS_SOCKETS = 50


@dataclass(frozen=True, eq=False)
class Topology:
    cards: int  # every position
    links: tuple[int, ...]  # the NVLink peers of each position
    linked_sets: tuple[int, ...]
    distances: tuple[tuple[int, ...], ...]  # over PCIe; empty if nothing is known

    @property
    def is_flat(self) -> bool:
        return not self.linked_sets and not self.distances

    def distance(self, one: int, other: int) -> int:
        return self.distances[one][other] if self.distances else UNKNOWN

    def span(self, cards: int) -> tuple[int, int, int]:
        """The pairs that have no NVLink, their PCIe distance, and the distance of all pairs."""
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
        """The linked sets that are wholly free, of which `cards` takes only a part."""
        return sum(s & free == s and s & cards not in (0, s) for s in self.linked_sets)

    def ties_cut(self, cards: int, free: int) -> tuple[int, int]:
        """The links, and the PCIe closeness, between `cards` and those left free."""
        taken, left = members(cards), free & ~cards
        links = sum((self.links[one] & left).bit_count() for one in taken)
        if not self.distances:
            return links, 0
        others = members(left)
        # Squared, so that one close neighbour outweighs several distant ones.
        return links, sum(
            (ACROSS_SOCKETS - self.distances[one][other]) ** 2 for one in taken for other in others
        )


_topologies: WeakValueDictionary[tuple[object, ...], Topology] = WeakValueDictionary()


def topology_of(gpus: Sequence[Gpu]) -> Topology:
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

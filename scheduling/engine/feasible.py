"""The nodes that pass a need's rules and have the amounts that it asks for."""

from scheduling.engine.bitsets import bitset
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.snapshot.view import Room, View


def eligible(fleet: Fleet, only_node: str | None) -> int:
    if only_node is None:
        return fleet.roster.everyone
    return bitset([fleet.roster.slots[only_node]]) if only_node in fleet.roster.slots else 0


def candidates(fleet: Fleet, view: View, need: Need, nodes: int) -> int:
    """Which cards serve the need is still to be seen. The cheapest checks come first."""
    for allowed in need.gpus.allow_lists:
        nodes &= bitset(fleet.roster.listing(allowed))
    nodes = view.gpus.at_least(nodes & view.open, need.gpus.count)
    for test in need.tests:
        nodes = nodes and fleet.attributes.passing(test, nodes)
    return with_amounts(view, need, nodes)


def with_amounts(view: View, need: Need, nodes: int) -> int:
    nodes = view.cpu.at_least(nodes, need.cpu_mhz)
    nodes = view.memory.at_least(nodes, need.memory_mib)
    return view.disk.at_least(nodes, need.disk_mib)


def has_amounts(room: Room, need: Need) -> bool:
    # Asking for none is fine even on a node that holds more than it has.
    return (
        need.gpus.count <= room.cards.free.bit_count()
        and (need.cpu_mhz <= room.cpu_mhz or not need.cpu_mhz)
        and (need.memory_mib <= room.memory_mib or not need.memory_mib)
        and (need.disk_mib <= room.disk_mib or not need.disk_mib)
    )


def suited(fleet: Fleet, view: View, need: Need, nodes: int) -> int:
    """The nodes that could each take one instance in this view."""
    nodes = candidates(fleet, view, need, nodes)
    return nodes and fleet.rankings.rank(view, need.gpus, nodes).served

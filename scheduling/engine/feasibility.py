"""Feasibility: the nodes that pass a need's rules and have the amounts that it asks for."""

from collections.abc import Iterable

from scheduling.engine import allowance
from scheduling.engine.bitsets import bitset
from scheduling.engine.capacity import Room, View
from scheduling.engine.card_choice import Choice
from scheduling.engine.card_fit import choose_from, offer_of
from scheduling.engine.fleet import Fleet
from scheduling.engine.machine import Machine
from scheduling.engine.needs import Need
from scheduling.engine.node_tests import NodeTest
from scheduling.engine.types import Request


def eligible(fleet: Fleet, request: Request) -> int:
    nodes, slots = fleet.roster.nodes_for(request.via), fleet.roster.slots
    if (name := request.only_node) is None:
        return nodes
    return nodes & bitset([slots[name]]) if name in slots else 0


def candidates(fleet: Fleet, view: View, need: Need, nodes: int) -> tuple[int, bool]:
    """The feasible nodes, and whether the search budget left some nodes unexamined.

    The cheapest checks come first. Only the number of free GPUs is checked here, not their kind.
    """
    allowance.check()
    nodes = with_free_cards(view, need, listing_its_gpus(fleet, need, nodes) & view.open)
    if not nodes:
        return 0, False
    nodes = _with_amounts(view, need, _passing(fleet, need.lookups, nodes))
    examined = fleet.roster.by_name.first(nodes, need.budget.nodes)
    return _passing(fleet, need.tests, examined), examined != nodes


def with_free_cards(view: View, need: Need, nodes: int) -> int:
    found = view.gpus.at_least(nodes, need.gpus.count)
    if share_mib := need.gpus.share_mib:
        found |= view.shares.at_least(nodes, share_mib)
    return found


def listing_its_gpus(fleet: Fleet, need: Need, nodes: int) -> int:
    """The members of `nodes` that have a GPU from each of the need's allow-lists."""
    for allowed in need.gpus.allow_lists:
        nodes &= bitset(fleet.roster.listing(allowed))
    return nodes


def _passing(fleet: Fleet, tests: Iterable[NodeTest], nodes: int) -> int:
    for test in tests:
        nodes = nodes and fleet.attributes.passing(test, nodes)
    return nodes


def _with_amounts(view: View, need: Need, nodes: int) -> int:
    nodes = view.cpu.at_least(nodes, need.cpu_mhz)
    nodes = view.memory.at_least(nodes, need.memory_mib)
    return view.disk.at_least(nodes, need.disk_mib)


def has_amounts(room: Room, need: Need) -> bool:
    has_cards = need.gpus.whole_cards <= room.cards.free.bit_count()
    return has_cards and room.has(need.cpu_mhz, need.memory_mib, need.disk_mib)


def has_place(machine: Machine, room: Room, need: Need) -> bool:
    """Whether one instance fits in this room. The node's rules are not checked."""
    if not has_amounts(room, need):
        return False
    return isinstance(choose_from(offer_of(need.gpus, machine), room.cards), Choice)

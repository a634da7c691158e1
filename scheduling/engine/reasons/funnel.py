"""Takes the whole fleet through a group's rules, to show where each node drops out."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import islice

from scheduling.engine.attempt import Attempt
from scheduling.engine.bitsets import Gauge, bitset, members, without
from scheduling.engine.draft import Draft
from scheduling.engine.feasible import candidates, eligible, listing_its_gpus
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.node_tests import NodeTest
from scheduling.engine.reasons import misses
from scheduling.engine.reasons.hardware import NAMED_GPUS, sift_hardware
from scheduling.engine.reasons.pins import out_of_service
from scheduling.engine.reasons.sieve import SEARCH_LIMIT, Removal, Sieve
from scheduling.engine.reasons.wording import clipped
from scheduling.engine.remains import Remains
from scheduling.engine.snapshot.view import View
from scheduling.engine.types import Reservation

EXAMPLES = 2
FILLED = "being filled by its other instances"


def funnel(
    evidence: Attempt, remains: Remains, need: Need, reservation: Reservation | None
) -> tuple[list[Removal], list[Removal]]:
    """For the group's next instance: what removes nodes for good, and what does so for now."""
    draft, fleet = evidence.draft, evidence.draft.fleet
    lasting = Sieve(fleet.roster.everyone)
    _sift_rules(lasting, fleet, need, remains.request.only_node)
    _sift_amounts(lasting, fleet.installed(), need, free=False)
    sift_hardware(lasting, fleet, need)
    passing = Sieve(lasting.nodes)
    _sift_own(passing, draft, remains, need)
    if ceiling := evidence.ceilings.get(need.group.name):
        passing.remove(str(ceiling.rule or FILLED), ceiling.nodes)
    _sift_service(passing, fleet, need)
    if draft.view.counts_holds:
        _sift_reserved(passing, fleet, need, reservation)
        _sift_busy(passing, fleet, draft.view, need)
    return lasting.removals, passing.removals


def _sift_rules(sieve: Sieve, fleet: Fleet, need: Need, only_node: str | None) -> None:
    sieve.keep(f"not being {only_node}", eligible(fleet, only_node))
    sieve.keep(NAMED_GPUS, listing_its_gpus(fleet, need, sieve.nodes))
    _sift_tests(sieve, fleet, need.lookups)
    sieve.keep(SEARCH_LIMIT, fleet.roster.by_name.first(sieve.nodes, need.horizon.nodes))
    _sift_tests(sieve, fleet, need.tests)


def _sift_tests(sieve: Sieve, fleet: Fleet, tests: Sequence[NodeTest]) -> None:
    for test in tests:
        passing = fleet.attributes.passing(test, sieve.nodes)
        miss, notes = (
            partial(misses.of_node_test, fleet, test),
            partial(misses.lacking, fleet, test),
        )
        sieve.keep(str(test), passing, miss, notes)
        if not sieve.nodes:
            return


def _sift_amounts(sieve: Sieve, view: View, need: Need, *, free: bool) -> None:
    for what, gauge, amount in (
        ("CPU", view.cpu, need.cpu_mhz),
        ("memory", view.memory, need.memory_mib),
        ("disk", view.disk, need.disk_mib),
    ):
        label = f"{what} in use" if free else f"having too little {what}"
        nearest = partial(_nearest_amount, what, gauge, amount, free)
        sieve.keep(label, gauge.at_least(sieve.nodes, amount), nearest)


def _nearest_amount(what: str, gauge: Gauge, amount: int, free: bool, nodes: int) -> str:
    return misses.of_amount(what, amount, gauge.highest(nodes), free)


def _sift_own(sieve: Sieve, draft: Draft, remains: Remains, need: Need) -> None:
    slots = draft.fleet.roster.slots
    if remains.request.demand.system:
        done = [slots[name] for name in remains.nodes_done(need) if name in slots]
        done += [pick.slot for pick in draft.picks if pick.need is need]
        sieve.remove("having their instance", bitset(done))
    for limit in draft.limits(need):
        sieve.remove(str(limit.rule), limit.barred)
    sieve.remove(FILLED, draft.changed)


def _sift_service(sieve: Sieve, fleet: Fleet, need: Need) -> None:
    idle = fleet.idle()
    by_state: dict[str, int] = defaultdict(int)
    for slot in members(without(sieve.nodes, idle.open)):
        by_state[fleet.roster.machines[slot].node.unavailable.partition(" (")[0]] |= 1 << slot
    is_pinned = bool(need.gpus.allow_lists)  # then its GPUs are described one by one, elsewhere
    for state in sorted(by_state):
        notes = None if is_pinned else partial(_unavailable_nodes, fleet)
        sieve.remove(f"being {state}", by_state[state], notes=notes)
    ranking = fleet.rankings.rank(idle, need, sieve.nodes)
    examples = None if is_pinned else partial(_unavailable_gpus, fleet)
    sieve.keep("GPUs out of service", ranking.served | ranking.undecided, notes=examples)


def _unavailable_nodes(fleet: Fleet, nodes: int) -> list[str]:
    machines = (fleet.roster.machines[slot] for slot in fleet.roster.by_name.walk(nodes))
    return [
        f"{clipped(machine.name)} is {clipped(machine.node.unavailable)}."
        for machine in islice(machines, EXAMPLES)
    ]


def _unavailable_gpus(fleet: Fleet, nodes: int) -> Sequence[str]:
    machine = fleet.roster.machines[next(fleet.roster.by_name.walk(nodes))]
    sentences = (out_of_service(machine, gpu) for gpu in machine.gpus)
    return list(islice(filter(None, sentences), EXAMPLES))


def _sift_reserved(sieve: Sieve, fleet: Fleet, need: Need, reservation: Reservation | None) -> None:
    if reservation is None:
        return
    slots, now = fleet.roster.slots, fleet.now()
    reserved = bitset({slots[p.node] for p in reservation.placements if p.node in slots})
    with_room, _ = candidates(fleet, now, need, reserved & sieve.nodes)
    sieve.remove(
        f"the reservation for {reservation.job_name}, which is ahead in the queue",
        fleet.rankings.rank(now, need, with_room).served,
    )


def _sift_busy(sieve: Sieve, fleet: Fleet, now: View, need: Need) -> None:
    ranking = fleet.rankings.rank(now, need, now.gpus.at_least(sieve.nodes, need.gpus.count))
    sieve.remove(SEARCH_LIMIT, ranking.undecided)
    sieve.keep("GPUs in use", ranking.served, partial(_most_free, now, need))
    _sift_amounts(sieve, now, need, free=True)


def _most_free(now: View, need: Need, nodes: int) -> str:
    most, needed = now.gpus.highest(nodes), need.gpus.count
    if need.gpus.allow_lists or not 0 < most < needed:
        return ""
    return f"Nearest miss: needs {needed} free GPUs on one node; the most is {most}"

"""Filters the whole fleet through a group's rules, to show which rule excludes each node."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from gpuledger_agent.wire import Gpu
from scheduling.caching import cached
from scheduling.engine import allowance
from scheduling.engine.bitsets import NodeCounters, bitset, members, without
from scheduling.engine.capacity import View
from scheduling.engine.device_blocks import (
    FIRST_RULE_STEP,
    NAME_STEP,
    SHARE_STEP,
    SLICE_STEP,
    Block,
    GpuNeed,
    first_failure,
    without_nvlink,
)
from scheduling.engine.draft import Draft
from scheduling.engine.feasibility import candidates, eligible, listing_its_gpus, with_free_cards
from scheduling.engine.fleet import Fleet
from scheduling.engine.machine import Kind, Layout, Machine
from scheduling.engine.needs import Need
from scheduling.engine.node_tests import NodeTest
from scheduling.engine.planner import PendingWork
from scheduling.engine.promises import (
    Promised,
    bookings_against,
    by_start,
    places_against,
    promised_against,
)
from scheduling.engine.reasons import wording
from scheduling.engine.reasons.backfill import moment
from scheduling.engine.reasons.wording import (
    clipped,
    counted,
    is_model_words,
    listed,
    out_of_service,
)
from scheduling.engine.search import Attempt
from scheduling.engine.types import Request
from scheduling.spec.rules.evaluation import gpu_satisfies
from scheduling.spec.rules.language import is_about_ids
from scheduling.spec.types import Rule

SEARCH_LIMIT = "the search limit"

# These callbacks take the removed nodes, and are called only if their text will be shown.
NearMiss = Callable[[int], str]  # how near the nodes came, with no full stop; may be empty
Notes = Callable[[int], Sequence[str]]  # sentences that are true whatever other nodes have

NAMED_GPUS = "the GPUs that it names"
MODEL = "the device name"
COUNT = "having too few GPUs"
ONE_MODEL = "having too few GPUs of one model"
UNLINKED = "having too few GPUs that NVLink joins"
TOGETHER = "having too few GPUs for all its device blocks together"
SLICES = "offering MIG slices, not whole cards"
SMALL_CARDS = "having no card as large as its share"
BOOKED_GPUS = "having no GPU of its booking"
HANDED_OVER_ONLY = "taking only jobs that Nomad runs"
LIST_STEP, PASSED = 0, sys.maxsize
MAX_DIAGNOSED = 256  # the most escaped nodes that are diagnosed one by one

EXAMPLES = 2
MAX_NAMED_BOOKINGS = 3
FILLED = "being filled by its other instances"


class Removal(Struct, frozen=True):
    """The nodes that one rule excluded."""

    rule: str  # completes "ruled out by ..."
    nodes: int
    miss: NearMiss | None = None
    notes: Notes | None = None


class _Funnel:
    """A shrinking set of nodes, with a record of the rule that removed each."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes
        self._removals: dict[str, Removal] = {}

    @property
    def removals(self) -> list[Removal]:
        return list(self._removals.values())

    def keep(
        self, rule: str, nodes: int, miss: NearMiss | None = None, notes: Notes | None = None
    ) -> None:
        self.remove(rule, without(self.nodes, nodes), miss, notes)

    def remove(
        self, rule: str, nodes: int, miss: NearMiss | None = None, notes: Notes | None = None
    ) -> None:
        if nodes := nodes & self.nodes:
            self.nodes ^= nodes
            latest = Removal(clipped(rule), nodes, miss, notes)
            if earlier := self._removals.pop(rule, None):
                # Two device blocks have this rule, and one nearest miss would not describe both.
                latest = replace(latest, nodes=earlier.nodes | nodes, miss=None)
            self._removals[rule] = latest


class _Obstacle(Struct, frozen=True):
    """The first check that leaves a node with too few GPUs."""

    turn: tuple[int, int]  # the block's number, then the step's
    label: str
    needed: int = 0
    rule: Rule | None = None


class _Case(Struct, frozen=True):
    """The obstacle on one node or equivalence class, with the GPUs that it concerns."""

    obstacle: _Obstacle
    gpus: Sequence[Gpu] = ()  # the GPUs that a filter removed, or that were too few
    passed: int = 0  # how many GPUs passed that filter


def removals_of(
    evidence: Attempt, pending: PendingWork, need: Need
) -> tuple[list[Removal], list[Removal]]:
    """The permanent removals and the temporary removals, for the group's next instance."""
    draft, fleet = evidence.draft, evidence.draft.fleet
    lasting = _Funnel(fleet.roster.all_nodes)
    _filter_rules(lasting, fleet, need, pending.request)
    _filter_amounts(lasting, fleet, fleet.installed(), need, free=False)
    _filter_hardware(lasting, fleet, need)
    temporary = _Funnel(lasting.nodes)
    _filter_own_instances(temporary, draft, pending, need)
    if bound := evidence.upper_bounds.get(need.group.name):
        temporary.remove(str(bound.rule or FILLED), bound.nodes)
    _filter_out_of_service(temporary, fleet, need)
    if draft.view.counts_holds:
        _filter_promised(temporary, fleet, draft.view, need, pending.request)
        _filter_busy(temporary, fleet, draft.view, need)
    return lasting.removals, temporary.removals


def _filter_rules(funnel: _Funnel, fleet: Fleet, need: Need, request: Request) -> None:
    others = f"not being in the mirror {request.via}" if request.via else HANDED_OVER_ONLY
    funnel.keep(others, fleet.roster.nodes_for(request.via), notes=partial(_ways_via, fleet))
    funnel.keep(f"not being {request.only_node}", eligible(fleet, request))
    funnel.keep(
        BOOKED_GPUS if request.booking else NAMED_GPUS, listing_its_gpus(fleet, need, funnel.nodes)
    )
    _filter_tests(funnel, fleet, need.lookups)
    funnel.keep(SEARCH_LIMIT, fleet.roster.by_name.first(funnel.nodes, need.budget.nodes))
    _filter_tests(funnel, fleet, need.tests)


def _ways_via(fleet: Fleet, nodes: int) -> list[str]:
    mirrors = [each for each in fleet.roster.mirrors if nodes & fleet.roster.nodes_for(each)]
    return [f"To use Nomad's nodes, submit it via {listed(mirrors, 'or')}."] if mirrors else []


def _filter_tests(funnel: _Funnel, fleet: Fleet, tests: Sequence[NodeTest]) -> None:
    for test in tests:
        passing = fleet.attributes.passing(test, funnel.nodes)
        miss, notes = (
            partial(wording.of_node_test, fleet, test),
            partial(wording.lacking, fleet, test),
        )
        funnel.keep(wording.of_test(test), passing, miss, notes)
        if not funnel.nodes:
            return


def _filter_amounts(funnel: _Funnel, fleet: Fleet, view: View, need: Need, *, free: bool) -> None:
    for what, field, counters, amount in (
        ("CPU", "cpu_mhz", view.cpu, need.cpu_mhz),
        ("memory", "memory_mib", view.memory, need.memory_mib),
        ("disk", "disk_mib", view.disk, need.disk_mib),
    ):
        label = f"{what} in use" if free else f"having too little {what}"
        nearest = partial(_nearest_amount, what, counters, amount, free)
        notes = partial(wording.assumed, fleet, field)
        funnel.keep(label, counters.at_least(funnel.nodes, amount), nearest, notes)


def _nearest_amount(what: str, counters: NodeCounters, amount: int, free: bool, nodes: int) -> str:
    return wording.of_amount(what, amount, counters.highest(nodes), free)


def _filter_own_instances(funnel: _Funnel, draft: Draft, pending: PendingWork, need: Need) -> None:
    slots = draft.fleet.roster.slots
    if pending.request.demand.system:
        done = [slots[name] for name in pending.nodes_done(need) if name in slots]
        done += [pick.slot for pick in draft.picks if pick.need is need]
        funnel.remove("having their instance", bitset(done))
    for limit in draft.limits(need):
        funnel.remove(str(limit.rule), limit.barred)
    funnel.remove(FILLED, draft.changed)


def _filter_out_of_service(funnel: _Funnel, fleet: Fleet, need: Need) -> None:
    idle = fleet.idle()
    by_state: dict[str, int] = defaultdict(int)
    for slot in members(without(funnel.nodes, idle.open)):
        by_state[fleet.roster.machines[slot].node.unavailable.partition(" (")[0]] |= 1 << slot
    is_pinned = bool(need.gpus.allow_lists)  # `about_pins` describes named GPUs instead
    for state in sorted(by_state):
        notes = None if is_pinned else partial(_unavailable_nodes, fleet)
        funnel.remove(f"being {state}", by_state[state], notes=notes)
    ranking = fleet.rankings.rank(idle, need, funnel.nodes)
    examples = None if is_pinned else partial(_unavailable_gpus, fleet)
    funnel.keep("GPUs out of service", ranking.served | ranking.undecided, notes=examples)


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


def _filter_promised(
    funnel: _Funnel, fleet: Fleet, view: View, need: Need, request: Request
) -> None:
    """Removes the nodes that have room now, but only in what is promised to others."""
    if view is (now := fleet.now()):
        return
    kept = without(
        _with_room(fleet, now, need, funnel.nodes), _with_room(fleet, view, need, funnel.nodes)
    )
    slots, named, booked = fleet.roster.slots, 0, kept
    if (promised := promised_against(fleet.bookings, request)).bookings and promised.places:
        # A node that the bookings alone would leave room on is ruled out by a reservation.
        unreserved = fleet.beside(Promised(promised.bookings))
        booked = without(kept, _with_room(fleet, unreserved, need, kept))
        fleet.beside(promised)  # the caller's view is the same object
    for booking in sorted(bookings_against(fleet.bookings.values(), request), key=by_start):
        if nodes := booked & funnel.nodes & bitset(fleet.roster.listing(booking.uuids)):
            whose = f"the booking of {clipped(booking.owner, 60)}" if booking.owner else "a booking"
            period = f"from {moment(booking.starts)} to {moment(booking.ends)}"
            named += 1
            funnel.remove(
                f"{whose} {period}" if named <= MAX_NAMED_BOOKINGS else "other bookings", nodes
            )
    reserved: dict[str, set[int]] = defaultdict(set)
    for reservation, place, _ in places_against(request):
        if place.node in slots:
            reserved[reservation.job_name].add(slots[place.node])
    for name, places in reserved.items():
        rule = f"the reservation for {name}, which is ahead in the queue"
        funnel.remove(rule, kept & bitset(places))


def _with_room(fleet: Fleet, view: View, need: Need, nodes: int) -> int:
    return fleet.rankings.rank(view, need, candidates(fleet, view, need, nodes)[0]).served


def _filter_busy(funnel: _Funnel, fleet: Fleet, now: View, need: Need) -> None:
    nodes = with_free_cards(now, need, funnel.nodes)
    ranking = loose = fleet.rankings.rank(now, need, nodes)
    if need.gpus.nvlink:
        loose = fleet.rankings.rank(now, replace(need, gpus=without_nvlink(need.gpus)), nodes)
    funnel.remove(SEARCH_LIMIT, ranking.undecided)
    funnel.keep("GPUs in use", ranking.served | loose.served, partial(_most_free, now, need))
    funnel.keep("NVLink not joining the free GPUs", ranking.served)
    _filter_amounts(funnel, fleet, now, need, free=True)


def _most_free(now: View, need: Need, nodes: int) -> str:
    if (share := need.gpus.share_mib) and 0 < (left := now.shares.highest(nodes)) < share:
        return (
            f"Nearest miss: needs {wording.size(share, left)} of one card; the most that a shared "
            f"card has left is {wording.size(left, share)}"
        )
    most, needed = now.gpus.highest(nodes), need.gpus.count
    if need.gpus.allow_lists or not 0 < most < needed:
        return ""
    return f"Nearest miss: needs {needed} free GPUs on one node; the most is {most}"


def _filter_hardware(funnel: _Funnel, fleet: Fleet, need: Need) -> None:
    ranking = fleet.rankings.rank(fleet.installed(), need, funnel.nodes)
    nodes: dict[_Obstacle, int] = defaultdict(int)
    cases: dict[_Obstacle, list[_Case]] = defaultdict(list)
    unserved = without(funnel.nodes, ranking.served | ranking.undecided)
    for alike, case in _cases(fleet, need, unserved):
        nodes[case.obstacle] |= alike
        cases[case.obstacle].append(case)
    for obstacle in sorted(nodes, key=lambda each: each.turn):
        notes = _on_mixing_models if obstacle.label == ONE_MODEL else None
        funnel.remove(obstacle.label, nodes[obstacle], partial(_nearest, cases[obstacle]), notes)
    funnel.remove(SEARCH_LIMIT, ranking.undecided)


def _cases(fleet: Fleet, need: Need, nodes: int) -> Iterator[tuple[int, _Case]]:
    escaped = fleet.rankings.escaped_nodes(need.gpus, nodes)
    for cards, alike in fleet.installed().equivalence_classes(nodes ^ escaped):
        yield alike, _layout_case(need.gpus, cards.layout)
    most = min(MAX_DIAGNOSED, need.budget.solutions // 4)  # diagnosis repeats the rules
    diagnosed = fleet.roster.by_name.first(escaped, most)
    for slot in members(diagnosed):
        yield 1 << slot, _node_case(need.gpus, fleet.roster.machines[slot])
    if rest := escaped ^ diagnosed:
        yield rest, _Case(_Obstacle((len(need.gpus.blocks), 1), "its device rules"))


@cached(8, lambda need, layout: need.size)
def _layout_case(need: GpuNeed, layout: Layout) -> _Case:
    return _case(need, layout, layout.examples)


@cached(8, lambda need, machine: need.size)
def _node_case(need: GpuNeed, machine: Machine) -> _Case:
    if any(not block.required <= machine.listed_uuids() for block in need.blocks):
        return _Case(_Obstacle((-1, 0), NAMED_GPUS))
    return _case(need, machine.layout, machine.gpus)


def _case(need: GpuNeed, layout: Layout, gpus: Sequence[Gpu]) -> _Case:
    if not gpus:
        return _Case(_Obstacle((-1, 1), "having no GPU to offer"))
    for turn, block in enumerate(need.blocks):
        if case := _block_case(turn, block, layout, gpus):
            return case
    return _Case(_Obstacle((len(need.blocks), 0), TOGETHER, need.count), gpus)


def _block_case(turn: int, block: Block, layout: Layout, gpus: Sequence[Gpu]) -> _Case | None:
    if len(gpus) < block.count:
        return _Case(_Obstacle((turn, -1), COUNT, block.count), gpus)
    reached = list(map(partial(_step_reached, block), layout.kinds, gpus))
    step = sorted(reached)[-block.count]  # the furthest step that enough GPUs reach
    there = [gpu for gpu, at in zip(gpus, reached, strict=True) if at == step]
    if step != PASSED:
        label, rule = _step(block, step)
        passed = sum(at > step for at in reached)
        return _Case(_Obstacle((turn, step), label, block.count, rule), there, passed)
    if block.one_model and len(largest := _largest_model(there)) < block.count:
        return _Case(_Obstacle((turn, PASSED), ONE_MODEL, block.count), largest)
    if block.nvlink:
        cliques, _ = layout.topology.cliques
        sets = ([gpus[at] for at in members(each) if reached[at] == PASSED] for each in cliques)
        sets = (_largest_model(each) if each and block.one_model else each for each in sets)
        if len(largest := max(sets, key=len, default=[])) < block.count:
            return _Case(_Obstacle((turn, PASSED + 1), UNLINKED, block.count), largest)
    return None


def _step_reached(block: Block, kind: Kind, gpu: Gpu) -> int:
    allowance.check()
    if block.allowed is not None and gpu.uuid not in block.allowed:
        return LIST_STEP
    if (step := first_failure(block.kinds, kind)) is not None:
        return step
    steps = enumerate(block.id_rules, FIRST_RULE_STEP + len(block.kinds.rules))
    return next((step for step, rule in steps if not gpu_satisfies(rule, gpu)), PASSED)


def _step(block: Block, step: int) -> tuple[str, Rule | None]:
    kinds = block.kinds
    if step == SHARE_STEP:
        return SMALL_CARDS, None
    if step >= FIRST_RULE_STEP:
        rule = (*kinds.rules, *block.id_rules)[step - FIRST_RULE_STEP]
        return f'the model "{rule.right}"' if is_model_words(rule) else str(rule), rule
    name = "/".join([kinds.vendor, kinds.type, kinds.model]).strip("/")
    return {LIST_STEP: NAMED_GPUS, NAME_STEP: f"{MODEL} {name}", SLICE_STEP: SLICES}[step], None


def _largest_model(gpus: Sequence[Gpu]) -> list[Gpu]:
    by_model = defaultdict(list)
    for gpu in gpus:
        by_model[gpu.vendor, gpu.model].append(gpu)
    return max(by_model.values(), key=len)


def _nearest(cases: Sequence[_Case], _nodes: int) -> str:
    obstacle = cases[0].obstacle
    # Equivalent nodes share the same few example GPUs.
    gpus = {id(gpu): gpu for case in cases for gpu in case.gpus}.values()
    most, needs = max(len(case.gpus) for case in cases), counted(obstacle.needed, "GPU")
    passed = max(case.passed for case in cases)
    if passed and obstacle.label not in (NAMED_GPUS, SLICES):
        return (
            f"Nearest miss: needs {needs} on one node that match {clipped(obstacle.label)}; "
            f"the best node has {passed} of the {obstacle.needed}"
        )
    if obstacle.rule and not is_about_ids(obstacle.rule):
        return wording.of_device_rule(obstacle.rule, gpus)
    if obstacle.label == SMALL_CARDS:
        largest = max(gpu.memory_mib or 0 for gpu in gpus)
        has = f"has {wording.size(largest)}" if largest else "is of unknown size"
        return f"Nearest miss: the largest card that would do {has}"
    if obstacle.label.startswith(MODEL):
        names = sorted({f"{gpu.vendor}/gpu/{gpu.model}" for gpu in gpus})
        return f"The other devices are {listed(names)}"
    if obstacle.label == ONE_MODEL:
        return f"Nearest miss: needs {needs} of one model on one node; the most is {most}"
    if obstacle.label == UNLINKED and most > 1:
        return f"Nearest miss: needs {needs} on one node that NVLink joins; the most is {most}"
    if obstacle.label == UNLINKED:
        return "No NVLink is known between the GPUs that would do"
    if obstacle.label == COUNT or (obstacle.label == TOGETHER and most < obstacle.needed):
        return f"Nearest miss: needs {needs} on one node; the most is {most}"
    return ""


def _on_mixing_models(_nodes: int) -> list[str]:
    return ["A Nomad device block is served from one model. To mix models, use a block for each."]

"""Takes the whole fleet through a group's rules, to show where each node drops out."""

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
    SLICE_STEP,
    Block,
    GpuNeed,
    first_failure,
)
from scheduling.engine.draft import Draft
from scheduling.engine.feasibility import candidates, eligible, listing_its_gpus
from scheduling.engine.fleet import Fleet
from scheduling.engine.machine import Kind, Layout, Machine
from scheduling.engine.needs import Need
from scheduling.engine.node_tests import NodeTest
from scheduling.engine.planner import Remains
from scheduling.engine.reasons import wording
from scheduling.engine.reasons.wording import (
    clipped,
    counted,
    is_model_words,
    listed,
    out_of_service,
)
from scheduling.engine.search import Attempt
from scheduling.engine.types import Reservation
from scheduling.spec.rules.evaluation import gpu_satisfies
from scheduling.spec.rules.language import is_about_ids
from scheduling.spec.types import Rule

SEARCH_LIMIT = "the search limit"

# Each is given the nodes removed, and is called only if it will be shown.
NearMiss = Callable[[int], str]  # how near they came, with no full stop; it may say nothing
Notes = Callable[[int], Sequence[str]]  # sentences that are true whatever other nodes have

NAMED_GPUS = "the GPUs that it names"
MODEL = "the device name"
COUNT = "having too few GPUs"
ONE_MODEL = "having too few GPUs of one model"
TOGETHER = "having too few GPUs for all its device blocks together"
SLICES = "offering MIG slices, not whole cards"
LIST_STEP, PASSED = 0, sys.maxsize
MAX_DIAGNOSED = 256  # of the nodes that have to be looked at one by one

EXAMPLES = 2
FILLED = "being filled by its other instances"


class Removal(Struct, frozen=True):
    rule: str  # completes "ruled out by ..."
    nodes: int
    miss: NearMiss | None = None
    notes: Notes | None = None


class Sieve:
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
                # A later device block has the same rule, and the miss would not cover both.
                latest = replace(latest, nodes=earlier.nodes | nodes, miss=None)
            self._removals[rule] = latest


class Obstacle(Struct, frozen=True):
    """The first thing that leaves a node too few GPUs."""

    turn: tuple[int, int]  # block, then step
    label: str
    needed: int = 0
    rule: Rule | None = None


class _Case(Struct, frozen=True):
    obstacle: Obstacle
    gpus: Sequence[Gpu] = ()  # those that a filter removed, or those that were too few
    passed: int = 0  # how many got through that filter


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
    sieve.keep(SEARCH_LIMIT, fleet.roster.by_name.first(sieve.nodes, need.budget.nodes))
    _sift_tests(sieve, fleet, need.tests)


def _sift_tests(sieve: Sieve, fleet: Fleet, tests: Sequence[NodeTest]) -> None:
    for test in tests:
        passing = fleet.attributes.passing(test, sieve.nodes)
        miss, notes = (
            partial(wording.of_node_test, fleet, test),
            partial(wording.lacking, fleet, test),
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


def _nearest_amount(what: str, gauge: NodeCounters, amount: int, free: bool, nodes: int) -> str:
    return wording.of_amount(what, amount, gauge.highest(nodes), free)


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


def sift_hardware(sieve: Sieve, fleet: Fleet, need: Need) -> None:
    ranking = fleet.rankings.rank(fleet.installed(), need, sieve.nodes)
    nodes: dict[Obstacle, int] = defaultdict(int)
    cases: dict[Obstacle, list[_Case]] = defaultdict(list)
    unserved = without(sieve.nodes, ranking.served | ranking.undecided)
    for alike, case in _cases(fleet, need, unserved):
        nodes[case.obstacle] |= alike
        cases[case.obstacle].append(case)
    for obstacle in sorted(nodes, key=lambda each: each.turn):
        notes = _on_mixing_models if obstacle.label == ONE_MODEL else None
        sieve.remove(obstacle.label, nodes[obstacle], partial(_nearest, cases[obstacle]), notes)
    sieve.remove(SEARCH_LIMIT, ranking.undecided)


def _cases(fleet: Fleet, need: Need, nodes: int) -> Iterator[tuple[int, _Case]]:
    apart = fleet.rankings.singled_out(need.gpus, nodes)
    for cards, alike in fleet.installed().look_alikes(nodes ^ apart):
        yield alike, _plain_case(need.gpus, cards.layout)
    most = min(MAX_DIAGNOSED, need.budget.solutions // 4)  # their rules are judged over again
    diagnosed = fleet.roster.by_name.first(apart, most)
    for slot in members(diagnosed):
        yield 1 << slot, _own_case(need.gpus, fleet.roster.machines[slot])
    if rest := apart ^ diagnosed:
        yield rest, _Case(Obstacle((len(need.gpus.blocks), 1), "its device rules"))


@cached(8, lambda need, layout: need.size)
def _plain_case(need: GpuNeed, layout: Layout) -> _Case:
    return _case(need, layout, layout.examples)


@cached(8, lambda need, machine: need.size)
def _own_case(need: GpuNeed, machine: Machine) -> _Case:
    if any(not block.required <= machine.listed_uuids() for block in need.blocks):
        return _Case(Obstacle((-1, 0), NAMED_GPUS))
    return _case(need, machine.layout, machine.gpus)


def _case(need: GpuNeed, layout: Layout, gpus: Sequence[Gpu]) -> _Case:
    if not gpus:
        return _Case(Obstacle((-1, 1), "having no GPU to offer"))
    for turn, block in enumerate(need.blocks):
        if case := _block_case(turn, block, layout, gpus):
            return case
    return _Case(Obstacle((len(need.blocks), 0), TOGETHER, need.count), gpus)


def _block_case(turn: int, block: Block, layout: Layout, gpus: Sequence[Gpu]) -> _Case | None:
    if len(gpus) < block.count:
        return _Case(Obstacle((turn, -1), COUNT, block.count), gpus)
    reached = list(map(partial(_step_reached, block), layout.kinds, gpus))
    step = sorted(reached)[-block.count]  # the furthest that enough of them get
    there = [gpu for gpu, at in zip(gpus, reached, strict=True) if at == step]
    if step != PASSED:
        label, rule = _step(block, step)
        passed = sum(at > step for at in reached)
        return _Case(Obstacle((turn, step), label, block.count, rule), there, passed)
    if block.one_model and len(largest := _largest_model(there)) < block.count:
        return _Case(Obstacle((turn, PASSED), ONE_MODEL, block.count), largest)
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
    # Look-alike nodes repeat the same few examples.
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
    if obstacle.label.startswith(MODEL):
        names = sorted({f"{gpu.vendor}/gpu/{gpu.model}" for gpu in gpus})
        return f"The other devices are {listed(names)}"
    if obstacle.label == ONE_MODEL:
        return f"Nearest miss: needs {needs} of one model on one node; the most is {most}"
    if obstacle.label == COUNT or (obstacle.label == TOGETHER and most < obstacle.needed):
        return f"Nearest miss: needs {needs} on one node; the most is {most}"
    return ""


def _on_mixing_models(_nodes: int) -> list[str]:
    return ["A Nomad device block is served from one model. To mix models, use a block for each."]

"""Why a node's GPUs could not serve an instance even if all of them were free."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial

from msgspec import Struct

from gpuledger_agent.uuids import is_slice
from gpuledger_agent.wire import Gpu
from scheduling.engine.bitsets import members, without
from scheduling.engine.cards.blocks import Block, GpuNeed
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.reasons import misses
from scheduling.engine.reasons.sieve import SEARCH_LIMIT, Sieve
from scheduling.engine.reasons.wording import counted, listed
from scheduling.engine.snapshot.layout import Layout
from scheduling.engine.snapshot.machine import Machine
from scheduling.spec.rules.devices import gpu_satisfies
from scheduling.spec.rules.targets import is_about_ids
from scheduling.spec.types import Rule

NAMED_GPUS = "the GPUs that it names"
MODEL = "the device name"
COUNT = "having too few GPUs"
ONE_MODEL = "having too few GPUs of one model"
TOGETHER = "having too few GPUs for all its device blocks together"
MAX_DIAGNOSED = 256  # of the nodes that have to be looked at one by one


class Obstacle(Struct, frozen=True):
    """The first thing that leaves a node too few GPUs."""

    turn: tuple[int, int]  # block, then step
    label: str
    needed: int = 0
    rule: Rule | None = None


class _Case(Struct, frozen=True):
    obstacle: Obstacle
    gpus: Sequence[Gpu] = ()  # those that a filter removed, or those that were too few


def sift_hardware(sieve: Sieve, fleet: Fleet, need: Need) -> None:
    ranking = fleet.rankings.rank(fleet.installed(), need, sieve.nodes)
    nodes: dict[Obstacle, int] = defaultdict(int)
    cases: dict[Obstacle, list[_Case]] = defaultdict(list)
    unserved = without(sieve.nodes, ranking.served | ranking.undecided)
    for alike, case in _cases(fleet, need.gpus, unserved):
        nodes[case.obstacle] |= alike
        cases[case.obstacle].append(case)
    for obstacle in sorted(nodes, key=lambda each: each.turn):
        sieve.remove(obstacle.label, nodes[obstacle], partial(_nearest, cases[obstacle]))
    sieve.remove(SEARCH_LIMIT, ranking.undecided)


def _cases(fleet: Fleet, need: GpuNeed, nodes: int) -> Iterator[tuple[int, _Case]]:
    apart = fleet.rankings.singled_out(need, nodes)
    for cards, alike in fleet.installed().look_alikes(nodes ^ apart):
        yield alike, _plain_case(need, cards.layout)
    for _, slot in zip(range(MAX_DIAGNOSED), fleet.roster.by_name.walk(apart), strict=False):
        yield 1 << slot, _own_case(need, fleet.roster.machines[slot])
        apart ^= 1 << slot
    if apart:
        yield apart, _Case(Obstacle((len(need.blocks), 1), "its device rules"))


@lru_cache(maxsize=4096)
def _plain_case(need: GpuNeed, layout: Layout) -> _Case:
    return _case(need, [kind.example for kind, cards in layout.kinds for _ in members(cards)])


def _own_case(need: GpuNeed, machine: Machine) -> _Case:
    if any(not block.required <= machine.listed_uuids() for block in need.blocks):
        return _Case(Obstacle((-1, 0), NAMED_GPUS))
    return _case(need, machine.gpus)


def _case(need: GpuNeed, gpus: Sequence[Gpu]) -> _Case:
    if not gpus:
        return _Case(Obstacle((-1, 1), "having no GPU to offer"))
    for turn, block in enumerate(need.blocks):
        if case := _block_case(turn, block, gpus):
            return case
    return _Case(Obstacle((len(need.blocks), 0), TOGETHER, need.count), gpus)


def _block_case(turn: int, block: Block, gpus: Sequence[Gpu]) -> _Case | None:
    if not block.count:
        return _Case(Obstacle((turn, 0), "a device block with count = 0"))
    if len(gpus) < block.count:
        return _Case(Obstacle((turn, 0), COUNT, block.count), gpus)
    filters = list(_filters(block))
    for step, (label, rule, passes) in enumerate(filters, 1):
        kept = [gpu for gpu in gpus if passes(gpu)]
        if len(kept) < block.count:
            failed = [gpu for gpu in gpus if not passes(gpu)]
            return _Case(Obstacle((turn, step), label, block.count, rule), failed)
        gpus = kept
    if block.one_model and len(largest := _largest_model(gpus)) < block.count:
        return _Case(Obstacle((turn, len(filters) + 1), ONE_MODEL, block.count), largest)
    return None


def _filters(block: Block) -> Iterator[tuple[str, Rule | None, Callable[[Gpu], bool]]]:
    kinds, allowed = block.kinds, block.allowed
    if allowed is not None:
        yield NAMED_GPUS, None, lambda gpu: gpu.uuid in allowed
    name = "/".join([kinds.vendor, kinds.type, kinds.model]).strip("/")
    yield f"{MODEL} {name}", None, kinds.has_name_of
    if not kinds.takes_slices:
        yield "offering MIG slices, not whole cards", None, lambda gpu: not is_slice(gpu.uuid)
    for rule in (*kinds.rules, *block.id_rules):
        yield str(rule), rule, partial(gpu_satisfies, rule)


def _largest_model(gpus: Sequence[Gpu]) -> list[Gpu]:
    by_model = defaultdict(list)
    for gpu in gpus:
        by_model[gpu.vendor, gpu.model].append(gpu)
    return max(by_model.values(), key=len)


def _nearest(cases: Sequence[_Case], _nodes: int) -> list[str]:
    obstacle = cases[0].obstacle
    gpus = [gpu for case in cases for gpu in case.gpus]
    most, needs = max(len(case.gpus) for case in cases), counted(obstacle.needed, "GPU")
    if obstacle.rule and not is_about_ids(obstacle.rule):
        return misses.of_device_rule(obstacle.rule, gpus)
    if obstacle.label.startswith(MODEL):
        names = sorted({f"{gpu.vendor}/gpu/{gpu.model}" for gpu in gpus})
        return [f"The other devices are {listed(names)}."]
    if obstacle.label == ONE_MODEL:
        return [
            f"A Nomad device block is served from one model: it needs {needs}, and the most of "
            f"one model on a node is {most}. To mix models, use a block for each."
        ]
    if obstacle.label == COUNT or (obstacle.label == TOGETHER and most < obstacle.needed):
        return [f"Nearest miss: needs {needs} on one node; the most is {most}."]
    return []

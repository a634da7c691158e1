"""Why a node's GPUs could not serve an instance even if all of them were free."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import Struct

from gpuledger_agent.wire import Gpu
from scheduling.caching import cached
from scheduling.engine import allowance
from scheduling.engine.bitsets import members, without
from scheduling.engine.cards.blocks import (
    FIRST_RULE_STEP,
    NAME_STEP,
    SLICE_STEP,
    Block,
    GpuNeed,
    first_failure,
)
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need
from scheduling.engine.reasons import misses
from scheduling.engine.reasons.pins import is_model_words
from scheduling.engine.reasons.sieve import SEARCH_LIMIT, Sieve
from scheduling.engine.reasons.wording import clipped, counted, listed
from scheduling.engine.snapshot.layout import Kind, Layout
from scheduling.engine.snapshot.machine import Machine
from scheduling.spec.rules.devices import gpu_satisfies
from scheduling.spec.rules.targets import is_about_ids
from scheduling.spec.types import Rule

NAMED_GPUS = "the GPUs that it names"
MODEL = "the device name"
COUNT = "having too few GPUs"
ONE_MODEL = "having too few GPUs of one model"
TOGETHER = "having too few GPUs for all its device blocks together"
SLICES = "offering MIG slices, not whole cards"
LIST_STEP, PASSED = 0, sys.maxsize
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
    passed: int = 0  # how many got through that filter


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
    most = min(MAX_DIAGNOSED, need.horizon.solutions // 4)  # their rules are judged over again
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
        return misses.of_device_rule(obstacle.rule, gpus)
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

"""What one instance of each group needs, with the job's and its tasks' rules folded in."""

from functools import lru_cache

from msgspec import Struct

from scheduling.engine.cards.blocks import GpuNeed, gpu_need_of
from scheduling.engine.node_tests import HasDriver, InDatacenter, InPool, MeetsRule, NodeTest
from scheduling.spec.rules.operators import DISTINCT
from scheduling.spec.types import Affinity, Demand, Group, Rule, Spread


class Distinct(Struct, frozen=True):
    """At most `limit` instances for each value of an attribute, or on each node if it has none."""

    attribute: str
    limit: int
    whole_job: bool

    def __str__(self) -> str:
        if not self.attribute:
            return "distinct_hosts"
        return f"distinct_property {self.attribute} (at most {self.limit} for each value)"


class Need(Struct, frozen=True):
    group: Group
    cpu_mhz: int
    memory_mib: int
    disk_mib: int
    gpus: GpuNeed
    tests: tuple[NodeTest, ...]
    distinct: tuple[Distinct, ...]
    affinities: tuple[Affinity, ...]
    spreads: tuple[Spread, ...]


@lru_cache(maxsize=16_384)
def needs_of(demand: Demand) -> tuple[Need, ...]:
    return tuple(_need_of(demand, group) for group in demand.groups if group.count)


def _need_of(demand: Demand, group: Group) -> Need:
    tasks = group.tasks
    distinct = [*_distinct(demand.constraints, True), *_distinct(group.constraints, False)]
    of_tasks = (affinity for task in tasks for affinity in task.affinities)
    return Need(
        group=group,
        cpu_mhz=sum(task.cpu_mhz for task in tasks),
        memory_mib=sum(task.memory_mib for task in tasks),
        disk_mib=group.disk_mib,
        gpus=gpu_need_of(device for task in tasks for device in task.devices),
        tests=_tests(demand, group),
        distinct=tuple(dict.fromkeys(distinct)),
        affinities=(*demand.affinities, *group.affinities, *of_tasks),
        spreads=(*demand.spreads, *group.spreads),
    )


def _tests(demand: Demand, group: Group) -> tuple[NodeTest, ...]:
    tests: list[NodeTest] = []
    if demand.pool != "all":
        tests.append(InPool(demand.pool))
    if demand.datacenters and "*" not in demand.datacenters:
        tests.append(InDatacenter(demand.datacenters))
    tests += [HasDriver(task.driver) for task in group.tasks if task.driver]
    rules = [*demand.constraints, *group.constraints]
    rules += [rule for task in group.tasks for rule in task.constraints]
    tests += [MeetsRule(rule) for rule in rules if rule.operator not in DISTINCT]
    return tuple(dict.fromkeys(tests))


def _distinct(rules: tuple[Rule, ...], whole_job: bool) -> list[Distinct]:
    found = []
    for rule in rules:
        if rule.operator == "distinct_property":
            found.append(Distinct(rule.left, int(rule.right or 1), whole_job))
        elif rule.operator == "distinct_hosts" and rule.right != "false":
            found.append(Distinct("", 1, whole_job))
    return found

"""A placer that tries every placement and keeps those that the checker accepts."""

from itertools import combinations, product

from msgspec.structs import replace

from scheduling.engine.checker import block_violations, violations
from scheduling.engine.types import Placement


def further_placements(world, placements=()):
    """Every valid way to place one more instance, on top of the given placements."""
    demand = replace(world.request.demand, all_at_once=False)
    request = replace(world.request, demand=demand)
    waiting = waiting_instances(world, placements)
    for group, node in product(demand.groups, world.nodes):
        instances = [0] if demand.system else [i for name, i in waiting if name == group.name]
        for instance in instances[:1]:
            for candidate in _candidates(group, instance, node.description):
                if not violations(world.nodes, world.holds, request, [*placements, candidate]):
                    yield candidate


def waiting_instances(world, placements=()):
    """The (group, instance) pairs that still wait. Not for system jobs."""
    request = world.request
    own = [hold.placement for hold in world.holds if hold.job == request.job]
    done = {(each.group, each.instance) for each in (*own, *request.finished, *placements)}
    wanted = [(group.name, i) for group in request.demand.groups for i in range(group.count)]
    return [instance for instance in wanted if instance not in done]


def _candidates(group, instance, node):
    uuids = [gpu.uuid for gpu in node.fingerprint.gpus]

    def choices(block):
        sets = combinations(uuids, block.count)
        return [chosen for chosen in sets if not any(block_violations(block, node, chosen))]

    for by_task in product(*(product(*map(choices, task.devices)) for task in group.tasks)):
        yield Placement(
            group.name,
            instance,
            node.name,
            {task.name: blocks for task, blocks in zip(group.tasks, by_task, strict=True)},
            cpu_mhz=sum(task.cpu_mhz for task in group.tasks),
            memory_mib=sum(task.memory_mib for task in group.tasks),
            disk_mib=group.disk_mib,
        )

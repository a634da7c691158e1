"""Checks a plan against its job, one simple test at a time.

The checker is meant to be obviously right rather than quick. It shares only the rule language with
the planner, so that a fault in the planner's caches or search cannot hide here too.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from gpuledger_agent.uuids import is_slice
from gpuledger_agent.wire import Gpu, NodeDescription
from scheduling.engine.types import Hold, Node, Placement, Request
from scheduling.spec.rules.evaluation import (
    gpu_satisfies,
    listed_uuids,
    node_satisfies,
    node_value,
    required_uuids,
)
from scheduling.spec.rules.language import DISTINCT
from scheduling.spec.types import Demand, DeviceRequest, Group, Rule


def violations(
    nodes: Iterable[Node], holds: Iterable[Hold], request: Request, placements: Iterable[Placement]
) -> list[str]:
    """Everything that is wrong with adding these placements to the fleet; empty if nothing is."""
    fleet = {node.description.name: node for node in nodes}
    groups = {group.name: group for group in request.demand.groups}
    held, new = list(holds), list(placements)
    if strays := [p for p in new if p.node not in fleet or p.group not in groups]:
        return [f"there is no group {p.group} or no node {p.node}" for p in strays]
    own = [hold.placement for hold in held if hold.job == request.job]
    found = [
        *_capacity(fleet, [hold.placement for hold in held], new),
        *_instances(request, own, new),
        *_quota(request, new),
    ]
    for placement in new:
        group, node = groups[placement.group], fleet[placement.node]
        found += _availability(request, node, held, placement)
        found += _suitability(request.demand, group, node.description)
        found += _shape(group, node.description, placement)
        for rule in request.demand.constraints:
            found += _distinctness(rule, placement, own + new, fleet)
        for rule in group.constraints:
            siblings = [other for other in own + new if other.group == group.name]
            found += _distinctness(rule, placement, siblings, fleet)
    return list(dict.fromkeys(found))


def block_violations(
    block: DeviceRequest, node: NodeDescription, uuids: Sequence[str]
) -> Iterator[str]:
    """The ways in which these GPUs fail one device block. Holders and health are not checked."""
    present = {gpu.uuid: gpu for gpu in node.fingerprint.gpus}
    required = {uuid for rule in block.constraints for uuid in required_uuids(rule)}
    if len(uuids) != block.count:
        yield f"a block of {block.count} was given {len(uuids)} GPUs"
    for uuid in sorted({*uuids, *required} - present.keys()):
        yield f"{uuid} is not on {node.name}"
    gpus = [present[uuid] for uuid in uuids if uuid in present]
    # If the set_contains lists together name exactly `count` cards, the block means those cards.
    pinned = len(required) == block.count and required == set(uuids)
    rules = [rule for rule in block.constraints if not (pinned and required_uuids(rule))]
    lists = [listed for rule in block.constraints if (listed := listed_uuids(rule)) is not None]
    for gpu in gpus:
        yield from _gpu_kind(block, gpu, named=any(gpu.uuid in listed for listed in lists))
        yield from (f"{gpu.uuid} fails {rule}" for rule in rules if not gpu_satisfies(rule, gpu))
    named_exactly = pinned or (lists and frozenset.intersection(*lists) == set(uuids))
    if block.one_model and not named_exactly and len({(g.vendor, g.model) for g in gpus}) > 1:
        yield f"{', '.join(uuids)} are not of one model"


def _gpu_kind(block: DeviceRequest, gpu: Gpu, *, named: bool) -> Iterator[str]:
    for wanted, actual in (block.vendor, gpu.vendor), (block.type, "gpu"), (block.model, gpu.model):
        if wanted and wanted != actual:
            yield f"{gpu.uuid} is {actual}, not {wanted}"
    if is_slice(gpu.uuid) and not (block.slices == "any" or (block.slices == "named" and named)):
        yield f"{gpu.uuid} is a MIG slice that was not asked for"


def _shape(group: Group, node: NodeDescription, placement: Placement) -> Iterator[str]:
    cpu = sum(task.cpu_mhz for task in group.tasks)
    memory = sum(task.memory_mib for task in group.tasks)
    booked = placement.cpu_mhz, placement.memory_mib, placement.disk_mib
    if booked != (cpu, memory, group.disk_mib):
        yield f"{group.name} does not book the CPU, memory and disk that it asks for"
    for name in sorted(placement.gpus.keys() - {task.name for task in group.tasks}):
        yield f"{group.name} has no task {name}"
    for task in group.tasks:
        given = placement.gpus.get(task.name, ())
        if len(given) != len(task.devices):
            yield f"{task.name} has {len(task.devices)} device blocks, not {len(given)}"
        for block, uuids in zip(task.devices, given, strict=False):
            yield from block_violations(block, node, uuids)


def _availability(
    request: Request, node: Node, holds: list[Hold], placement: Placement
) -> Iterator[str]:
    if node.unavailable:
        yield f"{placement.node} is {node.unavailable}"
    if request.only_node not in (None, placement.node):
        yield f"{placement.node} is not {request.only_node}"
    gpus = node.description.fingerprint.gpus
    faulty = {gpu.uuid for gpu in gpus if gpu.fault}
    for gpu in (gpu for gpu in gpus if gpu.uuid in placement.uuids):
        if gpu.uuid in faulty or gpu.parent in faulty:
            yield f"{gpu.uuid} is unhealthy"
        if gpu.uuid in node.withheld or gpu.parent in node.withheld:
            yield f"{gpu.uuid} is withheld"
        if any(gpu.parent in hold.placement.uuids for hold in holds):
            yield f"{gpu.uuid} is a slice of a card that is held whole"
        if gpu.mig_enabled or any(other.parent == gpu.uuid for other in gpus):
            yield f"{gpu.uuid} is split into MIG slices"


def _suitability(demand: Demand, group: Group, node: NodeDescription) -> Iterator[str]:
    patterns = [p.replace("[", "[[]").replace("?", "[?]") for p in demand.datacenters]
    if patterns and not any(fnmatchcase(node.labels.datacenter, p) for p in patterns):
        yield f"{node.name} is in the wrong datacenter"
    if demand.pool not in ("all", node.labels.pool):
        yield f"{node.name} is in the wrong pool"
    rules = [*demand.constraints, *group.constraints]
    for task in group.tasks:
        rules += task.constraints
        if task.driver and task.driver not in node.fingerprint.host.drivers:
            yield f"{node.name} lacks the driver {task.driver}"
    for rule in rules:
        if rule.operator not in DISTINCT and not node_satisfies(rule, node):
            yield f"{node.name} fails {rule}"


def _distinctness(
    rule: Rule, placement: Placement, scope: list[Placement], fleet: Mapping[str, Node]
) -> Iterator[str]:
    """`scope` is every instance that the rule counts, including `placement`."""
    names = [other.node for other in scope]
    is_on = rule.operator == "distinct_hosts" and rule.right != "false"
    if is_on and names.count(placement.node) > 1:
        yield f"{placement.node} breaks distinct_hosts"
    if rule.operator == "distinct_property":
        value = node_value(rule.left, fleet[placement.node].description)
        values = [node_value(rule.left, fleet[name].description) for name in names if name in fleet]
        if value is None or values.count(value) > int(rule.right):
            yield f"{placement.node} breaks {rule}"


def _capacity(
    fleet: Mapping[str, Node], held: list[Placement], new: list[Placement]
) -> Iterator[str]:
    holders = Counter(uuid for placement in held + new for uuid in placement.uuids)
    for placement in new:
        yield from (f"{uuid} has two holders" for uuid in placement.uuids if holders[uuid] > 1)
        host = fleet[placement.node].description.fingerprint.host
        here = [other for other in held + new if other.node == placement.node]
        for resource in ("cpu_mhz", "memory_mib", "disk_mib"):
            used = sum(getattr(other, resource) for other in here)
            # A request for zero fits even on a node whose allocations hold more than it has.
            if getattr(placement, resource) and used > getattr(host, resource):
                yield f"{placement.node} is short of {resource}"


def _instances(request: Request, own: list[Placement], new: list[Placement]) -> Iterator[str]:
    demand = request.demand

    def identity(placement: Placement) -> tuple[str, str | int]:
        return placement.group, placement.node if demand.system else placement.instance

    counts = {group.name: group.count for group in demand.groups}
    times_placed = Counter(map(identity, [*request.finished, *own, *new]))
    for placement in new:
        if times_placed[identity(placement)] > 1:
            yield f"{placement.group}[{placement.instance}] is placed again"
        if placement.instance not in range(counts[placement.group]):
            yield f"{placement.group} has no instance {placement.instance}"
    wanted = {(name, instance) for name, count in counts.items() for instance in range(count)}
    if demand.all_at_once and new and not demand.system and wanted - times_placed.keys():
        yield "an all_at_once job is placed in part"


def _quota(request: Request, new: list[Placement]) -> Iterator[str]:
    taken = sum(len(placement.uuids) for placement in new)
    if request.quota and taken and request.quota.held + taken > request.quota.limit:
        yield f"{request.quota.team} goes over its quota"

"""Checks a plan against its job, one simple test at a time.

The checker is meant to be obviously right rather than quick. It shares only the rule language with
the planner, so that a fault in the planner's caches or search cannot hide here too.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from fnmatch import fnmatchcase
from fractions import Fraction
from itertools import combinations

from gpuledger_agent.uuids import is_slice
from gpuledger_agent.wire import Gpu, NodeDescription
from scheduling.engine.types import Booking, Eviction, Hold, Node, Placement, Request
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
    nodes: Iterable[Node],
    holds: Iterable[Hold],
    request: Request,
    placements: Iterable[Placement],
    bookings: Collection[Booking] = (),
) -> list[str]:
    """Everything that is wrong with adding these placements to the fleet; empty if nothing is."""
    fleet = {node.description.name: node for node in nodes}
    groups = {group.name: group for group in request.demand.groups}
    held, new = list(holds), list(placements)
    if strays := [p for p in new if p.node not in fleet or p.group not in groups]:
        return [f"there is no group {p.group} or no node {p.node}" for p in strays]
    own = [hold.placement for hold in held if hold.job == request.job]
    booked = {uuid for each in bookings if each.id == request.booking for uuid in each.uuids}
    found = [
        *_capacity(fleet, [*(hold.placement for hold in held), *_reserved(request)], new),
        *_instances(request, own, new),
        *_quota(request, new),
    ]
    for placement in new:
        group, node = groups[placement.group], fleet[placement.node]
        found += _availability(request, node, held, placement)
        found += _suitability(request.demand, group, node.description)
        found += _shape(group, node.description, placement, booked)
        found += _bookings(request, bookings, node.description, placement)
        for rule in request.demand.constraints:
            found += _distinctness(rule, placement, own + new, fleet)
        for rule in group.constraints:
            siblings = [other for other in own + new if other.group == group.name]
            found += _distinctness(rule, placement, siblings, fleet)
    return list(dict.fromkeys(found))


def eviction_violations(
    nodes: Collection[Node],
    holds: Collection[Hold],
    request: Request,
    victims: Sequence[Collection[str]],
    eviction: Eviction,
    bookings: Collection[Booking] = (),
) -> list[str]:
    """Everything that is wrong with an eviction. `holds` leaves out those that go anyway."""

    def problems_without(gone: set[str]) -> list[str]:
        staying = [hold for hold in holds if hold.allocation not in gone]
        return violations(nodes, staying, request, eviction.placements, bookings)

    evicted = set(eviction.allocations)
    chosen = [set(victim) for victim in victims if evicted.issuperset(victim)]
    found = problems_without(evicted)
    found += [f"{each} may not be evicted so" for each in sorted(evicted.difference(*chosen))]
    spared = (victim for victim in chosen if not problems_without(evicted - victim))
    return found + [f"{', '.join(sorted(victim))} is evicted in vain" for victim in spared]


def block_violations(
    block: DeviceRequest, node: NodeDescription, uuids: Sequence[str], booked: Collection[str] = ()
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
        yield from _gpu_kind(block, gpu, named=any(gpu.uuid in each for each in (*lists, booked)))
        yield from (f"{gpu.uuid} fails {rule}" for rule in rules if not gpu_satisfies(rule, gpu))
    named_exactly = pinned or (lists and frozenset.intersection(*lists) == set(uuids))
    if block.one_model and not named_exactly and len({(g.vendor, g.model) for g in gpus}) > 1:
        yield f"{', '.join(uuids)} are not of one model"
    for one, other in combinations(gpus, 2) if block.nvlink else ():
        if other.uuid not in one.nvlinks and one.uuid not in other.nvlinks:
            yield f"{one.uuid} has no known NVLink to {other.uuid}"


def _gpu_kind(block: DeviceRequest, gpu: Gpu, *, named: bool) -> Iterator[str]:
    for wanted, actual in (block.vendor, gpu.vendor), (block.type, "gpu"), (block.model, gpu.model):
        if wanted and wanted != actual:
            yield f"{gpu.uuid} is {actual}, not {wanted}"
    if is_slice(gpu.uuid) and not (block.slices == "any" or (block.slices == "named" and named)):
        yield f"{gpu.uuid} is a MIG slice that was not asked for"


def _shape(
    group: Group, node: NodeDescription, placement: Placement, booked: Collection[str]
) -> Iterator[str]:
    cpu = sum(task.cpu_mhz for task in group.tasks)
    memory = sum(task.memory_mib for task in group.tasks)
    if (placement.cpu_mhz, placement.memory_mib, placement.disk_mib) != (
        cpu,
        memory,
        group.disk_mib,
    ):
        yield f"{group.name} does not book the CPU, memory and disk that it asks for"
    share = next((block.memory_mib for task in group.tasks for block in task.devices), None)
    sizes = [gpu.memory_mib for gpu in node.fingerprint.gpus if gpu.uuid in placement.uuids]
    if placement.gpu_memory_mib != share or (share and [placement.card_mib] != sizes):
        yield f"{group.name} does not have the share that it asks for"
    for name in sorted(placement.gpus.keys() - {task.name for task in group.tasks}):
        yield f"{group.name} has no task {name}"
    for task in group.tasks:
        given = placement.gpus.get(task.name, ())
        if len(given) != len(task.devices):
            yield f"{task.name} has {len(task.devices)} device blocks, not {len(given)}"
        for block, uuids in zip(task.devices, given, strict=False):
            yield from block_violations(block, node, uuids, booked)


def _has_left_by(request: Request, moment: datetime) -> bool:
    limit = request.duration
    return limit is not None and request.now + limit + request.overrun <= moment


def _reserved(request: Request) -> Iterator[Placement]:
    """The reserved places that the job would still hold when they are needed."""
    for reservation in request.reservations if request.booking is None else ():
        for at, place in enumerate(reservation.placements):
            if not (reservation.starts and _has_left_by(request, reservation.starts[at])):
                yield place


def _bookings(
    request: Request, bookings: Collection[Booking], node: NodeDescription, placement: Placement
) -> Iterator[str]:
    now, gpus = request.now, [gpu for gpu in node.fingerprint.gpus if gpu.uuid in placement.uuids]
    if request.booking is not None:
        own = [each for each in bookings if each.id == request.booking]
        if not any(e.starts <= now < e.ends and e.uuids.issuperset(placement.uuids) for e in own):
            yield f"{placement.group} is outside its booking"
    for other in (each for each in bookings if each.id != request.booking and now < each.ends):
        can_leave = request.preemptible and now + request.overrun <= other.starts
        # A booked job ends with its booking, and so before any later one.
        makes_way = can_leave or _has_left_by(request, other.starts) or request.booking is not None
        if not (now < other.starts and makes_way):
            taken = (gpu.uuid for gpu in gpus if {gpu.uuid, gpu.parent} & other.uuids)
            yield from (f"{uuid} is promised to the booking {other.id}" for uuid in taken)


def _availability(
    request: Request, node: Node, holds: list[Hold], placement: Placement
) -> Iterator[str]:
    if node.unavailable:
        yield f"{placement.node} is {node.unavailable}"
    if node.via != request.via:
        yield f"{placement.node} is run by another scheduler than the job"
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
    if demand.start_nodes is not None and node.name not in demand.start_nodes:
        yield f"{node.name} cannot start the job"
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
    for placement in new:
        for uuid in placement.uuids:
            shares = [e.gpu_memory_mib for e in held + new for each in e.uuids if each == uuid]
            if None in shares and len(shares) > 1:
                yield f"{uuid} has two holders"
            elif sum(filter(None, shares)) > (placement.card_mib or 0):
                yield f"the shares of {uuid} are more than it has"
        node = fleet[placement.node]
        host = node.description.fingerprint.host
        here = [other for other in held + new if other.node == placement.node]
        for resource, taken in zip(("cpu_mhz", "memory_mib", "disk_mib"), node.taken, strict=True):
            used = taken + sum(getattr(other, resource) for other in here)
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
    taken = sum(
        Fraction(each.gpu_memory_mib or 1, each.card_mib or 1) * len(each.uuids) for each in new
    )
    for quota in (request.quota, request.person_quota):
        if quota and taken and quota.held + quota.claimed + quota.booked + taken > quota.limit:
            yield f"{quota.team} goes over its quota"

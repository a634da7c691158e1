"""Small random fleets and jobs, with most features of each in play and often in conflict."""

from dataclasses import replace as changed
from fractions import Fraction
from itertools import combinations
from typing import NamedTuple

from msgspec.structs import replace

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.engine.checker import violations
from scheduling.engine.fleet import Fleet
from scheduling.engine.types import Booking, Hold, Node, Placement, Quota, Request, Reservation
from scheduling.spec.rules.language import IDS
from scheduling.spec.types import Affinity, Demand, DeviceRequest, Group, Rule, Spread, Task
from tests.scheduling.engine.brute_force import further_placements
from tests.scheduling.engine.builders import NOW, at, hours, linked

MODELS = {"T4": 15360, "A100": 40960}
NODE_RULES = (
    Rule("${meta.rack}", "=", "r1"),
    Rule("${meta.rack}", "!=", "r2"),
    Rule("${meta.rack}", "is_set"),
    Rule("${node.unique.name}", "!=", "n0"),
    Rule("${node.datacenter}", "regexp", "1$"),
)
DISTINCT_RULES = (
    Rule("", "distinct_hosts", "true"),
    Rule("", "distinct_hosts", "false"),
    Rule("${meta.rack}", "distinct_property", "1"),
    Rule("${node.datacenter}", "distinct_property", "2"),
)
DEVICE_RULES = (
    Rule("${device.model}", "has_words", "a100"),
    Rule("${device.model}", "!=", "A100"),
    Rule("${device.attr.memory}", ">=", "15 GiB"),
    Rule("${device.attr.memory}", "<", "40 GiB"),
    Rule("${device.attr.power}", ">", "100 W"),
    Rule(IDS, "regexp", "[02]$"),
)


class World(NamedTuple):
    nodes: list[Node]
    holds: list[Hold]
    request: Request
    bookings: tuple[Booking, ...] = ()

    def fleet(self):
        fleet = Fleet(self.nodes)
        for hold in self.holds:
            fleet.hold(hold)
        for booking in self.bookings:
            fleet.bookings.put(booking)
        return fleet

    def violations(self, placements):
        return violations(self.nodes, self.holds, self.request, placements, self.bookings)

    def without(self, allocations):
        return self._replace(holds=[e for e in self.holds if e.allocation not in allocations])


def random_world(rng):
    nodes = [random_node(rng, f"n{number}") for number in range(rng.choice([1, 2, 3, 3]))]
    request = Request("job", _demand(rng, nodes))
    world = _part_way(rng, World(nodes, _other_holds(rng, nodes), request))
    quota = Quota("ml", rng.randint(0, 5), rng.randint(0, 2)) if _chance(rng, 0.15) else None
    only_node = rng.choice(nodes).description.name if _chance(rng, 0.1) else None
    world = world._replace(request=replace(world.request, quota=quota, only_node=only_node))
    return needing_links(rng, world) if _chance(rng, 0.25) else world


def busy_world(rng):
    """A fuller fleet with shares, time limits and promises, and a job with fewer rules."""
    nodes = [random_node(rng, f"n{number}") for number in range(rng.choice([1, 2, 2]))]
    gpus = [(n.description.name, gpu) for n in nodes for gpu in n.description.fingerprint.gpus]
    uuids, bookings = [gpu.uuid for _, gpu in gpus] or ["GPU-gone"], _bookings(rng, gpus)
    names = rng.choice(["g", "g", "g", "gh"])
    groups = tuple(_plain_group(rng, name, uuids) for name in names)
    places = tuple(_place(rng, *each) for each in gpus if not each[1].parent and _chance(rng, 0.1))
    starts = tuple(at(rng.randint(1, 4)) for _ in places) if _chance(rng, 0.7) else ()
    request = Request(
        "job",
        Demand(groups, all_at_once=_chance(rng, 0.2)),
        quota=_quota(rng, "ml"),
        person_quota=_quota(rng, "owner"),
        now=NOW,
        duration=rng.choice([None, hours(1), hours(2), hours(3)]),
        overrun=hours(rng.choice([0, 0, 0.5])),
        preemptible=_chance(rng, 0.2),
        booking=bookings[0].id if bookings and _chance(rng, 0.25) else None,
        reservations=(Reservation("older", places, starts),) if places else (),
    )
    world = World(nodes, _busy_holds(rng, gpus), request, bookings)
    return needing_links(rng, world) if _chance(rng, 0.25) else world


def needing_links(rng, world):
    """Wires the nodes at random, and makes each task's first block need NVLink, bar a share."""

    def of_task(task):
        if not task.devices or task.devices[0].memory_mib:
            return task
        first = replace(task.devices[0], count=rng.choice([2, 2, 2, 3]), nvlink=True)
        return replace(task, devices=(first, *task.devices[1:]))

    demand = world.request.demand
    groups = tuple(replace(each, tasks=tuple(map(of_task, each.tasks))) for each in demand.groups)
    request = replace(world.request, demand=replace(demand, groups=groups))
    return world._replace(nodes=[wired(rng, each) for each in world.nodes], request=request)


def wired(rng, node):
    fingerprint, density = node.description.fingerprint, rng.choice([0.3, 0.5, 0.7])
    pairs = [e for e in combinations(range(len(fingerprint.gpus)), 2) if _chance(rng, density)]
    fingerprint = changed(fingerprint, gpus=tuple(linked(fingerprint.gpus, *pairs)))
    return replace(node, description=changed(node.description, fingerprint=fingerprint))


def _quota(rng, name):
    held = Fraction(rng.randint(0, 8), 4)
    return Quota(name, rng.randint(1, 3), held) if _chance(rng, 0.15) else None


def _plain_group(rng, name, uuids):
    block = _block(rng, uuids) if _chance(rng, 0.3) else DeviceRequest(rng.choice([1, 1, 2]))
    if _chance(rng, 0.5):
        block = replace(block, count=1, memory_mib=rng.choice([4096, 7680, 10240, 30720]))
    task = Task("t", cpu_mhz=rng.choice([0, 100, 300]), devices=(block,))
    rules = _sometimes(rng, 0.1, DISTINCT_RULES)
    return Group(name, (task,), count=rng.choice([1, 1, 2]), constraints=rules)


def _place(rng, node, gpu, most=1):
    part = min(most, rng.choice([1, 1, 0.5, 0.25]))
    share = (int(gpu.memory_mib * part), gpu.memory_mib) if part < 1 else ()
    return Placement("g", 0, node, {"t": ((gpu.uuid,),)}, rng.choice([0, 100]), 0, 0, *share)


def _busy_holds(rng, gpus):
    holds = []
    for node, gpu in gpus:
        left = 1
        while left and not gpu.mig_enabled and _chance(rng, 0.7 if left == 1 else 0.5):
            place, name = _place(rng, node, gpu, left), f"hold-{len(holds)}"
            ends_at = rng.choice([None, at(1), at(2), at(3), at(5)])
            holds.append(Hold(name, name, name, place, "", ends_at, _chance(rng, 0.6)))
            left -= place.gpu_count
    return holds


def _bookings(rng, gpus):
    cards = [gpu.uuid for _, gpu in gpus]
    rng.shuffle(cards)
    periods = [(start, start + rng.randint(1, 3)) for start in rng.choices(range(-2, 4), k=2)]
    return tuple(
        Booking(f"booking-{n}", frozenset(cards[2 * n : 2 * n + 2]), at(starts), at(ends))
        for n, (starts, ends) in enumerate(periods)
        if _chance(rng, 0.4)
    )


def random_node(rng, name):
    gpus = _gpus(rng, name)
    drivers = ("docker", *_sometimes(rng, 0.7, ["podman"]))
    host = Host(rng.choice([400, 900]), rng.choice([400, 900]), rng.choice([400, 900]), drivers)
    labels = Labels(
        datacenter=rng.choice(["dc1", "dc2"]),
        pool="training" if _chance(rng, 0.15) else "default",
        meta={"rack": rng.choice(["r1", "r2"])} if _chance(rng, 0.85) else {},
    )
    withheld = {gpu.uuid: "cordoned" for gpu in gpus if _chance(rng, 0.05)}
    unavailable = "stale" if _chance(rng, 0.05) else ""
    degraded = frozenset(gpu.uuid for gpu in gpus if not gpu.parent and _chance(rng, 0.15))
    description = NodeDescription(name, labels, Fingerprint(host, gpus))
    return Node(description, unavailable, withheld, degraded)


def _chance(rng, probability):
    return rng.random() < probability


def _sometimes(rng, probability, options):
    return (rng.choice(options),) if _chance(rng, probability) else ()


def _gpus(rng, node):
    """Cards of one model may still differ, as in their power limit."""
    cards = [
        Gpu(
            f"GPU-{node}-{slot}",
            model,
            memory_mib=MODELS[model],
            power_w=rng.choice([300, 300, 70, None]),
            fault="Xid 79" if _chance(rng, 0.05) else "",
            numa_node=rng.choice([0, 1]),
        )
        for slot, model in enumerate(rng.choices(list(MODELS), k=rng.choice([0, 3, 4, 4, 5, 5])))
    ]
    if len(cards) > 2 and _chance(rng, 0.3):
        cards[1] = changed(cards[1], nvlinks=(cards[2].uuid,))
        cards[2] = changed(cards[2], nvlinks=(cards[1].uuid,))
    if cards and _chance(rng, 0.2):
        cards[0] = changed(cards[0], mig_enabled=True)
        cards += [
            Gpu(f"MIG-{node}-{number}", "A100 MIG 1g.5gb", memory_mib=4864, parent=cards[0].uuid)
            for number in range(rng.randint(0, 2))
        ]
    return tuple(cards)


def _other_holds(rng, nodes):
    return [
        Hold(gpu.uuid, "other", "other", Placement("g", 0, name, {"t": ((gpu.uuid,),)}, 50, 50, 50))
        for name, gpus in ((n.description.name, n.description.fingerprint.gpus) for n in nodes)
        for gpu in gpus
        if _chance(rng, 0.1)
    ]


def _part_way(rng, world):
    """Some of the job's instances are already running, or have finished."""
    while _chance(rng, 0.25) and (placement := next(further_placements(world), None)):
        if _chance(rng, 0.5):
            hold = Hold(f"own-{len(world.holds)}", "job", "job", placement)
            world = world._replace(holds=[*world.holds, hold])
        else:
            finished = (*world.request.finished, placement)
            world = world._replace(request=replace(world.request, finished=finished))
    return world


def _demand(rng, nodes):
    uuids = [gpu.uuid for gpu in rng.choice(nodes).description.fingerprint.gpus] or ["GPU-gone"]
    system = _chance(rng, 0.1)
    return Demand(
        groups=tuple(_group(rng, name, uuids, system) for name in rng.choice(["g", "g", "gh"])),
        system=system,
        all_at_once=not system and _chance(rng, 0.15),
        datacenters=_sometimes(rng, 0.15, ["dc1", "dc*", "*2"]),
        pool=rng.choice(["all", "default"]),
        constraints=_sometimes(rng, 0.25, NODE_RULES + DISTINCT_RULES),
    )


def _group(rng, name, uuids, system):
    preferences = 0 if system else 0.2
    spreads = [Spread("${meta.rack}"), Spread("${node.datacenter}", 80, (("dc1", 70),))]
    return Group(
        name,
        tasks=tuple(_task(rng, task, uuids) for task in rng.choice(["t", "t", "tu"])),
        count=1 if system else rng.choice([1, 1, 2, 3]),
        disk_mib=rng.choice([0, 150]),
        constraints=_sometimes(rng, 0.3, NODE_RULES + DISTINCT_RULES),
        affinities=_sometimes(rng, preferences, [Affinity(NODE_RULES[0], w) for w in (50, -50)]),
        spreads=_sometimes(rng, preferences, spreads),
    )


def _task(rng, name, uuids):
    return Task(
        name,
        driver=rng.choice(["", "docker", "docker", "podman"]),
        cpu_mhz=rng.choice([0, 100, 200]),
        memory_mib=rng.choice([0, 100, 200]),
        devices=tuple(_block(rng, uuids) for _ in range(rng.choice([0, 1, 1, 1, 2]))),
        constraints=_sometimes(rng, 0.1, NODE_RULES),
    )


def _block(rng, uuids):
    def on_ids():
        listed = rng.sample(uuids, min(len(uuids), rng.randint(1, 3)))
        operator = rng.choice(["set_contains", "set_contains", "set_contains_any", "=", "!="])
        return Rule(IDS, operator, ",".join([*listed, *_sometimes(rng, 0.1, ["GPU-unknown"])]))

    lists = tuple(on_ids() for _ in range(rng.choice([0, 0, 0, 0, 0, 1, 1, 2])))
    preferred = rng.choice([*DEVICE_RULES, on_ids(), on_ids()])
    return DeviceRequest(
        count=rng.choice([1, 1, 2]),
        model=rng.choice(list(MODELS)) if _chance(rng, 0.1) else "",
        constraints=lists + _sometimes(rng, 0.25, DEVICE_RULES),
        affinities=_sometimes(rng, 0.25, [Affinity(preferred, w) for w in (100, -30)]),
        one_model=_chance(rng, 0.7),
        slices=rng.choice(["any", "named", "never"]),
    )

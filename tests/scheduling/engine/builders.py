"""Small fleets and jobs, written briefly. GPUs of node "a" are GPU-a0, GPU-a1 and so on."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from scheduling.engine.checker import violations
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import plan
from scheduling.engine.reasons.explain import explain
from scheduling.engine.types import Booking, Hold, Node, Placement, Request
from scheduling.spec.types import Affinity, Demand, DeviceRequest, Group, Rule, Task

IDS = "${device.ids}"
NOW = datetime(2030, 1, 7, 12, tzinfo=UTC)


def hours(number):
    return timedelta(hours=number)


def at(hour):
    return NOW + hours(hour)


def cards(name, count, model="A100", first=0, **fields):
    numbers = range(first, first + count)
    return [Gpu(f"GPU-{name}{number}", model, index=number, **fields) for number in numbers]


def linked(gpus, *sets):
    """Each set's links are declared on one side only."""

    def peers(one):
        return tuple(gpus[other].uuid for s in sets if one in s for other in s if other > one)

    return [replace(gpu, nvlinks=peers(one)) for one, gpu in enumerate(gpus)]


def node(name, gpus=4, *, cpu=8000, memory=16384, disk=10000, **more):
    gpus = cards(name, gpus) if isinstance(gpus, int) else gpus
    host = Host(cpu, memory, disk, drivers=more.pop("drivers", ("docker",)))
    state = {
        key: more.pop(key)
        for key in ("unavailable", "withheld", "degraded", "assumed")
        if key in more
    }
    return Node(NodeDescription(name, Labels(**more), Fingerprint(host, tuple(gpus))), **state)


def block(count=1, *rules, **fields):
    return DeviceRequest(count=count, constraints=rules, **fields)


def share(gib, *rules):
    return block(1, *rules, memory_mib=gib * 1024)


def pin(*uuids):
    return block(len(uuids), Rule(IDS, "set_contains", ",".join(uuids)))


def one_of(*uuids, count=1):
    return block(count, Rule(IDS, "set_contains_any", ",".join(uuids)))


def likes(*uuids, weight=50):
    return Affinity(Rule(IDS, "set_contains_any", ",".join(uuids)), weight)


def group(*blocks, name="g", cpu=0, memory=0, driver="", **fields):
    return Group(name, (Task("t", driver, cpu, memory, blocks),), **fields)


def demand(*parts, **fields):
    """Takes either groups, or the device blocks of a single group."""
    groups = parts if parts and isinstance(parts[0], Group) else (group(*parts),)
    return Demand(groups, **fields)


class Site:
    """A fleet whose every plan is re-read by the checker."""

    def __init__(self, *nodes):
        self.nodes = {each.description.name: each for each in nodes}
        self.holds = {}
        self.fleet = Fleet(nodes)

    def put(self, new):
        self.nodes[new.description.name] = new
        self.fleet.put_node(new)

    def remove(self, name):
        del self.nodes[name]
        self.fleet.remove_node(name)

    def plan(self, wanted, job="job", **fields):
        request = Request(job, wanted, now=NOW, **fields)
        result = plan(self.fleet, request)
        holds, bookings = self.holds.values(), self.fleet.bookings.values()
        assert violations(self.nodes.values(), holds, request, result.placements, bookings) == []
        assert result.fits == (explain(self.fleet, request) is None)
        return result

    def uuids(self, wanted, **fields):
        return [uuid for each in self.plan(wanted, **fields).placements for uuid in each.uuids]

    def where(self, wanted, **fields):
        return [each.node for each in self.plan(wanted, **fields).placements]

    def why(self, wanted, job="job", **fields):
        return explain(self.fleet, Request(job, wanted, now=NOW, **fields))

    def submit(self, job, wanted, **fields):
        result = self.plan(wanted, job, **fields)
        for placement in result.placements:
            self.hold(job, placement)
        return result

    def occupy(self, job, name, *uuids, cpu=0, **fields):
        self.hold(job, Placement("g", 0, name, {"t": (uuids,)}, cpu_mhz=cpu), **fields)

    def book(self, id, *uuids, starts, ends):
        self.fleet.bookings.put(Booking(id, frozenset(uuids), at(starts), at(ends), "team ml"))

    def hold(self, job, placement, **fields):
        allocation = f"{job}/{placement.group}/{placement.instance}/{placement.node}"
        self.holds[allocation] = Hold(allocation, job, job, placement, **fields)
        self.fleet.hold(self.holds[allocation])

    def end(self, job):
        for hold in list(self.fleet.holdings.of_job(job)):
            del self.holds[hold.allocation]
            self.fleet.release(hold.allocation)

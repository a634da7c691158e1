"""Three kinds of placing, in this order on one server. Every placement that is timed is checked."""

import json
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.schedulers import peak_mib
from inventory.readers.fleet import read_fleet
from scheduling.engine.checker import block_violations
from scheduling.spec.reader import read_job
from scheduling.spec.rules.evaluation import node_satisfies

CLIENTS = 8


class Referee:
    def __init__(self, fleet):
        self._nodes = {node.name: node for node in read_fleet(json.dumps(fleet))}
        self.held = set()

    def count(self, scheduler, bodies):
        """How many allocations these jobs got. A wrong one ends the run."""
        placements = scheduler.placements(list(bodies))
        for name, allocations in placements.items():
            [group] = read_job(bodies[name].decode()).demand.groups
            for node_name, uuids in allocations:
                node = self._nodes[node_name]
                assert not list(block_violations(group.tasks[0].devices[0], node, uuids)), name
                assert all(node_satisfies(rule, node) for rule in group.constraints), name
                assert self.held.isdisjoint(uuids), name
                self.held.update(uuids)
        return sum(map(len, placements.values()))


def measure(scheduler, fleet, jobs):
    referee = Referee(fleet)
    scheduler.client.reconnect()
    bodies = {
        phase: {job["ID"]: json.dumps({"Job": job}).encode() for job in batch}
        for phase, batch in jobs.items()
    }
    figures = {}
    for phase, label in (("pinned", "UUID"), ("pinned_with_node", "UUID and node")):
        placed, median = _one_at_a_time(scheduler, referee, bodies[phase])
        figures[f"pinned by {label}: placed of {len(bodies[phase])}"] = placed
        figures[f"pinned by {label}: median ms"] = median
    figures["constrained jobs a second"] = _together(scheduler, referee, bodies["many"])
    figures["placements a second, one job"] = _one_big(scheduler, referee, bodies["big"])
    return figures | {"peak MiB": sum(map(peak_mib, scheduler.pids))}


def _one_at_a_time(scheduler, referee, bodies):
    times = []
    for name, body in bodies.items():
        start = time.perf_counter()
        scheduler.place(name, body)
        elapsed = time.perf_counter() - start
        if referee.count(scheduler, {name: body}):
            times.append(elapsed * 1000)
        scheduler.stop(name)
        referee.held.clear()
    return len(times), statistics.median(times) if times else None


def _together(scheduler, referee, bodies):
    start = time.time()
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(scheduler.submit, bodies, bodies.values()))
    seconds = scheduler.settled_at() - start
    return referee.count(scheduler, bodies) / seconds


def _one_big(scheduler, referee, bodies):
    [(name, body)] = bodies.items()
    start = time.perf_counter()
    scheduler.place(name, body)
    seconds = time.perf_counter() - start
    return referee.count(scheduler, bodies) / seconds

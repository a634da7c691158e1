"""How long one team waits while another caller does its worst.

python -m benchmarks.contention [--nodes 1000] [--postgresql] [CASE ...]
"""

import argparse
import json
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count

from benchmarks import installing, workload
from benchmarks.client import Client
from benchmarks.schedulers import peak_mib

PREVIEWERS = 6
_serial = count()


def rule(attribute, operator, value):
    return {"LTarget": f"${{{attribute}}}", "Operand": operator, "RTarget": value}


def group(name, instances=1, rules=(), gpus=1, card_rules=(), blocks=1):
    devices = [{"Name": "gpu", "Count": gpus, "Constraints": list(card_rules)}] * blocks
    resources = {"CPU": 1, "MemoryMB": 10, "Devices": devices if gpus else []}
    task = {"Name": "t", "Driver": "docker", "Resources": resources}
    own = {"Name": f"g{name}", "Count": instances, "EphemeralDisk": {"SizeMB": 101}}
    return own | {"Constraints": list(rules), "Tasks": [task]}


def job(*groups, **fields):
    return json.dumps({"ID": f"j{next(_serial)}", "TaskGroups": groups, **fields}).encode()


def nowhere(attribute="node.unique.name", start=""):
    return rule(attribute, "regexp", f"{start}^none-{next(_serial)}$")


def many_patterns():
    return job(*(group(at, rules=[nowhere()]) for at in range(499)))


def patterns_on_cards():
    return job(*(group(at, card_rules=[nowhere("device.ids")]) for at in range(60)))


def costly_pattern():
    return job(group(0, rules=[nowhere(start="(.?){900}(.?){900}z|")]))


def one_pattern():
    return job(group(0, rules=[nowhere()]))


def gang_that_just_fails():
    unmet = [rule("meta.rack", "=", "r1"), rule("meta.rack", "distinct_property", "3")]
    groups = (group(at, 60, blocks=4) for at in range(30))
    return job(*groups, group("last", 5, unmet), AllAtOnce=True)


def megabyte():
    rules = [rule("node.class", "=", f"{next(_serial)}{'x' * 9000}") for _ in range(100)]
    return job(group(0, rules=rules))


# Each case: a job, and how many of them one submitter leaves waiting.
WAITING = {
    "many_patterns": (many_patterns, 10),
    "patterns_on_cards": (patterns_on_cards, 10),
    "costly_pattern": (costly_pattern, 10),
    "one_pattern": (one_pattern, 2000),
    "gang_that_just_fails": (gang_that_just_fails, 10),
    "megabyte": (megabyte, 60),
}
# These are started and stopped, again and again.
TURNING = {
    "no_gpus": lambda: job(group(0, 5000, gpus=0)),
    "most_gpus": lambda: job(group(0, 7000)),
}


class Callers:
    def __init__(self, installation):
        def caller(name, *role):
            token = installation.token(name, *role)
            return Client(installation.url, {"Authorization": f"Bearer {token}"})

        self.operator, self.viewer = caller("ops", "operator"), caller("viewer", "viewer")
        self.heavy = caller("heavy", "submitter", "--team", "speech")
        self.other = caller("other", "submitter", "--team", "vision")


def submit(client, body):
    return json.loads(client.send("POST", "/api/v1/jobs", body)[0])


def stop(client, submitted):
    client.send("DELETE", f"/api/v1/jobs/{submitted['id']}")


def timed(times, work, *arguments):
    began = time.perf_counter()
    answer = work(*arguments)
    times.append(1000 * (time.perf_counter() - began))
    return answer


def measure(callers, nuisances, seconds):
    """Milliseconds for another team's submissions and stops, and for a list, meanwhile."""
    over, times = threading.Event(), ([], [], [])

    def keep_on(nuisance):
        while not over.is_set():
            nuisance()

    with ThreadPoolExecutor(PREVIEWERS + 1) as pool:
        running = [pool.submit(keep_on, each) for each in nuisances]
        try:
            until = time.monotonic() + seconds
            while time.monotonic() < until:
                submitted = timed(times[0], submit, callers.other, job(group(0)))
                assert submitted["state"] == "placed", submitted["reason"]
                timed(times[1], stop, callers.other, submitted)
                if len(times[0]) % 5 == 1:
                    timed(times[2], callers.operator.send, "GET", "/api/v1/jobs?state=queued")
                time.sleep(0.05)
        finally:
            over.set()
        for each in running:
            each.result()
    return times


def run_case(callers, name, seconds):
    for client in vars(callers).values():
        client.reconnect()
    if name in TURNING:
        make, waiting = TURNING[name], []
        nuisances = [lambda: stop(callers.heavy, submit(callers.heavy, make()))]
    else:
        make, number = WAITING[name]
        waiting = [submit(callers.heavy, make()) for _ in range(number)]
        assert all(each["state"] == "queued" for each in waiting)
        nuisances = []
    nuisances += [lambda: callers.viewer.send("POST", "/api/v1/jobs/plan", make())] * PREVIEWERS
    times = measure(callers, nuisances, seconds)
    callers.heavy.reconnect()
    for each in waiting:
        stop(callers.heavy, each)
    return times


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.contention")
    parser.add_argument("cases", nargs="*", default=[*WAITING, *TURNING])
    parser.add_argument("--nodes", type=int, default=1000, help="of 8 GPUs each")
    parser.add_argument("--seconds", type=float, default=10, help="for each case")
    parser.add_argument("--postgresql", action="store_true", help="with Redis, a worker and beat")
    options = parser.parse_args()
    with ExitStack() as cleanup:
        installation = installing.install(cleanup, postgresql=options.postgresql)
        processes = installing.start(cleanup, installation)
        callers = Callers(installation)
        fleet = json.dumps(workload.fleet(options.nodes)).encode()
        callers.operator.send("POST", "/api/v1/nodes", fleet)
        stop(callers.other, submit(callers.other, job(group(0))))
        print(
            "| Median and worst, ms | Submission | Stop | List | Peak MiB |\n|---|---|---|---|---|"
        )
        for name in options.cases:
            times = run_case(callers, name, options.seconds)
            cells = [f"{statistics.median(each):,.0f}, {max(each):,.0f}" for each in times]
            memory = sum(peak_mib(each.pid) for each in processes)
            print(f"| {name} | {' | '.join(cells)} | {memory:,.0f} |", flush=True)


if __name__ == "__main__":
    main()

"""The two schedulers behind one face. `place` returns once a job's placement is settled."""

import json
import time
from pathlib import Path

from benchmarks.client import Client


def peak_mib(pid):
    """The peak resident memory of a process and its children."""
    status = dict(
        line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines()
    )
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [child for each in lists for child in each.read_text().split()]
    return int(status["VmHWM"].split()[0]) / 1024 + sum(map(peak_mib, children))


class Gpuledger:
    def __init__(self, installation, processes, fleet):
        token = installation.token("benchmark", "operator")
        self.client = Client(installation.url, {"Authorization": f"Bearer {token}"})
        self.pids = [each.pid for each in processes]
        self.client.send("POST", "/api/v1/nodes", json.dumps(fleet).encode())
        self._replies = {}

    def place(self, name, body):
        self._replies[name] = self.client.send("POST", "/api/v1/jobs", body)[0]

    submit = place

    def settled_at(self):
        return time.time()

    def placements(self, names):
        """For each job, the node and the UUIDs of each of its allocations."""
        jobs = {name: json.loads(self._replies[name]) for name in names}
        return {
            name: [(each["node"], each["gpus"]) for each in job["allocations"]]
            for name, job in jobs.items()
        }

    def stop(self, name):
        self.client.send("DELETE", f"/api/v1/jobs/{json.loads(self._replies[name])['id']}")


class Nomad:
    def __init__(self, rig):
        self._rig, self.client, self.pids = rig, Client(rig.url), [rig.pid]

    def submit(self, name, body):
        return self.client.json("POST", "/v1/jobs", body)["EvalID"]

    def place(self, name, body):
        evaluation, index = self.submit(name, body), 0
        while True:
            path = f"/v1/evaluation/{evaluation}?wait=5s&index={index}"
            content, headers = self.client.send("GET", path)
            if json.loads(content)["Status"] != "pending":
                return
            index = headers["X-Nomad-Index"]

    def settled_at(self):
        """When it stamped its last allocation, so that our asking is not counted against it."""
        while self.client.json("GET", "/v1/evaluations?status=pending&per_page=1"):
            time.sleep(0.25)
        return max(each["CreateTime"] for each in self.client.json("GET", "/v1/allocations")) / 1e9

    def placements(self, names):
        found = {name: [] for name in names}
        for each in self.client.json("GET", "/v1/allocations?resources=true&task_states=false"):
            if each["JobID"] in found and each["DesiredStatus"] == "run":
                [block] = each["AllocatedResources"]["Tasks"]["t"]["Devices"]
                found[each["JobID"]].append((each["NodeName"], block["DeviceIDs"]))
        return found

    def stop(self, name):
        self._rig.stop(name)

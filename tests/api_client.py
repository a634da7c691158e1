"""The HTTP API as tests use it, and small fleets to use it on."""

import csv
import io
import json
import uuid

from django.test import Client


def gpu_uuid(label, prefix="GPU"):
    return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, label)}"


def listing(*uuids):
    """What `nvidia-smi -L` prints in a container that has these cards."""
    return "".join(f"GPU {at}: NVIDIA L4 (UUID: {each})\n" for at, each in enumerate(uuids))


def node(name, gpus=4, model="NVIDIA L4", card=None, **fields):
    """A node of a fleet file. Its UUIDs are gpu_uuid("NAME/0") and so on."""
    card = {"model": model, "memory": 23034, **(card or {})}
    cards = [{"uuid": gpu_uuid(f"{name}/{at}"), **card} for at in range(gpus)]
    return {"name": name, "gpus": cards, **fields}


class Api:
    def __init__(self, name, role, team=""):
        # Imported here, since the benchmarks use this module with no Django set up.
        from accounts.roles import COMMAND_LINE
        from accounts.services import create_token

        self.token = create_token(name=name, role=role, team=team, ca_pin="0", actor=COMMAND_LINE)
        self.client = Client(headers={"Authorization": f"Bearer {self.token}"})

    def call(self, method, path, body="", status=200):
        body = body if isinstance(body, str | bytes) else json.dumps(body)
        # curl's default type: bodies must be read raw, whatever they claim to be.
        form = "application/x-www-form-urlencoded"
        response = self.client.generic(method, f"/api/v1{path}", body, form)
        assert response.status_code == status, response.content
        return response.json()

    def get(self, path, status=200):
        return self.call("GET", path, status=status)

    def post(self, path, body="", status=200):
        return self.call("POST", path, body, status)

    def delete(self, path, status=200):
        return self.call("DELETE", path, status=status)

    def items(self, path):
        return self.get(path)["items"]

    def export(self, path):
        response = self.client.get(f"/api/v1/export/{path}")
        assert response.status_code == 200, response.content
        text = response.getvalue().decode()
        if ".csv" in path:
            return list(csv.DictReader(io.StringIO(text, newline="")))
        return [json.loads(line) for line in text.splitlines()]

    def add_node(self, name="n1", gpus=4, **fields):
        """Declares a node and returns its UUIDs."""
        declared = node(name, gpus, **fields)
        self.post("/nodes", {"nodes": [declared]})
        return [card["uuid"] for card in declared["gpus"]]

    def submit(self, name, **fields):
        return self.post("/jobs", {"name": name, **fields})

    def tick(self):
        """Beat's sweep. A test's transaction never commits, so this stands for that too."""
        from scheduling import tasks

        tasks.serve_queue()
        tasks.serve_deferred()

    def job(self, job):
        self.tick()
        return self.get(f"/jobs/{job['id']}")

    def stop(self, job):
        return self.delete(f"/jobs/{job['id']}")

    def report(self, job, text, query="", status=200):
        return self.post(f"/allocations/{job['allocations'][0]['id']}/report{query}", text, status)

    def finish(self, job, exit_code=0, instance=0):
        allocation = self.job(job)["allocations"][instance]
        return self.post(f"/allocations/{allocation['id']}/finish", {"exit_code": exit_code})


def gpus_of(job):
    return sorted(each for allocation in job["allocations"] for each in allocation["gpus"])

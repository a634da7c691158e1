"""A real Nomad that the ledger under test mirrors."""

import json

from tests.api_client import gpu_uuid, node
from tests.nomad_jobs import nomad_job

A, B, C, D = (gpu_uuid(f"n1/{at}") for at in range(4))


def least_policy(*rights, namespaces=("default",)):
    """What the manual gives for these rights. Jobs may be handed over to `namespaces`."""
    everywhere = ["read-job", *(["alloc-lifecycle"] if "stop" in rights else [])]
    blocks = {"*": everywhere}
    if "place" in rights:
        blocks |= {name: [*everywhere, "submit-job"] for name in namespaces}
    rules = [f'node {{ policy = "{"write" if "cordon" in rights else "read"}" }}']
    rules += [f'namespace "{n}" {{ capabilities = {json.dumps(e)} }}' for n, e in blocks.items()]
    return "\n".join(rules)


LEAST_POLICY = least_policy()


def gpu_job(name, *rules, **options):
    """Each rule of its device block is an attribute, an operator and a value."""
    extra = f'datacenters = ["dc1"]\n{options.pop("extra", "")}'  # 1.5 has no default
    constraints = "".join(
        f'constraint {{\nattribute = "${{device.{left}}}"\noperator = "{operator}"\n'
        f'value = "{right}"\n}}\n'
        for left, operator, right in rules
    )
    block = 'device "nvidia/gpu" {\n'
    return nomad_job(name, extra=extra, **options).replace(block, block + constraints)


class Mirrored:
    def __init__(self, rig, front, api):
        self.rig, self.front, self.api = rig, front, api

    def add(self, token="", **settings):
        body = {"kind": "nomad", "name": "prod", "url": self.front.url, "token": token}
        return self.api.post("/mirrors", body | settings)

    def allow(self, *rights, **settings):
        """Gives the mirror these rights, and its token the least policy for them."""
        by_team = settings.get("namespaces", {"*": ["default"]})
        namespaces = {each for some in by_team.values() for each in some}
        self.rig.set_policy(self.policy, least_policy(*rights, namespaces=sorted(namespaces)))
        return self.api.call("PATCH", "/mirrors/prod", {"may": list(rights), **settings})

    def sync(self, status=200):
        return self.api.post("/mirrors/prod/sync", status=status)

    def add_node(self, name="n1", **fields):
        self.rig.add_nodes([node(name, **fields)])

    def run(self, name, *rules, **options):
        result = self.rig.run(gpu_job(name, *rules, **options))
        assert result.allocations, result.failures
        return result.allocations

    def nodes(self):
        return {each["name"]: (each["source"], each["state"]) for each in self.api.items("/nodes")}

    def present(self):
        return {gpu["uuid"]: gpu["node"] for gpu in self.api.items("/gpus") if gpu["present"]}

    def live(self):
        return [each for each in self.api.items("/allocations") if not each["ended_at"]]

    def findings(self):
        return self.api.items("/findings?open=true")

    def give(self, allocation, *uuids):
        """From now on, Nomad's list says that this allocation got these GPUs."""

        def edit(path, content):
            for each in content if path == "/v1/allocations" else ():
                if each["ID"] == allocation.id and each.get("AllocatedResources"):
                    each["AllocatedResources"]["Tasks"]["main"]["Devices"][0]["DeviceIDs"] = uuids

        self.front.edit = edit


def clear(rig):
    for job in rig.api("GET", "/v1/jobs", namespace="*"):
        rig.api("DELETE", f"/v1/job/{job['ID']}", purge="true", namespace=job["Namespace"])
    for each in rig.api("GET", "/v1/nodes"):
        rig.api("POST", f"/v1/node/{each['ID']}/purge")

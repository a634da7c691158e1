"""A node whose agent's answers are given by the test."""

import msgspec
from django.utils import timezone

from gpuledger_agent import wire
from gpuledger_agent.observation import HOST, Observation, Process, Workload
from inventory.models import Agent, Node
from inventory.polling import poller
from inventory.polling.transport import Answer
from tests.api_client import gpu_uuid

MACHINE = wire.Host(cpu_mhz=80_000, memory_mib=163_840, disk_mib=1_000_000, drivers=("docker",))


def allocation_id(job):
    return job["allocations"][0]["id"] if job else ""


def container(id, job=None, access=(), uses=(), pid=4242, **fields):
    """`job` is the API's, and binds it to that job's first allocation."""
    fields = {"name": id, "image": "trainer:1", "runtime": "podman", **fields}
    return Workload(
        id,
        allocation=allocation_id(job),
        access=None if access is None else tuple(access),
        processes=tuple(Process(pid, uuid, name="python", user="root") for uuid in uses),
        **fields,
    )


def process(name, job=None, uses=(), kind="compute", user="nobody", pid=4242):
    on_gpus = tuple(Process(pid, uuid, kind, name, user) for uuid in uses)
    fields = {"name": name, "user": user, "processes": on_gpus}
    return Workload(f"host:{name}", HOST, allocation=allocation_id(job), **fields)


class PolledNode:
    starts_jobs = drains_slurm = False

    def __init__(self, name="n1", gpus=4):
        self.name = name
        self.uuids = [gpu_uuid(f"{name}/{at}") for at in range(gpus)]
        self.gpus = [wire.Gpu(uuid, "NVIDIA L4", memory_mib=23034) for uuid in self.uuids]
        now = timezone.now()
        labels = {"datacenter": "dc1", "pool": "default"}
        Node.objects.create(name=name, source="agent", state="stale", created_at=now, **labels)
        Agent.objects.create(
            node_id=name, identity=name[:100], address="::1", port=1, next_poll_at=now
        )
        self.poll()

    def send(self):
        """A poll that is on its way, to be given to `poll` later."""
        return poller.number_polls([self.name])[0]

    def poll(self, *workloads, sent=None, utilisation=90, news=None, memory=None, **fields):
        """`memory` has the MiB of each pid whose memory is known."""
        processes, memory = [e for each in workloads for e in each.processes], memory or {}

        def reading(uuid):
            pids = [each.pid for each in processes if each.gpu == uuid]
            known = tuple((pid, memory[pid]) for pid in pids if pid in memory)
            return wire.Reading(uuid, utilisation * bool(pids), process_memory=known)

        reply = wire.PollReply(
            "1",
            wire.Fingerprint(MACHINE, tuple(self.gpus)),
            observation=Observation(workloads, **fields),
            readings=tuple(reading(each.uuid) for each in self.gpus),
            starts_jobs=self.starts_jobs,
            drains_slurm=self.drains_slurm,
        )
        body = msgspec.json.encode(vars(reply) | ({"news": news} if news else {}))
        poller.apply_answers([Answer(sent or self.send(), body)])

    def fail(self):
        poller.apply_answers([Answer(self.send(), error="The agent could not be reached.")])

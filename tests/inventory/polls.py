"""Agents' replies, handed to the server with no network between."""

import json

from django.utils import timezone

from gpuledger_agent import wire
from inventory.models import Agent, Node
from inventory.polling import poller, schedule
from inventory.polling.transport import Answer
from tests.api_client import gpu_uuid

HOST = wire.Host(cpu_mhz=8000, memory_mib=16384, disk_mib=100_000)


def card(label, **fields):
    return wire.Gpu(gpu_uuid(label), "NVIDIA L4", **{"memory_mib": 23034, **fields})


def join(name):
    now = timezone.now()
    Node.objects.create(
        name=name, source="agent", state="stale", datacenter="dc1", pool="default", created_at=now
    )
    Agent.objects.create(node_id=name, identity=name, address="::1", port=1, next_poll_at=now)


def encode(reply):
    return json.dumps(reply, default=vars).encode()


def body(*gpus, unreadable=(), **parts):
    return encode(wire.PollReply("1", wire.Fingerprint(HOST, gpus, unreadable), **parts))


def answer(name, body=b"", error=""):
    [poll] = poller.number_polls([name])
    poller.apply_answers([Answer(poll, body, error)])


def claim_due():
    return [poll.node for poll in schedule.claim_due_polls()]


def present(api):
    return {gpu["uuid"]: gpu["node"] for gpu in api.items("/gpus") if gpu["present"]}


def open_findings(api):
    return [each for each in api.items("/findings?open=true") if each["kind"] == "hardware"]

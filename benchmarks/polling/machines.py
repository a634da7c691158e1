"""What the simulated nodes say: 8 H100s, a container on each, and readings that change."""

import random
import secrets

import msgspec

from gpuledger.demo import hardware
from gpuledger.demo.machine import computing, healthy_counters
from gpuledger_agent import __version__
from gpuledger_agent.digests import digest_of
from gpuledger_agent.observation import Observation, Workload
from gpuledger_agent.wire import KNOWN_HINT, PollReply, Reading

_draw = random.Random(0).getrandbits


class Machine:
    def __init__(self, number):
        described = hardware.describe(hardware.H100, number)
        self.name, self.labels = described.name, described.labels
        self.polled_at = []
        self.hangs = False
        self._uuids = [gpu.uuid for gpu in described.fingerprint.gpus]
        self._fingerprint = _encoded(described.fingerprint)
        self._health = _encoded([healthy_counters(uuid) for uuid in self._uuids])
        self._containers = {}
        self.start([])

    def start(self, allocations):
        """A new container for each, in place of any that it had."""
        self._containers |= {id: _container(id, tuple(uuids)) for id, uuids in allocations}
        workloads = sorted(self._containers.values(), key=lambda each: each.id)
        self._observation = _encoded(Observation(tuple(workloads)))
        digest = digest_of(self._fingerprint, self._observation, self._health)
        self._hint = f"{KNOWN_HINT}{digest} ".encode()

    def restart_one(self):
        id, container = random.choice(list(self._containers.items()))
        self.start([(id, container.access)])

    def reply(self, request):
        """Its status and body."""
        readings = [
            Reading(uuid, 60 + _draw(5), 70_000 + _draw(12), 55 + _draw(4), 400 + _draw(8))
            for uuid in self._uuids
        ]
        if self._hint in request:
            return 226, msgspec.json.encode(PollReply(__version__, readings=readings))
        parts = (self._fingerprint, "", self._observation, readings, self._health)
        return 200, msgspec.json.encode(PollReply(__version__, *parts))


def _encoded(part):
    return msgspec.Raw(msgspec.json.encode(part))


def _container(allocation, uuids):
    id = secrets.token_hex(32)
    return Workload(
        id,
        runtime="docker",
        name=f"train-{id[:8]}",
        image="registry.example.com/vision/trainer:2.4.1",
        user="root",
        allocation=allocation,
        processes=computing(id, uuids),
        access=uuids,
        requested=uuids,
        request=f"NVIDIA_VISIBLE_DEVICES={','.join(uuids)}",
    )

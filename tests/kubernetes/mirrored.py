"""A real API server that the ledger under test mirrors. The test plays scheduler and kubelet."""

from gpuledger.integrations.kubernetes.rbac import READ_RULES
from gpuledger.integrations.mirrors import sync
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_agent.observation import KUBERNETES, Watch
from gpuledger_agent.schedulers.kubernetes import DRA_UNCHECKED
from gpuledger_agent.wire import Gpu
from gpuledger_common import ledger_time
from tests.api_client import Api, gpu_uuid
from tests.kubernetes import objects
from tests.polled import container
from tests.story.processes import until

UUIDS = A, B, C, D = [gpu_uuid(f"n1/{at}") for at in range(4)]
CARDS = [Gpu(uuid, "NVIDIA L4", minor=at) for at, uuid in enumerate(UUIDS)]
DEVICES = {card.uuid: objects.gpu_device(card) for card in CARDS}


def running(pod, access, task="main", **fields):
    """A container of a stored pod, as an agent sees it."""
    uid, name = pod["metadata"]["uid"], pod["metadata"]["name"]
    about = {"scheduler": KUBERNETES, "scheduler_id": uid, "name": f"default/{name}/{task}"}
    return container(f"{uid}/{task}", access=access, task=task, **about, **fields)


def poll(node, *claimants, others=(), assignments=(), **fields):
    """The agent knows which containers have DRA claims, but not what those were given."""
    excused = tuple(each.id for each in claimants)
    watch = Watch(KUBERNETES, assignments, DRA_UNCHECKED if excused else "", excused, node.name)
    node.poll(*claimants, *others, watches=(watch,), **fields)


class Mirrored:
    def __init__(self, server, account="mirror"):
        self.server, self.api = server, Api("root", "admin")
        self.token = server.token(account, READ_RULES)

    def add(self):
        settings = {"url": self.server.url, "token": self.token, "ca_certificate": self.server.ca}
        return self.api.post("/mirrors", {"kind": "kubernetes", "name": "prod", **settings})

    def add_node(self, name="n1", devices=None):
        devices = list(DEVICES.values()) if devices is None else devices
        self.server.apply(objects.node(name), objects.resource_slice(name, devices))

    def start(self, name, *uuids, devices=None, **options):
        """A running pod with a claim of its own. Returns the pod as it is stored."""
        claim = objects.claim(name)
        pod = self.server.apply(objects.running_on("n1", objects.pod(name, claim, **options)))
        devices = devices or [DEVICES[uuid] for uuid in uuids]
        self.server.apply(objects.allocated(claim, "n1", devices, [pod]))
        return pod

    def finish(self, name, code=0):
        state = {"terminated": {"exitCode": code}}
        about = {"name": "main", "image": "i", "imageID": "", "ready": False, "restartCount": 0}
        phase = "Failed" if code else "Succeeded"
        status = {"phase": phase, "containerStatuses": [{**about, "state": state}]}
        self.server.patch("Pod", name, {"status": status}, subresource="status")
        self.server.delete("ResourceClaim", name)

    def sync(self, status=200):
        return self.api.post("/mirrors/prod/sync", status=status)

    def turn(self):
        """One turn of a worker, which watches and does not list, unless it has to."""
        Mirror.objects.update(next_turn_at=ledger_time.now())
        sync.take_turn("prod")

    def follow(self, is_done):
        until(lambda: self.turn() or is_done())

    def shown(self):
        return self.api.get("/mirrors/prod")

    def nodes(self):
        return {each["name"]: (each["source"], each["state"]) for each in self.api.items("/nodes")}

    def allocations(self):
        """By the pod's name, its latest."""
        ordered = sorted(self.api.items("/allocations"), key=lambda each: not each["ended_at"])
        return {each["job_name"]: each for each in ordered}

    def live(self):
        found = self.allocations().items()
        return {name: sorted(each["gpus"]) for name, each in found if not each["ended_at"]}

    def findings(self, query="open=true"):
        return [each["kind"] for each in self.api.items(f"/findings?{query}")]

"""One of everything, made through the API when a request first names it."""

import re
from datetime import date, timedelta
from functools import cached_property
from itertools import count

from django.urls import resolve
from django.utils import timezone

from accounts.models import LockOut, Token, User
from gpuledger.integrations.alerts.models import Message
from gpuledger.usage.models import Price
from gpuledger_agent import wire
from gpuledger_agent.observation import Observation
from inventory.models import GpuGroup
from tests.api.peers import HOST
from tests.api_client import Api, gpu_uuid, listing
from tests.polled import MACHINE, container
from tests.usage.priced import set_price

TEAM = "vision"
ENVIRONMENT, SOURCE = "private-environment", "private-source"
JOB = f"""# {SOURCE}
job "%s" {{
  constraint {{
    attribute = "${{node.unique.name}}"
    value     = "%s"
  }}
  task "train" {{
    driver = "docker"
    config {{ image = "trainer:1" }}
    env {{ PASSWORD = "{ENVIRONMENT}" }}
    resources {{
      device "nvidia/gpu" {{ count = 1 }}
    }}
  }}
}}
"""
_numbers = count()


def operation_of(path):
    """The path as the OpenAPI description has it, and the values of its parameters."""
    match = resolve(path)
    return "/" + re.sub(r"<(?:\w+:)?(\w+)>", r"{\1}", match.route), match.kwargs


class World:
    def __init__(self, admin, peers):
        self.admin, self.peers, self.name = admin, peers, f"w{next(_numbers)}"
        self.host, self.port, self.web = HOST, peers.port, peers.web

    def fill(self, value):
        """Replaces each <word>, at any depth, with that attribute."""
        if isinstance(value, dict):
            return {key: self.fill(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.fill, value))
        if not (isinstance(value, str) and "<" in value):
            return value
        before, _, rest = value.partition("<")
        word, _, after = rest.partition(">")
        found = getattr(self, word)
        return f"{before}{found}{self.fill(after)}" if before or after else found

    @cached_property
    def node(self):
        self.admin.add_node(self.name)
        return self.name

    @property
    def gpu(self):
        return gpu_uuid(f"{self.node}/0")

    @cached_property
    def _job(self):
        source = JOB % (f"{self.name}-job", self.node)
        return self.admin.post(f"/jobs?team={TEAM}&time_limit=2h", source)

    @cached_property
    def run_allocation(self):
        query = f"team={TEAM}&node={self.node}&run={self.name:0<16}"
        return self.admin.post(f"/jobs?{query}", {"name": self.name})["allocations"][0]["id"]

    @property
    def tomorrow(self):
        return f"{timezone.now() + timedelta(days=1):%Y-%m-%d}"

    @cached_property
    def booking(self):
        period = {"from": f"{self.tomorrow}T22:00", "to": f"{self.tomorrow}T23:00"}
        return self.admin.post("/bookings", {**period, "uuids": [self.gpu], "team": TEAM})["id"]

    @property
    def has_job(self):
        return "_job" in vars(self)

    @property
    def job(self):
        return self._job["id"]

    @property
    def allocation(self):
        return self._job["allocations"][0]["id"]

    @property
    def key(self):
        return self._job["allocations"][0]["env"]["GPULEDGER_REPORT_URL"].partition("key=")[2]

    @property
    def held_gpu(self):
        return self._job["allocations"][0]["gpus"][0]

    @property
    def listing(self):
        return listing(self.held_gpu)

    @property
    def new_listing(self):
        return listing(gpu_uuid(f"{self.name}/new"))

    @cached_property
    def mismatch(self):
        self.admin.report(self._job, self.new_listing)
        return self.admin.items(f"/findings?allocation={self.allocation}")[0]["id"]

    @cached_property
    def credentials(self):
        """Of an agent that is listening, and has a container that nobody allocated."""
        credentials = self.admin.post("/agents/join", {"name": f"{self.name}-agent"})
        uuid = gpu_uuid(f"{self.name}/agent")
        reply = wire.PollReply(
            "1",
            wire.Fingerprint(MACHINE, (wire.Gpu(uuid, "NVIDIA L4", memory_mib=23034),)),
            observation=Observation((container("stray", access=[uuid], uses=[uuid]),)),
            readings=(wire.Reading(uuid, 90, 1024, 60, 70),),
            health=(wire.Health(uuid, 0, 0, 0, xids={13: 1}, tally="1"),),
        )
        self.peers.answer_as(credentials, reply)
        return credentials

    @property
    def ticket(self):
        return self.credentials["ticket"]

    @property
    def certificate(self):
        return self.credentials["certificate"]

    @cached_property
    def agent(self):
        where = {"port": self.port, "advertise": HOST, "labels": {}}
        name = self.admin.post("/agents/enrol", {"ticket": self.ticket, **where})["name"]
        self.admin.post(f"/nodes/{name}/poll")
        return name

    @cached_property
    def polled_gpu(self):
        return self.admin.items(f"/gpus?node={self.agent}")[0]["uuid"]

    @cached_property
    def unmanaged(self):
        self.admin.post(f"/nodes/{self.agent}/poll")
        return self.admin.items(f"/findings?node={self.agent}&kind=unmanaged")[0]["id"]

    @cached_property
    def team(self):
        return self._job["team"]

    @cached_property
    def allowed(self):
        return self.admin.post("/allow-list", {"field": "name", "pattern": self.name})["id"]

    @cached_property
    def team_rule(self):
        rule = {"field": "account", "pattern": self.name, "team": self.team}
        return self.admin.post("/team-rules", rule)["id"]

    @cached_property
    def price(self):
        model = self.admin.get(f"/gpus/{self.gpu}")["model"]
        first_day = date(2900, 1, 1) + timedelta(Price.objects.count())
        return set_price("2.50", first_day.isoformat(), model).pk

    @cached_property
    def mirror(self):
        return self.admin.post("/mirrors", {"name": self.name, "url": f"http://{self.web}"})["name"]

    @cached_property
    def alert_route(self):
        route = {"name": self.name, "url": f"json://{self.web}"}
        return self.admin.post("/alert-routes", route)["name"]

    # The API does not show these, so they are only for tests that share the server's database.

    @cached_property
    def user(self):
        return User.objects.create(username=self.name, role="viewer").pk

    @cached_property
    def token(self):
        Api(self.name, "viewer")
        return Token.objects.get(name=self.name).pk

    @cached_property
    def lock_out(self):
        return LockOut.objects.create(
            ip_address="192.0.2.1", username=self.name, failures_since_start=5
        ).pk

    @property
    def group(self):
        return GpuGroup.objects.get(node=self.node).pk

    @cached_property
    def alert_message(self):
        now = timezone.now()
        return Message.objects.create(route_id=self.alert_route, created_at=now, next_try_at=now).pk

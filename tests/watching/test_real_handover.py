"""Jobs that we place and a real Nomad client runs, beside a real server and a real agent.

The client has only the exec driver, and the cards are stand-in device files.
"""

import json
import re
from dataclasses import replace

import pytest

from tests.nomad_jobs import nomad_job
from tests.nvml_stub import stub
from tests.shared import SHARED
from tests.story.installation import GPULEDGER
from tests.story.processes import until
from tests.watching.nomad import nomad
from tests.watching.sandbox import GPUS
from tests.watching.site import Site

pytestmark = pytest.mark.system

# The stub's own cards. The public example pins the second and the third.
A, B, C, D = UUIDS = re.findall(r"(?m)^uuid = (.+)", (stub.NODES / "rtx2070s-x4.ini").read_text())
CARDS = [replace(gpu, uuid=uuid) for gpu, uuid in zip(GPUS, UUIDS, strict=True)]
# Each NVLink joins two cards that are far apart on PCIe.
PEERS = {"a": "42", "b": "41", "c": "0A", "d": "09"}
EXAMPLE = SHARED / "nomad/examples/pinned-2070.nomad.hcl"
IDLE = "trap exit INT TERM; /busybox sleep 600 & wait"
SERVICE = """
job "web" {
  group "serve" {
    count = 3
    network {
      port "http" {}
    }
    service {
      name     = "web"
      port     = "http"
      provider = "nomad"
    }
    task "main" {
      driver = "docker"
      config { image = "cuda" }
      template {
        data        = "{{ env \\"NOMAD_ALLOC_INDEX\\" }} {{ env \\"NOMAD_PORT_http\\" }}"
        destination = "local/self"
      }
      resources {
        device "nvidia/gpu" {}
      }
    }
  }
}
"""


class Lab:
    def __init__(self, cluster):
        self.cluster, self.box = cluster, cluster.box
        self.site = site = Site(self.box, agent=False)
        for (label, bus), uuid in zip(PEERS.items(), UUIDS, strict=True):
            link = f"nvlinks = 00000000:{bus}:00.0"
            stub.append(site.cards, f"[gpu {label}]", f"uuid = {uuid}", link)
        site.join()
        mirror = {"name": "prod", "kind": "nomad", "url": "http://127.0.0.1:4646"}
        site.post("/mirrors", mirror | {"may": ["place"], "drivers": ["exec"]})

    def client(self, *arguments):
        login = {"GPULEDGER_URL": self.site.url, "GPULEDGER_TOKEN": self.site.token}
        return self.box.run(*GPULEDGER, *arguments, **login)

    def submit(self, text, script=IDLE):
        """Only the job's driver and image are changed."""
        config = f'config {{\ncommand = "/busybox"\nargs = {json.dumps(["sh", "-c", script])}\n}}'
        text = re.sub(r'driver = "\w+"\s+config {[^}]*}', f'driver = "exec"\n{config}', text)
        (self.box.folder / "job.nomad.hcl").write_text(text)
        return json.loads(self.client("submit", "--via", "prod", "--json", "job.nomad.hcl"))

    def once(self, job, condition):
        def current():
            self.site.post("/nodes/n1/poll", status=None)
            return self.site.get(f"/jobs/{job['id']}")

        return until(lambda: condition(found := current()) and found, current)

    def verified(self, job, count=1, after=0):
        """Waits until that many instances run and are verified, and `after` others have ended."""

        def has_settled(found):
            verdicts = [each["verdict"] for each in live(found)]
            states = {each["state"] for each in found["handovers"]} - {"ended"}
            counted = len(found["allocations"]) == count + after
            return counted and verdicts == ["verified"] * count and states == {"running"}

        return self.once(job, has_settled)

    def ended(self, job):
        return self.once(job, lambda found: found["ended_at"] and not live(found))

    def stop(self, job):
        self.site.stop(job)
        self.ended(job)
        assert self.in_nomad(job) == {}

    def in_nomad(self, job):
        """The cards of each allocation that Nomad's client runs, by Nomad's id."""
        found = {}
        for handover in self.site.get(f"/jobs/{job['id']}")["handovers"]:
            for each in self.ask("job", "allocs", "-json", handover["nomad_job"]):
                if each["ClientStatus"] in ("pending", "running"):
                    tasks = self.ask("alloc", "status", "-json", each["ID"])["AllocatedResources"]
                    [task] = tasks["Tasks"].values()
                    found[each["ID"]] = sorted(task["Devices"][0]["DeviceIDs"])
        return found

    def ask(self, *arguments):
        return json.loads(self.cluster.run(*arguments))


def live(job):
    return [each for each in job["allocations"] if not each["ended_at"]]


def cards_of(job):
    return sorted(sorted(each["gpus"]) for each in live(job))


@pytest.fixture(scope="module")
def shared_nomad_lab():
    with nomad(CARDS) as cluster:
        yield Lab(cluster)


@pytest.fixture
def lab(shared_nomad_lab):
    yield shared_nomad_lab
    for job in shared_nomad_lab.site.items("/jobs?live=true"):
        shared_nomad_lab.stop(job)


def test_the_pinned_example_gets_its_two_cards(lab):
    text = EXAMPLE.read_text() if EXAMPLE.exists() else nomad_job("pinned", gpus=2, pin=[B, C])
    job = lab.verified(lab.submit(text))
    assert cards_of(job) == list(lab.in_nomad(job).values()) == [sorted([B, C])]
    assert [each["id"] for each in lab.site.live().values()] == [live(job)[0]["id"]]
    assert lab.site.findings() == []

    lab.cluster.run("job", "stop", "-detach", job["handovers"][0]["nomad_job"])
    assert lab.ended(job)["state"] == "stopped"


def test_a_job_of_two_cards_gets_the_pair_that_nvlink_joins(lab):
    lab.site.post(f"/gpus/{A}/cordon", {"reason": "leaves one linked pair"})
    try:
        job = lab.verified(lab.submit(nomad_job("linked", gpus=2)))
    finally:
        lab.site.post(f"/gpus/{A}/uncordon")
    assert cards_of(job) == list(lab.in_nomad(job).values()) == [sorted([B, C])]


def test_a_batch_job_ends_with_the_exit_code_of_its_task(lab):
    no_restarts = nomad_job("once", type="batch").replace(
        "count = 1", "restart { attempts = 0 }", 1
    )
    job = lab.ended(lab.submit(no_restarts, "exit 7"))
    assert (job["state"], [each["exit_code"] for each in job["allocations"]]) == ("failed", [7])


def test_several_instances_keep_their_parts_and_one_whose_card_dies_is_placed_anew(lab):
    job = lab.verified(lab.submit(SERVICE), count=3)
    before = lab.in_nomad(job)
    assert sorted(before.values()) == cards_of(job)
    ports = {e["AllocID"]: e["Port"] for e in lab.ask("service", "info", "-json", "web")}
    rendered = {id: lab.cluster.run("alloc", "fs", id, "main/local/self").split() for id in before}
    assert sorted(index for index, _ in rendered.values()) == ["0", "1", "2"]
    assert {id: int(port) for id, (_, port) in rendered.items()} == ports

    [dying] = live(job)[0]["gpus"]
    section = f"[gpu {'abcd'[UUIDS.index(dying)]}]"
    stub.append(lab.site.cards, section, "xids = 79")
    try:
        job = lab.verified(job, count=3, after=1)
        after = lab.in_nomad(job)
    finally:
        lab.site.post(f"/gpus/{dying}/clear-fault", {"reason": "a test"}, status=None)
    assert sorted(after.values()) == cards_of(job) == sorted([e] for e in UUIDS if e != dying)
    assert len(before.keys() & after.keys()) == 2, "the other instances were not restarted"
    assert job["allocations"][0]["ending"] == "withdrawn"

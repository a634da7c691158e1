"""Jobs that we place and a real Nomad client runs, beside a real server and a real agent.

The client has only the docker driver. The cards and NVIDIA's runtime and image are stand-ins.
"""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.nomad_jobs import nomad_job
from tests.nvml_stub import stub
from tests.shared import SHARED
from tests.story.installation import GPULEDGER
from tests.story.processes import until
from tests.watching.docker import IMAGE
from tests.watching.nomad import nomad
from tests.watching.sandbox import GPUS
from tests.watching.site import Site

pytestmark = pytest.mark.system

# The stub's own cards. The public example pins the second and the third.
A, B, C, D = UUIDS = re.findall(r"(?m)^uuid = (.+)", (stub.NODES / "rtx2070s-x4.ini").read_text())
MODEL = "NVIDIA GeForce RTX 2070 SUPER"
CARDS = [replace(gpu, uuid=uuid, model=MODEL) for gpu, uuid in zip(GPUS, UUIDS, strict=True)]
# Each NVLink joins two cards that are far apart on PCIe.
PEERS = {"a": "42", "b": "41", "c": "0A", "d": "09"}
NOMAD_URL = "http://127.0.0.1:4646"  # in the sandbox's own network
OUR_EXAMPLE = Path(__file__).parents[2] / "examples/pinned.nomad.hcl"
PUBLIC_EXAMPLE = SHARED / "nomad/examples/pinned-2070.nomad.hcl"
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
      template {
        data        = <<-END
          {{ print "NVIDIA_VISIBLE" "_DEVICES" }}=all
          {{ print "NOMAD_ALLOC" "_ID" }}=another
          {{ print "GPULEDGER_" "ALLOCATION" }}=another
        END
        destination = "local/computed.env"
        env         = true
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
        mirror = {"name": "prod", "kind": "nomad", "url": NOMAD_URL}
        site.post("/mirrors", mirror | {"may": ["place"]})

    def client(self, *arguments):
        login = {"GPULEDGER_URL": self.site.url, "GPULEDGER_TOKEN": self.site.token}
        return self.box.run(*GPULEDGER, *arguments, **login)

    def submit(self, text, *options):
        (self.box.folder / "job.nomad.hcl").write_text(text)
        command = ["submit", "--via", "prod", "--json", *options, "job.nomad.hcl"]
        return json.loads(self.client(*command))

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

    def ports_of(self, service):
        listed = json.loads(self.box.run("curl", "-s", f"{NOMAD_URL}/v1/service/{service}"))
        return {each["AllocID"]: each["Port"] for each in listed}

    def ask(self, *arguments):
        return json.loads(self.cluster.run(*arguments))


def in_our_image(text, *command):
    """Changes only the job's driver and image, and its command if one is given."""
    config = f'config {{\nimage = "{IMAGE}"\nargs = {json.dumps(command)}\n}}'
    return re.sub(r'driver = "\w+"\s+config {[^}]*}', f'driver = "docker"\n{config}', text)


def live(job):
    return [each for each in job["allocations"] if not each["ended_at"]]


def cards_of(job):
    return sorted(sorted(each["gpus"]) for each in live(job))


@pytest.fixture(scope="module")
def shared_nomad_lab():
    with nomad(CARDS, "docker") as cluster:
        yield Lab(cluster)


@pytest.fixture
def lab(shared_nomad_lab):
    yield shared_nomad_lab
    for job in shared_nomad_lab.site.items("/jobs?live=true"):
        shared_nomad_lab.stop(job)


def test_the_pinned_example_gets_its_two_cards(lab):
    public = PUBLIC_EXAMPLE.exists() and in_our_image(PUBLIC_EXAMPLE.read_text())
    job = lab.verified(lab.submit(public or OUR_EXAMPLE.read_text()))
    assert cards_of(job) == list(lab.in_nomad(job).values()) == [sorted([B, C])]
    assert [each["id"] for each in lab.site.live().values()] == [live(job)[0]["id"]]
    assert lab.site.findings() == []
    with pytest.raises(AssertionError, match="`nomad alloc logs ") as refusal:
        lab.client("logs", job["id"])
    command = re.search("`nomad (.+?)`", str(refusal.value))[1].split()
    files = sorted(f"/dev/nvidia{each.minor}" for each in CARDS if each.uuid in (B, C))
    until(lambda: lab.cluster.run(*command).split() == files, lambda: lab.cluster.run(*command))

    lab.cluster.run("job", "stop", "-detach", job["handovers"][0]["nomad_job"])
    assert lab.ended(job)["state"] == "stopped"


def test_a_job_that_needs_nvlink_waits_for_a_pair_that_it_joins(lab):
    for uuid in A, B:
        lab.site.post(f"/gpus/{uuid}/cordon", {"reason": "leaves two cards with no link"})
    try:
        job = lab.submit(in_our_image(nomad_job("linked", gpus=2)), "--nvlink")
        assert lab.once(job, lambda found: "NVLink" in (found["reason"] or ""))["state"] == "queued"
        lab.site.post(f"/gpus/{B}/uncordon")
        job = lab.verified(job)
    finally:
        for uuid in A, B:
            lab.site.post(f"/gpus/{uuid}/uncordon", status=None)
    assert cards_of(job) == list(lab.in_nomad(job).values()) == [sorted([B, C])]


def test_a_batch_job_ends_with_the_exit_code_of_its_task(lab):
    no_restarts = nomad_job("once", type="batch").replace(
        "count = 1", "restart { attempts = 0 }", 1
    )
    job = lab.ended(lab.submit(in_our_image(no_restarts, "sh", "-c", "exit 7")))
    assert (job["state"], [each["exit_code"] for each in job["allocations"]]) == ("failed", [7])


def test_a_job_whose_container_cannot_start_fails_and_says_so(lab):
    job = lab.ended(lab.submit(in_our_image(nomad_job("typo", type="batch"), "nosuch")))
    assert job["state"] == "failed"
    assert "(Driver Failure), and `nomad alloc status " in job["handovers"][0]["summary"]


def test_several_instances_keep_their_parts_and_one_whose_card_dies_is_placed_anew(lab):
    job = lab.verified(lab.submit(in_our_image(SERVICE)), count=3)
    before = lab.in_nomad(job)
    assert sorted(before.values()) == cards_of(job)
    until(lambda: len(lab.ports_of("web")) == 3)
    ports = lab.ports_of("web")
    rendered = {id: lab.cluster.run("alloc", "fs", id, "main/local/self").split() for id in before}
    assert sorted(index for index, _ in rendered.values()) == ["0", "1", "2"]
    assert {id: int(port) for id, (_, port) in rendered.items()} == ports
    id = next(iter(before))
    script = "echo $NOMAD_ALLOC_ID $GPULEDGER_ALLOCATION $NVIDIA_VISIBLE_DEVICES"
    its = lab.cluster.run("alloc", "exec", "-i=false", "-t=false", id, "sh", "-c", script)
    [ours] = [each["id"] for each in live(job) if each["gpus"] == before[id]]
    assert its.split() == [id, ours, *before[id]], "a template cannot change these"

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

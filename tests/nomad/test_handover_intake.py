"""What a real Nomad parses, validates and then does with the job that it is sent."""

import json
from pathlib import Path
from uuid import uuid4

import httpx
import pytest

from gpuledger.integrations.mirrors.models import MirroredNode
from gpuledger.integrations.nomad.intake import prepare
from gpuledger_common.errors import Refusal
from scheduling.spec.handover.guard import Allowances, check_allowed
from scheduling.spec.handover.pinning import Pin, nomad_job_id, pinned_job
from scheduling.spec.handover.prepared import prepared_from, read_written
from tests.api_client import gpu_uuid, node
from tests.nomad.front import in_front_of
from tests.nomad.mirrored import A, B, C, D, Mirrored
from tests.nomad.rig import Rig
from tests.nomad.server import old_nomad_binary
from tests.nomad_jobs import nomad_job

SERVING = """
variable "replicas" { type = number }
variable "flags" { type = list(string) }
variable "motto" { type = string }

job "serving" {
  datacenters = ["dc1"]
  meta { run = uuidv4() }
  update { max_parallel = 1 }

  group "web" {
    count = var.replicas
    constraint { distinct_hosts = true }
    network {
      port "http" { to = 8000 }
    }
    service {
      provider = "nomad"
      port     = "http"
      tags     = ["shard-${NOMAD_ALLOC_INDEX}"]
      check {
        type     = "http"
        path     = "/health"
        interval = "10s"
        timeout  = "2s"
      }
    }
    task "server" {
      driver = "docker"
      config {
        image   = "vllm/vllm-openai"
        args    = var.flags
        ports   = ["http"]
        volumes = ["local:/etc/server:ro"]
        ulimit { memlock = "-1" }
      }
      env { MOTTO = var.motto }
      template {
        data        = "port: {{ env \\"NOMAD_PORT_http\\" }}"
        destination = "local/server.yml"
      }
      resources {
        device "nvidia/gpu" { count = 2 }
      }
    }
  }
}
"""
VARIABLES = {"replicas": "2", "flags": '["--fast", "1"]', "motto": 'a "b" ${c} %{d}'}


@pytest.fixture
def cluster(cluster):
    cluster.allow("place")
    cluster.sync()
    return cluster


def job_with(*, config="", task="", group="", job="", count=1):
    text = nomad_job("train", extra=job, count=count).replace('"cuda" }', f'"cuda" }}\n{task}')
    text = text.replace('config { image = "cuda" }', f'config {{\nimage = "cuda"\n{config}\n}}')
    return text.replace('group "work" {', f'group "work" {{\n{group}')


def pin(name, group, instance, gpus):
    row = MirroredNode.objects.get(node=name)
    return Pin(group, instance, gpus, row.remote_id, row.description)


def hand_over(cluster, prepared, *pins):
    job = pinned_job(prepared.document, id=nomad_job_id(prepared.spec.name, uuid4().hex), pins=pins)
    check_allowed(job, prepared.allowances, "")
    result = cluster.rig.run(job)
    assert not result.failures
    return result, cluster.rig.api("GET", f"/v1/job/{job['ID']}")


def refusal(source, variables=None):
    with pytest.raises(Refusal) as raised:
        prepare("prod", source, variables or {})
    return raised.value.status, str(raised.value)


def test_each_instance_runs_on_its_own_cards_with_its_templates_services_and_ports(cluster):
    for name in "n1", "n2":
        cluster.add_node(name, attributes={"nomad.service_discovery": "true"})
    cluster.sync()
    far = [gpu_uuid("n2/3"), gpu_uuid("n2/0")]
    prepared = prepare("prod", SERVING, VARIABLES)
    pins = pin("n1", "web", 0, {"server": [[B, D]]}), pin("n2", "web", 1, {"server": [far]})

    result, stored = hand_over(cluster, prepared, *pins)

    placed = {each.group: (each.node, each.uuids) for each in result.allocations}
    assert placed == {"web-0": ("n1", sorted([B, D])), "web-1": ("n2", sorted(far))}
    assert cluster.rig.api("GET", f"/v1/job/{result.job_id}/deployments") == []
    for index, group in enumerate(stored["TaskGroups"]):
        [service], [task], policy = group["Services"], group["Tasks"], group["ReschedulePolicy"]
        assert (group["Count"], policy["Attempts"], policy["Unlimited"]) == (1, 0, False)
        assert (service["Name"], service["Tags"]) == ("serving-web", [f"shard-{index}"])
        assert service["Checks"][0]["Path"] == "/health"
        assert group["Networks"][0]["DynamicPorts"][0]["To"] == 8000
        assert [each["DestPath"] for each in task["Templates"]] == ["local/server.yml"]
        assert task["Config"]["args"] == ["--fast", "1"]
        assert task["Env"]["MOTTO"] == VARIABLES["motto"]


def test_pins_hold_where_nomad_alone_would_misplace_the_job(cluster):
    """Its nodes look alike, a block spans two models, and a loose block precedes a strict one."""
    mixed = node("mixed")
    mixed["gpus"][0]["model"] = "Tesla T4"
    cluster.rig.add_nodes([mixed, *(node(f"alike-{at}") for at in range(20))])
    cluster.sync()
    t4, first, second, third = (each["uuid"] for each in mixed["gpus"])
    prepared = prepare("prod", nomad_job("train", gpus=2, tasks=("a", "b"), count=2), {})
    alike = [gpu_uuid(f"alike-13/{at}") for at in range(4)]

    result, _ = hand_over(
        cluster,
        prepared,
        pin("mixed", "work", 0, {"a": [[t4, third]], "b": [[first, second]]}),
        pin("alike-13", "work", 1, {"a": [alike[1::2]], "b": [alike[::2]]}),
    )

    got = [
        {task: {uuid for block in blocks for uuid in block} for task, blocks in e.devices.items()}
        for e in result.allocations
    ]
    assert got == [
        {"a": {t4, third}, "b": {first, second}},
        {"a": set(alike[1::2]), "b": set(alike[::2])},
    ]


def test_a_failed_batch_instance_is_not_rescheduled(cluster):
    source = nomad_job("train", type="batch", extra='reschedule {\nattempts = 5\ndelay = "5s"\n}')
    prepared = prepare("prod", source, {})
    result, _ = hand_over(cluster, prepared, pin("n1", "work", 0, {"main": [[C]]}))

    cluster.rig.set_status(result.allocations, "failed")

    evaluations = cluster.rig.api("GET", f"/v1/job/{result.job_id}/evaluations")
    assert [each["TriggeredBy"] for each in evaluations] == ["job-register"]
    assert any("reschedule is turned off" in each for each in prepared.spec.warnings)


def test_a_job_as_nomad_stores_it_can_be_handed_over_and_its_namesake_is_untouched(cluster):
    [theirs] = cluster.run("train", ("ids", "set_contains", A))
    before = cluster.rig.api("GET", "/v1/job/train")

    prepared = prepare("prod", json.dumps({"Job": before}), {})
    result, _ = hand_over(cluster, prepared, pin("n1", "work", 0, {"main": [[B]]}))

    assert result.allocations[0].uuids == [B]
    assert cluster.rig.api("GET", "/v1/job/train") == before
    assert cluster.rig.allocations("train") == [theirs]


@pytest.mark.parametrize("name", ["pinned", "serving"])
def test_the_examples_can_be_handed_over(cluster, name):
    source = (Path(__file__).parents[2] / f"examples/{name}.nomad.hcl").read_text()
    assert prepare("prod", source, {}).spec.name == name
    assert cluster.rig.api("GET", "/v1/jobs") == []


def test_the_guard_reads_what_nomad_makes_of_the_hcl(cluster):
    template = 'template {\ndestination = "local/a"\ndata = %s\n}'
    cases = [
        ("privileged", {"config": 'privileged = md5("") != ""'}),
        ("privileged", {"config": 'privileged = "${meta.yes}"'}),
        ("host_mounts", {"config": 'mount {\ntype = "bind"\nsource = "/"\ntarget = "/a"\n}'}),
        ("host_mounts", {"group": 'volume "a" {\ntype = "host"\nsource = "a"\n}'}),
        ("host_namespaces", {"config": 'pid_mode = lower("HOST")'}),
        ("cap_add", {"config": 'cap_add = ["sys_admin"]'}),
        ("devices", {"config": 'devices = [{ host_path = "/dev/nvidia0" }]'}),
        ("vault", {"job": "vault {}"}),
        ("vault", {"group": 'vault { role = "a" }'}),
        ("identity", {"task": "identity { env = true }"}),
        ("identity", {"task": 'identity {\nname = "default"\nfile = true\n}'}),
        ("identity", {"task": 'identity {\nname = "aws"\naud = ["a"]\n}'}),
        ("variables", {"task": template % 'join("", ["{{ nomad", "Var `a` }}"])'}),
        ("variables", {"job": 'secret "a" {\nprovider = "nomad"\npath = "a"\n}'}),
    ]
    for allowance, parts in cases:
        status, message = refusal(job_with(**parts))
        assert (status, f"add {allowance} to" in message) == (403, True), (parts, message)
    assert set(cluster.front.writes) == {"POST /v1/jobs/parse"}

    cluster.allow("place", allow=["privileged"])
    assert prepare("prod", job_with(config="privileged = true"), {})


def test_what_cannot_be_handed_over_is_refused_by_name(cluster):
    volume = 'volume "a" {\ntype = "host"\nsource = "a"\nper_alloc = true\n}'
    cases = {
        "type system": nomad_job("a", type="system"),
        "type sysbatch": nomad_job("a", type="sysbatch"),
        "periodic": nomad_job("a", type="batch", extra='periodic { crons = ["@daily"] }'),
        "parameterized": nomad_job("a", type="batch", extra="parameterized {}"),
        "canary": job_with(job="update { canary = 1 }"),
        "scaling": job_with(group="scaling { max = 3 }"),
        "per_alloc": job_with(group=volume, count=2),
        "disconnect": job_with(group='disconnect { lost_after = "1h" }'),
        "share": '{"name": "a", "gpu_memory": "10GiB"}',
        "Only a Nomad job": '{"name": "a"}',
    }
    for name, source in cases.items():
        status, message = refusal(source)
        assert (status, name in message) == (422, True), message


def test_what_nomad_would_refuse_is_refused_before_the_job_waits(cluster):
    escaping = job_with(task='template {\ndata = "a"\ndestination = "../../../a"\n}')
    assert "Nomad would refuse the job" in refusal(escaping)[1]
    assert "Nomad cannot read the job" in refusal(job_with(config='args = [file("a")]'))[1]


def test_nomad_is_not_asked_about_a_closed_namespace_or_a_huge_expression(cluster):
    assert 'the namespace "vision"' in refusal(job_with(job='namespace = "vision"'))[1]
    huge = "args = setproduct(range(1000), range(1000))"
    assert "smaller loops" in refusal(job_with(config=huge))[1]
    assert cluster.front.writes == []

    cluster.allow("place", namespaces={"*": ["vision"]})
    assert prepare("prod", job_with(job='namespace = "vision"'), {}).spec.namespace == "vision"


def test_nothing_is_sent_without_the_right_to_place(cluster):
    cluster.allow()
    assert "does not have the right to place" in refusal(nomad_job("a"))[1]
    assert cluster.front.writes == []


def test_an_outage_or_a_weak_token_is_not_blamed_on_the_job(cluster):
    cluster.rig.set_policy(cluster.policy, 'node { policy = "read" }')
    status, message = refusal(nomad_job("a"))
    assert (status, "submit-job" in message) == (503, True), message

    cluster.front.answer = lambda request: httpx.Response(500, text="No cluster leader")
    status, message = refusal(nomad_job("a"))
    assert (status, "No cluster leader" in message) == (503, True), message


def test_one_old_server_among_new_ones_is_enough_for_a_refusal(cluster):
    def add_member(path, content):
        [member] = content["Members"]
        content["Members"].append(member | {"Tags": member["Tags"] | {"build": "1.6.1"}})

    cluster.front.edit = add_member
    assert "runs 1.6.1" in refusal(nomad_job("a"))[1]


@pytest.mark.system
def test_a_nomad_that_ignores_pins_is_refused_with_the_releases_that_have_the_fix(root):
    with Rig(binary=old_nomad_binary()) as rig, in_front_of(rig.url) as front:
        Mirrored(rig, front, root).add(may=["place"])
        status, message = refusal(nomad_job("a"))
        assert front.writes == []
        # The fixed releases of that series write their JSON as this one does.
        source = SERVING.replace("{ type = ", "{ default = 1 } # ").replace("var.flags", "[]")
        old_json = json.dumps(rig.parse(source))

    assert status == 409
    assert all(each in message for each in ("1.5.6", "18141", "1.4.13", "1.5.9", "1.6.2"))
    allowances = Allowances("prod", {"*": ["default"]}, ["docker"], [])
    assert prepared_from(read_written(source, {}), old_json, allowances).spec.name == "serving"

"""What the tasks of a pinned job see under a real Nomad client."""

import json

import pytest

from gpuledger_agent.wire import Fingerprint, Host, Labels, NodeDescription
from scheduling.spec.handover.guard import Allowances, check_allowed
from scheduling.spec.handover.pinning import Pin, pinned_job
from scheduling.spec.handover.prepared import prepared_from, read_written
from tests.story.processes import until
from tests.watching.nomad import nomad
from tests.watching.sandbox import GPUS, A, B, C, D

JOB = """
job "serving" {
  meta { shard = "s${NOMAD_ALLOC_INDEX}" }
  group "web" {
    count = 2
    network {
      port "http" {}
    }
    service {
      provider = "nomad"
      port     = "http"
      tags     = ["${NOMAD_ALLOC_NAME}"]
    }
    task "main" {
      driver = "exec"
      config {
        command = "/busybox"
        args = ["sh", "-c", "echo $0 $RANK $SHARD $NOMAD_META_shard $NOMAD_GROUP_NAME $NVIDIA_VISIBLE_DEVICES /dev/nvidia* > local/seen; exec /busybox sleep 600", "${NOMAD_ALLOC_INDEX}"]
      }
      env { RANK = "${NOMAD_ALLOC_INDEX}" }
      template {
        data        = <<-END
          SHARD={{ env "NOMAD_ALLOC_INDEX" }}
          {{ "NVIDIA" }}_VISIBLE_DEVICES=all
        END
        destination = "local/env"
        env         = true
      }
      resources {
        cpu    = 50
        memory = 32
        device "nvidia/gpu" {}
        device "nvidia/gpu" {}
      }
    }
  }
}
"""  # noqa: E501
ALLOWANCES = Allowances("prod", {"*": ["default"]}, ["exec"], [])


@pytest.mark.system
def test_a_split_group_keeps_its_names_and_indices_and_sees_just_its_cards():
    with nomad() as cluster:

        def ask(*arguments):
            return json.loads(cluster.run(*arguments))

        (cluster.box.folder / "job.hcl").write_text(JOB)
        parsed = cluster.run("job", "run", "-output", "job.hcl")
        document = prepared_from(read_written(JOB, {}), parsed, ALLOWANCES).document
        [node] = until(lambda: ask("node", "status", "-json"), lambda: cluster.client.output)
        described = NodeDescription("n1", Labels(), Fingerprint(Host(0, 0, 0), GPUS))
        pins = [
            Pin("web", 0, {"main": [[D], [B]]}, node["ID"], described),
            Pin("web", 1, {"main": [[A], [C]]}, node["ID"], described),
        ]
        job = pinned_job(document, id="pinned", pins=pins)
        check_allowed(job, ALLOWANCES, "")
        (cluster.box.folder / "job.json").write_text(json.dumps(job))
        cluster.run("job", "run", "-detach", "-json", "job.json")

        def seen():
            files = (cluster.box.folder / "client/alloc").glob("*/main/local/seen")
            lines = sorted(filter(None, (each.read_text().strip() for each in files)))
            return lines if len(lines) == 2 else None

        assert until(seen, lambda: cluster.client.output) == [
            f"0 0 0 s0 web {D},{B} /dev/nvidia200 /dev/nvidia201",
            f"1 1 1 s1 web {A},{C} /dev/nvidia202 /dev/nvidia203",
        ]
        services = ask("operator", "api", "/v1/service/serving-web")
        assert sorted(each["Tags"] for each in services) == [["serving.web[0]"], ["serving.web[1]"]]

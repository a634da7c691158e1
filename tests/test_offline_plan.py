import json
import subprocess
import sys
from pathlib import Path

import pytest

from gpuledger.offline_plan import main
from tests.api_client import gpu_uuid, node
from tests.nomad_jobs import nomad_job

MANAGE = Path(__file__).parents[1] / "manage.py"
FLEET = {"nodes": [node("n1")]}


def plan(folder, job, *flags):
    (folder / "fleet.json").write_text(json.dumps(FLEET), "utf-8-sig")
    command = [sys.executable, MANAGE, "plan", "--fleet", "fleet.json", "-", *flags]
    environment = {"GPULEDGER_DATA_DIR": str(folder / "data")}
    return subprocess.run(
        command, input=job, cwd=folder, env=environment, capture_output=True, text=True
    )


def test_a_plan_needs_no_server_and_no_data_folder(tmp_path):
    result = plan(tmp_path, nomad_job("train", pin=[gpu_uuid("n1/2")]))
    assert result.stdout == f"work[0] on n1: {gpu_uuid('n1/2')}\nThe whole job fits.\n"
    assert (result.returncode, (tmp_path / "data").exists()) == (0, False)


def test_it_answers_as_the_api_does(tmp_path, api):
    job = json.dumps({"name": "big", "min_memory": "80 GiB"})
    result = plan(tmp_path, job, "--json")
    api.post("/nodes", FLEET)
    assert (result.returncode, json.loads(result.stdout)) == (1, api.post("/jobs/plan", job))


def test_a_job_file_can_require_nvlink(tmp_path):
    result = plan(tmp_path, nomad_job("train", gpus=2), "--nvlink")
    assert (result.returncode, "No NVLink is known" in result.stdout) == (1, True)


def test_it_prints_a_jobs_warnings(tmp_path):
    job = {"runtime_constraints": {}, "scheduling_parameters": {"partitions": ["fast"]}}
    last = plan(tmp_path, json.dumps(job)).stdout.splitlines()[-1]
    assert last.startswith("Warning: scheduling_parameters.partitions is not matched")


def test_bad_input_names_its_cause(tmp_path):
    result = plan(tmp_path, '{"name": "x"}', "--node", "n2")
    assert (result.returncode, result.stdout) == (2, "")
    assert "no node named n2" in result.stderr


@pytest.mark.parametrize(
    "name", ["arvados.json", "pinned.nomad.hcl", "serving.nomad.hcl", "short.json"]
)
def test_every_example_job_fits_the_example_fleet(name):
    examples = MANAGE.with_name("examples")
    assert main(["--fleet", str(examples / "fleet.json"), str(examples / name)]) == 0

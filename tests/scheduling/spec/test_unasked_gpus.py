"""A task that reaches for GPUs with no device block is given none, and is told so."""

import pytest

from scheduling.spec.reader import read_job
from tests.scheduling.spec.job_texts import hcl, read

TOP = 'variable "unset" {};variable "runtime" { default = "nvidia" }'


@pytest.mark.parametrize(
    ("task", "setting"),
    [
        ('config { runtime = "nvidia" }', "config.runtime"),
        ("config {;image = var.unset;runtime = var.runtime;}", "config.runtime"),
        ('config { runtime = "nvidia-cdi" }', "config.runtime"),
        ('env { NVIDIA_VISIBLE_DEVICES = "all" }', "NVIDIA_VISIBLE_DEVICES"),
        ("env { NVIDIA_VISIBLE_DEVICES = var.unset }", "NVIDIA_VISIBLE_DEVICES"),
        ("env = { CUDA_VISIBLE_DEVICES = 0 }", "CUDA_VISIBLE_DEVICES"),
        ('template {;env = true;data = "NVIDIA_VISIBLE_DEVICES=all";}', "NVIDIA_VISIBLE_DEVICES"),
        ('config { devices = ["nvidia.com/gpu=all"] }', "config.devices"),
        ('config { devices = [{ host_path = "/dev/nvidia0" }] }', "config.devices"),
        ('config {;devices { host_path = "/dev/kfd" };}', "config.devices"),
        ('config { args = ["run", "--gpus", "all", "cuda"] }', "config.args"),
        ('config { args = ["run", "--device", "/dev/nvidia0", "cuda"] }', "config.args"),
        ('config {;mount { source = "/dev/nvidia0" };}', "config.mount"),
        ('config { mounts = [{ source = "/dev/nvidia0" }] }', "config.mounts"),
        (
            'template {;env = true;data = "export CUDA_VISIBLE_DEVICES=0";}',
            "CUDA_VISIBLE_DEVICES",
        ),
    ],
)
def test_it_is_warned_of_unless_it_has_a_device_block(task, setting):
    [warning] = read(hcl(top=TOP, task=task)).warnings
    assert warning.startswith(f'The task "t" reaches for GPUs through {setting}, but')
    assert read(hcl(top=TOP, task=task, resources='device "gpu" {}')).warnings == ()


@pytest.mark.parametrize(
    "task",
    [
        'config { runtime = "runc" }',
        "config { runtime = var.unset }",
        'env { NVIDIA_VISIBLE_DEVICES = "void" }',
        'env { CUDA_VISIBLE_DEVICES = "" }',
        'config {;runtime = "nvidia";};env { NVIDIA_VISIBLE_DEVICES = "none" }',
        'config { devices = ["/dev/ttyUSB0"] }',
        'config { args = ["train.py", "--gpus", "0"] }',
        'config {;mount { source = "/data" };}',
        "env = 3",
    ],
)
def test_one_that_wants_no_gpu_is_not(task):
    assert read(hcl(top=TOP, task=task)).warnings == ()


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"Config": {"runtime": "nvidia"}, "Env": {"NVIDIA_VISIBLE_DEVICES": "all"}}, 1),
        ({"Templates": [{"Envvars": True, "EmbeddedTmpl": "A=1\nNVIDIA_VISIBLE_DEVICES=0"}]}, 1),
        ({"Config": [3], "Env": "x", "Templates": [None]}, 0),
    ],
)
def test_json_is_read_alike(fields, count):
    task = {"Name": "t", "Driver": "docker", **fields}
    assert len(read({"ID": "j", "TaskGroups": [{"Name": "g", "Tasks": [task]}]}).warnings) == count


def test_looking_does_not_make_a_job_private():
    job = hcl(top=TOP, task='env = { KEY = var.unset, NVIDIA_VISIBLE_DEVICES = "all" }')
    spec = read_job(job, {"unset": "hush"})
    assert (len(spec.warnings), spec.private) == (1, False)

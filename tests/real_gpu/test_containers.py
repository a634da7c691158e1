"""The verdict on a container agrees with whether CUDA really works in it."""

import json
import os
import secrets
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.story.processes import Process, until

pytestmark = pytest.mark.skipif(
    os.geteuid() or not shutil.which("runc"), reason="it needs root and runc"
)
CONTROLS = ["/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"]


def device(path):
    number = os.stat(path).st_rdev
    return {"type": "c", "major": os.major(number), "minor": os.minor(number)}


def runtime_spec(id, command, env, files, rules):
    """The container has this machine's files, read-only, and only those of its devices."""
    shared = [e for e in Path("/").iterdir() if e.is_dir() and e.name not in ("dev", "proc")]
    return {
        "ociVersion": "1.0.2",
        "root": {"path": "root"},
        "process": {
            "cwd": "/",
            "args": command,
            "env": [f"{name}={value}" for name, value in env.items()],
        },
        "mounts": [
            {"destination": "/proc", "type": "proc", "source": "proc"},
            {"destination": "/dev", "type": "tmpfs", "source": "tmpfs"},
            *(
                {
                    "destination": str(e),
                    "type": "bind",
                    "source": str(e),
                    "options": ["rbind", "ro"],
                }
                for e in shared
            ),
        ],
        "linux": {
            "cgroupsPath": f"/docker/{id}",
            "namespaces": [{"type": "pid"}, {"type": "mount"}],
            "devices": [{"path": each, "fileMode": 0o666, **device(each)} for each in files],
            "resources": {
                "devices": [
                    {"allow": False, "access": "rwm"},
                    *({"allow": True, "access": "rw", **device(each)} for each in rules),
                ]
            },
        },
    }


@pytest.fixture
def start(tmp_path, cuda_work):
    def start(env, files, rules):
        id = secrets.token_hex(32)
        script = '"$@" || { echo CUDA failed; sleep 600; }'
        command = ["sh", "-c", script, "sh", *map(str, cuda_work(256))]
        spec = runtime_spec(id, command, {"PATH": os.defpath, **env}, files, rules)
        (tmp_path / "root").mkdir()
        (tmp_path / "config.json").write_text(json.dumps(spec))
        cleanup.callback(subprocess.run, ["runc", "delete", "--force", id], check=False)
        return Process(["runc", "run", "--bundle", tmp_path, id], tmp_path / "container.log")

    with ExitStack() as cleanup:
        yield start


@pytest.mark.parametrize(
    ("lacks", "said", "verdict"),
    [
        ("nothing", " computes", "verified"),
        ("the card's file", "CUDA failed", "drift"),
        ("the card's rule", "CUDA failed", "drift"),
        ("the rule for nvidia-uvm", "CUDA failed", "drift"),
    ],
)
def test_access_is_what_cuda_finds(api, card, start, lacks, said, verdict):
    [allocation] = api.post("/jobs", {"name": "boxed", "uuids": [card]})["allocations"]
    own = f"/dev/nvidia{api.get(f'/gpus/{card}')['minor']}"
    files, rules = {own, *CONTROLS}, {own, *CONTROLS}
    files.discard({"the card's file": own}.get(lacks))
    rules.discard({"the card's rule": own, "the rule for nvidia-uvm": CONTROLS[1]}.get(lacks))
    start(allocation["env"], files, rules).wait_for(said)

    def judged():
        now = api.get(f"/allocations/{allocation['id']}")
        return now["basis"] and (now["verdict"], now["basis"])

    assert until(judged) == (verdict, "access")

"""Real Podman containers with stand-in GPU device files, and no registry.

    with podman.rig(folder) as rig:
        a = rig.cards[0]
        container = rig.run("--device", a.device)  # or a.cdi_name
        site.join("n1", token, **rig.environment)  # an agent that has those cards

A rig has its own storage, UUIDs and minors, so that rigs on one machine leave each other alone.
"""

import json
import os
import random
import re
import shlex
import shutil
import stat
import subprocess
import uuid
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from gpuledger_agent.workloads.device_cgroups import Hierarchies
from tests.nvml_stub import stub
from tests.story.processes import PATIENCE_SECONDS, until

IMAGE = "localhost/busybox:latest"
SLEEP = ("sleep", "600")
NVIDIA_MAJOR = 195
_CDI_FOLDER = Path("/var/run/cdi")
# The default limits need CAP_SYS_RESOURCE, and crun 1.8 refuses a hybrid cgroup layout.
_SETTINGS = """
[containers]
default_ulimits = ["nofile=1024:1024", "nproc=1024:1024"]
netns = "none"
[engine]
runtime = "runc"
stop_timeout = 0
"""


@dataclass(frozen=True)
class Card:
    uuid: str
    minor: int
    file: Path

    @property
    def device(self):
        """For --device or --volume."""
        return f"{self.file}:/dev/{self.file.name}"

    @property
    def cdi_name(self):
        return f"nvidia.com/gpu={self.uuid}"


@dataclass(frozen=True)
class Container:
    id: str
    pid: int

    def withdraw(self, card):
        """Takes the card's cgroup v1 rule away, and leaves its device file."""
        require_hierarchy("devices")
        path = re.search(r":devices:(.*)", Path(f"/proc/{self.pid}/cgroup").read_text())[1]
        rule = f"c {NVIDIA_MAJOR}:{card.minor} rwm"
        Path(f"/sys/fs/cgroup/devices{path}/devices.deny").write_text(rule)


@contextmanager
def rig(folder, hardware="rtx2070s-x4.ini"):
    """`folder` gets the NVML stub and its node file."""
    if os.geteuid() or not all(map(shutil.which, ["podman", "runc", "busybox"])):
        pytest.skip("real containers need root, podman, runc and busybox-static")
    # Podman refuses long paths, such as pytest's.
    with TemporaryDirectory(prefix="pod", dir="/tmp") as storage:
        made = Rig(Path(folder), Path(storage), hardware)
        try:
            made.prepare()
            yield made
        finally:
            made.close()


class Rig:
    def __init__(self, folder, storage, hardware):
        self.storage, self.program = storage, storage / "bin/podman"
        self._spec = _CDI_FOLDER / f"gpuledger-test-{storage.name}.json"
        self._service = None
        library = stub.build(folder / "nvml")
        self.node = stub.copy_node(hardware, folder)
        self.cards = _make_unique(self.node, storage)  # in NVML's order
        # For an agent or a client: these cards, and this rig as `podman`.
        self.environment = {
            **stub.environment(library, self.node),
            "PATH": f"{self.program.parent}:{os.environ['PATH']}",
        }

    def prepare(self):
        self._write_program()
        self._import_image()
        devices = [_cdi_device(card) for card in self.cards]
        edits = {"env": ["NVIDIA_VISIBLE_DEVICES=void"]}  # as in the specs that NVIDIA generates
        spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "containerEdits": edits}
        _CDI_FOLDER.mkdir(exist_ok=True)
        self._spec.write_text(json.dumps({**spec, "devices": devices}))

    def podman(self, *arguments):
        command = [self.program, *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def run(self, *options, command=SLEEP, **variables):
        """Starts a container in the background. Keywords are its environment."""
        pid_file = self.storage / f"{uuid.uuid4().hex}.pid"
        settings = [f"--env={name}={value}" for name, value in variables.items()]
        name = self.podman("run", "-d", "--pidfile", pid_file, *settings, *options, IMAGE, *command)
        pid = int(pid_file.read_text())
        until(lambda: not _is_runc(pid))
        return Container(name, pid)

    def remove(self, *containers):
        """With no arguments, all of them."""
        self.podman("rm", "--force", "--time=0", *([each.id for each in containers] or ["--all"]))

    def serve(self):
        """Starts the API service, and returns its URL."""
        socket = self.storage / "podman.sock"
        if not self._service:
            command = [self.program, "system", "service", "--time=0", f"unix://{socket}"]
            self._service = subprocess.Popen(command)
            until(socket.exists)
        return f"unix://{socket}"

    def close(self):
        self._spec.unlink(missing_ok=True)
        if self._service:
            self._service.kill()
            self._service.wait()
        self.remove()

    def _write_program(self):
        settings = self.storage / "containers.conf"
        settings.write_text(_SETTINGS)
        command = [shutil.which("podman"), "--storage-driver=vfs"]
        command += [f"--{name}={self.storage / name}" for name in ("root", "runroot", "tmpdir")]
        self.program.parent.mkdir()
        self.program.write_text(
            f"#!/bin/sh\nunset CONTAINER_HOST\n"
            f'CONTAINERS_CONF={settings} exec {shlex.join(command)} "$@"\n'
        )
        self.program.chmod(0o755)

    def _import_image(self):
        programs = self.storage / "image/bin"
        programs.mkdir(parents=True)
        shutil.copy(shutil.which("busybox"), programs)
        for name in subprocess.check_output(["busybox", "--list"], text=True).split():
            if name != "busybox":
                (programs / name).symlink_to("busybox")
        archive = shutil.make_archive(self.storage / "image", "tar", programs.parent)
        self.podman("import", "--quiet", "--change", "ENV PATH=/bin", archive, IMAGE)


def require_hierarchy(name):
    """The mount of "devices" (cgroup v1) or "unified" (v2)."""
    if not (mount := getattr(Hierarchies.find(), name)):
        pytest.skip(f"needs the {name} cgroup hierarchy")
    return Path(mount.point)


def make_device(path, minor, major=NVIDIA_MAJOR):
    os.mknod(path, stat.S_IFCHR | 0o666, os.makedev(major, minor))
    return path


def _make_unique(node, folder):
    """A card's file keeps the name that the sample's minor gives it, such as nvidia2."""
    text, offset = node.read_text(), random.SystemRandom().randrange(16, 248, 8)
    text = re.sub(r"(?m)^uuid = .*", lambda _: f"uuid = GPU-{uuid.uuid4()}", text)
    minors = [int(each) for each in re.findall(r"(?m)^minor = (\d+)", text)]
    node.write_text(re.sub(r"(?m)^minor = (\d+)", lambda m: f"minor = {int(m[1]) + offset}", text))
    return [
        Card(name, minor + offset, make_device(folder / f"nvidia{minor}", minor + offset))
        for name, minor in zip(re.findall(r"(?m)^uuid = (.*)", text), minors, strict=True)
    ]


def _cdi_device(card):
    file = {"path": f"/dev/{card.file.name}", "hostPath": str(card.file)}
    return {"name": card.uuid, "containerEdits": {"deviceNodes": [file]}}


def _is_runc(pid):
    try:
        return Path(f"/proc/{pid}/comm").read_text().startswith("runc")
    except OSError:
        return False

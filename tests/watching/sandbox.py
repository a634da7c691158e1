"""A corner of this machine for a real scheduler: its own folder, cgroups, mounts, pids, network."""

import ctypes
import os
import secrets
import shutil
import signal
import stat
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest

from gpuledger_agent.wire import Gpu
from tests.api_client import gpu_uuid
from tests.story.processes import Process, until

CGROUPS = Path("/sys/fs/cgroup")
# No real machine has these minors, so no other agent takes the stand-ins for its own cards.
# Their order differs from that of the indices, on purpose.
MINORS = (202, 200, 203, 201)
GPUS = tuple(
    Gpu(gpu_uuid(f"watched/{index}"), "NVIDIA L4", index=index, minor=minor)
    for index, minor in enumerate(MINORS)
)
A, B, C, D = (gpu.uuid for gpu in GPUS)


def program(name, variable=""):
    found = shutil.which(os.environ.get(variable) or name)
    return found or pytest.skip(f"needs {name} on PATH" + (f" or in {variable}" * bool(variable)))


class Sandbox:
    def __init__(self, folder):
        self.folder, self.cgroup = folder, f"gpuledger-test-{secrets.token_hex(4)}"
        self._processes, self._numbers = [], count()
        self.hierarchies = [path.parent for path in CGROUPS.glob("*/cgroup.procs")]
        self.hierarchies = sorted({each.resolve() for each in self.hierarchies})

    def open(self):
        self.folder.chmod(0o755)
        for minor in MINORS:
            os.mknod(self.folder / f"nvidia{minor}", stat.S_IFCHR, os.makedev(195, minor))
            (self.folder / f"nvidia{minor}").chmod(0o666)
        for hierarchy in self.hierarchies:
            (hierarchy / self.cgroup).mkdir()
        for name in ("cpuset.cpus", "cpuset.mems"):
            (CGROUPS / "cpuset" / self.cgroup / name).write_text(
                (CGROUPS / "cpuset" / name).read_text()
            )
        # With no address but 127.0.0.1, the C library resolves nothing for Slurm.
        network = "ip link set lo up && ip address add 127.0.0.2/8 dev lo"
        apart = ["unshare", "--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        # Its input ends if the tests are killed, and so then does all that runs here.
        first = f"{network} && echo ready && cat; exit"
        theirs, self._lifeline = os.pipe()
        self._holder = self._start([*apart, "sh", "-c", first], {}, stdin=theirs)
        os.close(theirs)
        self._holder.wait_for("ready")

    def start(self, *command, **variables):
        return self._start(self._inside(command), variables)

    def run(self, *command, input=None, **variables):
        options = {"env": _environment(variables), "input": input}
        done = subprocess.run(self._inside(command), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def stop(self, process, number=signal.SIGTERM):
        """Ends one that `start` returned."""
        os.kill(child_of(process.pid), number)
        process.wait()

    def kill(self, process):
        self.stop(process, signal.SIGKILL)

    @contextmanager
    def network(self):
        """The sockets that this thread opens meanwhile are in the sandbox's network."""
        inside = f"/proc/{child_of(self._holder.pid)}/ns/net"
        with open("/proc/thread-self/ns/net") as ours, open(inside) as theirs:
            _join(theirs)
            try:
                yield
            finally:
                _join(ours)

    def close(self):
        """All that runs here ends with the first process of its pid namespace."""
        for process in self._processes:
            print(process.output[-4000:])  # pytest shows it if the test failed
        if self._processes:
            self._holder.kill()
            os.close(self._lifeline)
        for process in self._processes:
            process.wait()
        for hierarchy in self.hierarchies:
            remove_cgroup(hierarchy / self.cgroup)

    def _inside(self, command):
        enter = ["nsenter", f"--target={child_of(self._holder.pid)}", "-m", "-n", "-u", "-p"]
        return [*enter, "env", f"--chdir={self.folder}", *map(str, command)]

    def _start(self, command, variables, **options):
        log = self.folder / f"{next(self._numbers)}.log"
        self._processes.append(Process(command, log, env=_environment(variables), **options))
        return self._processes[-1]


def child_of(pid):
    return int(Path(f"/proc/{pid}/task/{pid}/children").read_text())


def _join(namespace):
    """Python has os.setns only from 3.12."""
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
        raise OSError(ctypes.get_errno(), "setns failed")


def _environment(variables):
    return {"PATH": f"{os.environ['PATH']}:/usr/sbin", **{k: str(v) for k, v in variables.items()}}


def remove_cgroup(cgroup):
    for folder, _, _ in os.walk(cgroup, topdown=False):
        until(lambda folder=folder: _removed(folder))


def _removed(folder):
    with suppress(OSError):
        os.rmdir(folder)
    return not os.path.exists(folder)


@contextmanager
def sandbox():
    if os.geteuid() != 0 or not (CGROUPS / "devices").is_dir():
        pytest.skip("needs root and cgroup v1")
    for name in ("unshare", "nsenter", "ip"):
        program(name)
    with ExitStack() as cleanup:
        # Short, because sockets go in it.
        box = Sandbox(Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gl-"))))
        cleanup.callback(box.close)
        box.open()
        yield box

"""Server processes that can be killed, frozen and started again."""

import os
import random
import secrets
import shutil
import signal
import socket
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest

from tests.faults.skewed_agent import tidy_after_libfaketime
from tests.story.processes import Process, until
from tests.story.services import _hand_to_a_plain_user, _postgresql_programs

_ports = iter(random.SystemRandom().sample(range(20_000, 32_000), 12_000))


def lasting_port():
    """Below those that the kernel lends to clients, so it stays free while its server is down."""
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise AssertionError("No port is free.")


class Daemon:
    def __init__(self, launch, fatal_signal=signal.SIGKILL):
        self._launch, self._fatal_signal = launch, fatal_signal
        self._frozen = []
        self.process = None

    @property
    def is_running(self):
        # WNOWAIT leaves it to be reaped, so its id cannot pass to a stranger meanwhile.
        with suppress(ChildProcessError):
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            return self.process and not os.waitid(os.P_PID, self.process.pid, flags)
        return False

    def start(self):
        if not self.is_running:
            self.process = self._launch()

    def kill(self):
        self.thaw()
        if self.process:
            self.process.stop(self._fatal_signal)
            tidy_after_libfaketime(self.process.pid)
            self.process = None

    def freeze(self):
        pid = self.process.pid
        os.kill(pid, signal.SIGSTOP)
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        self._frozen = [*map(int, children), pid]
        self._signal_frozen(signal.SIGSTOP)

    def thaw(self):
        self._signal_frozen(signal.SIGCONT)
        self._frozen = []

    def _signal_frozen(self, number):
        for pid in self._frozen:
            with suppress(ProcessLookupError):
                os.kill(pid, number)


def redis(logs):
    """A daemon that keeps nothing over a restart, and its URL."""
    program = shutil.which("redis-server") or pytest.skip("needs redis-server on PATH")
    port, runs = lasting_port(), count()

    def launch():
        command = [program, "--bind", "127.0.0.1", "--port", port, "--save", ""]
        server = Process(command, logs / f"redis-{next(runs)}.log", cwd=logs)
        return server.wait_for("Ready to accept connections")

    return Daemon(launch), f"redis://127.0.0.1:{port}/0"


def postgresql(folder, logs):
    """A daemon that stops with no checkpoint, so each start is a crash recovery, and its URL."""
    programs, password = _postgresql_programs(), secrets.token_hex()
    port, runs = lasting_port(), count()
    folder.mkdir()
    (folder / "password").write_text(password)
    options = {"cwd": folder, "env": {"LC_ALL": "C"}, **_hand_to_a_plain_user(folder)}
    create = [programs / "initdb", "data", "-U", "tests", "-E", "UTF8", "--wal-segsize=1"]
    create += ["--auth=scram-sha-256", "--pwfile=password"]
    initdb = Process(create, logs / "initdb.log", **options)
    assert initdb.wait() == 0, initdb.output

    def launch():
        serve = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        serve += ["-c", "min_wal_size=2MB", "-c", "max_wal_size=16MB"]
        server = Process(serve, logs / f"postgresql-{next(runs)}.log", **options)
        until(lambda: "ready to accept connections" in server.output, lambda: server.output)
        return server

    url = f"postgresql://tests:{password}@127.0.0.1:{port}/postgres"
    return Daemon(launch, signal.SIGQUIT), url

"""An agent in a process of its own, where libfaketime can set the clock that OpenSSL reads."""

import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from gpuledger_agent.agent import start_agent
from gpuledger_agent.options import Options

CHECKOUT = Path(__file__).parents[2]


class SkewedAgent:
    """It resumes from a state folder, and asks this process for each reply."""

    def __init__(self, folder, days, reply):
        ours, theirs = socket.socketpair()
        clock = {"FAKETIME": f"{days:+}d", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
        with theirs, (folder / "agent.log").open("a") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__, folder],
                cwd=CHECKOUT,
                env=os.environ | clock | {"LD_PRELOAD": str(libfaketime())},
                stdin=theirs,
                stderr=log,
            )
        pipe = Connection(ours.detach())
        pipe.recv()  # it is listening
        threading.Thread(target=_relay, args=(pipe, reply), daemon=True).start()

    def close(self):
        self._process.kill()
        self._process.wait()
        tidy_after_libfaketime(self._process.pid)


def libfaketime():
    found = sorted(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"))
    return found[0] if found else pytest.skip("needs libfaketime")


def tidy_after_libfaketime(pid):
    """It leaves these behind a process that was killed."""
    for name in (f"faketime_shm_{pid}", f"sem.faketime_sem_{pid}"):
        Path("/dev/shm", name).unlink(missing_ok=True)


def _relay(pipe, reply):
    with suppress(EOFError, OSError), pipe:
        while pipe.recv():
            pipe.send(reply())


def _serve(folder):
    pipe, turn, parent = Connection(0), threading.Lock(), os.getppid()

    def reply():
        with turn:
            pipe.send("poll")
            return pipe.recv()

    with turn:
        start_agent(Options(folder), reply)
        pipe.send("listening")
    while os.getppid() == parent:
        threading.Event().wait(1)


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))

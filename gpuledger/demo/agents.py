"""Real agents for the simulated nodes, in a process of their own as they would be elsewhere."""

import multiprocessing
import resource
import shutil
import signal
import socket
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from gpuledger.demo import hardware
from gpuledger.demo.machine import Machine
from gpuledger.up.process import STOP_SIGNALS
from gpuledger_agent import __version__
from gpuledger_agent.agent import start_agent
from gpuledger_agent.errors import AgentError
from gpuledger_agent.maintenance import IN_MAINTENANCE
from gpuledger_agent.options import Options
from gpuledger_agent.wire import NodeDescription, PollReply

JOINING_AT_ONCE = 4
FILES_PER_NODE = 3  # its lock, its port and a poll
SPARE_FILES = 256


class Agents:
    """Create this first: it forks, which is safe and cheap before Django or any thread starts."""

    def __init__(self, nodes: int, folder: Path) -> None:
        _allow_open_files(nodes)
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=self._run, args=(theirs, nodes, folder))
        self._process.start()
        theirs.close()

    def join(self, url: str, token: str) -> None:
        """Returns once every node is enrolled."""
        self._pipe.send((url, token))
        if problem := self._pipe.recv():
            raise SystemExit(f"A simulated node could not join. {problem}")

    def show(self, machines: list[Machine]) -> None:
        """Sends these machines to their agents, and returns once polls will show the change."""
        self._pipe.send(machines)
        self._pipe.recv()

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _run(self, pipe: Connection, nodes: int, folder: Path) -> None:
        self._pipe.close()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        with suppress(EOFError, OSError):
            described = (hardware.describe(*each) for each in hardware.kinds(nodes))
            fleet = {each.name: _Node(each) for each in described}
            pipe.send(_join_all(fleet.values(), folder, *pipe.recv()))
            while True:
                for machine in pipe.recv():
                    fleet[machine.name].become(machine)
                pipe.send(None)
        # The pipe closes only if the server was killed, and so could not tidy up.
        shutil.rmtree(folder, ignore_errors=True)


class _Node:
    def __init__(self, description: NodeDescription) -> None:
        self._machine = Machine(description.name, description.fingerprint)
        self._labels = description.labels

    def join(self, folder: Path, url: str, token: str) -> None:
        name = self._machine.name
        options = Options(folder / "agents" / name, url, token, name, 0, labels=self._labels)
        self._agent = start_agent(options, self._reply)

    def become(self, machine: Machine) -> None:
        if machine.is_down and not self._machine.is_down:
            self._agent.close()
            # Holding the port without listening refuses polls, and keeps other programs off it.
            self._port = socket.socket()
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            self._port.bind((self._agent.state.listen, self._agent.state.port))
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
        self._machine = machine

    def _reply(self) -> PollReply:
        if IN_MAINTENANCE.get():
            return PollReply(__version__, released=True)
        return self._machine.reply(time.time())


def _join_all(nodes: Iterable[_Node], folder: Path, url: str, token: str) -> str:
    """Returns an error message, which is empty if every node joined."""
    with ThreadPoolExecutor(JOINING_AT_ONCE) as pool:
        try:
            list(pool.map(lambda node: node.join(folder, url, token), nodes))
        except (AgentError, OSError, RuntimeError) as error:
            return str(error)
    return ""


def _allow_open_files(nodes: int) -> None:
    needed = FILES_PER_NODE * nodes + SPARE_FILES
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= allowed < needed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (needed, most))
        except (OSError, ValueError):
            raise SystemExit(
                f"{nodes:,} nodes need {needed:,} open files, more than this account may have. "
                "Choose fewer --nodes, or raise `ulimit -Hn`."
            ) from None

"""Real agents for the simulated nodes, in a process of their own as they would be elsewhere."""

import multiprocessing
import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from gpuledger.demo import hardware
from gpuledger.up.process import STOP_SIGNALS
from gpuledger_agent import __version__
from gpuledger_agent.agent import Agent, start_agent
from gpuledger_agent.errors import AgentError
from gpuledger_agent.options import Options
from gpuledger_agent.wire import NodeDescription, PollReply

JOINING_AT_ONCE = 4
FILES_PER_NODE = 3  # its lock, its port and a poll
SPARE_FILES = 256


class Agents:
    """Make this first: it forks, which is safe and cheap before Django or any thread starts."""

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

    def close(self) -> None:
        self._process.kill()
        self._process.join()

    def _run(self, pipe: Connection, nodes: int, folder: Path) -> None:
        self._pipe.close()
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        with suppress(EOFError, OSError):
            pipe.send(_join_all(nodes, folder, *pipe.recv()))
            pipe.recv()
        # The pipe closes only if the server was killed, and so could not tidy up.
        shutil.rmtree(folder, ignore_errors=True)


def _join_all(nodes: int, folder: Path, url: str, token: str) -> str:
    """Returns what went wrong, if anything."""

    def join(node: NodeDescription) -> Agent:
        options = Options(
            folder / "agents" / node.name, url, token, node.name, 0, labels=node.labels
        )
        return start_agent(options, lambda: PollReply(__version__, node.fingerprint))

    with ThreadPoolExecutor(JOINING_AT_ONCE) as pool:
        try:
            list(pool.map(join, (hardware.describe(*each) for each in hardware.kinds(nodes))))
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

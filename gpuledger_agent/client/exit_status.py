"""The client's commands. Each is a module with a `main`, imported only when it is called."""

from __future__ import annotations

import os
import signal
import sys
from importlib import import_module

from gpuledger_agent.errors import AgentError, UnreachableError
from gpuledger_agent.terminal import escaped

COMMANDS = {
    "run": "run a command or a container here, on GPUs of its own",
    "login": "store the server's URL and your token",
    "submit": "submit a job file",
    "plan": "show what a job would get, and change nothing",
    "status": "show this node's GPUs and the live jobs, or one job",
    "stop": "stop jobs",
    "report": "check an allocation: nvidia-smi -L | gpuledger report",
}
YES, NO, REFUSED, UNREACHABLE = 0, 1, 2, 3


def main(command: str, arguments: list[str]) -> int:
    module = "run.command" if command == "run" else command
    try:
        status = import_module(f"gpuledger_agent.client.{module}").main(arguments)
        sys.stdout.flush()
    except AgentError as error:
        print(escaped(f"gpuledger {command}: {error}"), file=sys.stderr)
        return UNREACHABLE if isinstance(error, UnreachableError) else REFUSED
    except KeyboardInterrupt:
        return die_of(signal.SIGINT)
    except BrokenPipeError:
        return die_of(signal.SIGPIPE)
    return int(status)


def die_of(number: int) -> int:
    """A shell ends a loop or a script only if its command died of the signal."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    return 128 + number  # a container's first process outlives its own signals

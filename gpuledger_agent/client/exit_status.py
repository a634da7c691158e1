"""The exit statuses of the client's commands."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable

from gpuledger_agent.errors import AgentError, UnreachableError
from gpuledger_agent.terminal import escaped

YES, NO, REFUSED, UNREACHABLE = 0, 1, 2, 3


def of(command: str, run: Callable[[], int]) -> int:
    """Runs a client command. An error is printed, and turned into an exit status."""
    try:
        status = run()
        sys.stdout.flush()
    except AgentError as error:
        print(escaped(f"gpuledger {command}: {error}"), file=sys.stderr)
        return UNREACHABLE if isinstance(error, UnreachableError) else REFUSED
    except KeyboardInterrupt:
        return die_of(signal.SIGINT)
    except BrokenPipeError:
        return die_of(signal.SIGPIPE)
    return status


def die_of(number: int) -> int:
    """Ends this process by the signal, since only then does a shell stop its loop or script."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    os.kill(os.getpid(), number)
    return 128 + number  # a container's first process outlives its own signals

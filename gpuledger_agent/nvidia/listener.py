"""Holds NVML open while certain processes work, and writes a line for each Xid meanwhile.

Its standard input gives the node's root and the processes' pids. It ends as soon as those processes
have ended, a reset or an upgrade starts, or its standard input is closed.
"""

from __future__ import annotations

import json
import select
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

import pynvml

from gpuledger_agent.nvidia import library
from gpuledger_agent.nvidia.programs import NewPrograms, is_alive
from gpuledger_agent.nvidia.queries import XidEvents, read_uuid

_LOOK_SECONDS = 0.05


def main(replies: BinaryIO) -> None:
    root, pids = json.loads(sys.stdin.buffer.readline())
    programs = NewPrograms(Path(root))
    try:
        events = _listen(Path(root))
    except pynvml.NVMLError:
        return  # the next survey reports it
    is_wanted = True
    while is_wanted:
        is_closed = select.select([sys.stdin], [], [], _LOOK_SECONDS)[0]
        is_wanted = any(map(is_alive, pids)) and not (is_closed or programs.need_the_driver())
        # This comes last, since the Xid that ends a process matters most.
        replies.writelines(f"{uuid} {number}\n".encode() for uuid, number in events.drain())
        replies.flush()


def _listen(root: Path) -> XidEvents:
    library.load(root)
    pynvml.nvmlInit()
    events = XidEvents()
    for index in range(pynvml.nvmlDeviceGetCount()):
        with suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            events.listen_to(handle, read_uuid(handle))
    return events

"""An inherited file descriptor whose file name says which allocation a process belongs to.

A program that sets its title overwrites its environment, often before a poll has read it. Its
descriptors are not affected.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from urllib.parse import quote, unquote

_DESCRIPTOR = 231  # clear of the numbers that shells and their scripts use
_NAME = re.compile(r"/gpuledger@([^@/]+)@([^@/]*)@[^@/]+$")
_MAX_PREFIX = 240  # of a file's name


@contextmanager
def open_allocation_fd(allocation: str, task: str = "") -> Iterator[tuple[int, ...]]:
    """Opens the descriptor. Start the process in this block, with what it yields as `pass_fds`."""
    prefix = f"gpuledger@{quote(allocation, safe='')}@{quote(task, safe='')}@"
    if len(prefix) > _MAX_PREFIX:
        yield ()
        return
    with NamedTemporaryFile(prefix=prefix) as file:
        os.dup2(file.fileno(), _DESCRIPTOR)
    try:
        yield (_DESCRIPTOR,)
    finally:
        os.close(_DESCRIPTOR)


def read_allocation_fd(pid: int) -> tuple[str, str]:
    """The process's allocation and task, which are empty if it lacks the descriptor."""
    try:
        found = _NAME.search(os.readlink(f"/proc/{pid}/fd/{_DESCRIPTOR}"))
    except OSError:
        found = None
    return (unquote(found[1]), unquote(found[2])) if found else ("", "")

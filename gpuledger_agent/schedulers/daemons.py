"""Finds schedulers' daemons among this machine's processes."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

RESCAN_SECONDS = 60
YOUNG_SECONDS = 30
# Anyone can give a process a daemon's name, and be root in a container. Such a process must not
# take the node off offer or choose files for the agent to read. Its NSpid line has several pids.
_ROOT_ON_THE_HOST = re.compile(r"^Uid:\t0\t0\t.*^NSpid:\t\d+$", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Daemon:
    """A scheduler's daemon. With pid 0 it has not been seen, and its defaults are assumed."""

    root: Path
    pid: int = 0
    parent: int = 0
    arguments: tuple[str, ...] = ()

    @property
    def proc(self) -> Path:
        return self.root / "proc" / str(self.pid)

    def option(self, name: str) -> str:
        """The last value given as `--name value`, `--name=value`, `-n value` or `-nvalue`."""
        prefix = f"{name}=" if name.startswith("--") else name
        value = ""
        for argument, following in zip(self.arguments, (*self.arguments[1:], "")):
            if argument == name:
                value = following
            elif argument.startswith(prefix):
                value = argument[len(prefix) :]
        return value

    def variable(self, name: str) -> str:
        with suppress(OSError):
            for entry in _strings(self.proc / "environ"):
                if entry.startswith(f"{name}="):
                    return entry[len(name) + 1 :]
        return ""

    def file(self, path: str) -> Path:
        """The path as the running daemon sees it, since the daemon may have mounts of its own."""
        its_root = self.proc / "root"
        return (its_root if os.path.isdir(its_root) else self.root) / path.lstrip("/")


class DaemonFinder:
    """Finds daemons by process name.

    `exec` renames a process, so the names of young processes are read at every call, and all names
    now and then.
    """

    def __init__(self, root: Path, programs: Sequence[str], clock: Callable[[], float]) -> None:
        self._root, self._programs, self._clock = root, programs, clock
        self._others: set[str] = set()
        self._first_seen: dict[str, float] = {}
        self._rescan_at = 0.0

    def running(self) -> dict[str, Daemon]:
        """The running daemons, by the name of their program."""
        if self._clock() >= self._rescan_at:
            self._others, self._rescan_at = set(), self._clock() + RESCAN_SECONDS
        pids = set(filter(str.isdigit, os.listdir(self._root / "proc")))
        self._others &= pids
        now = self._clock()
        self._first_seen = {pid: self._first_seen.get(pid, now) for pid in pids}
        found = {}
        for pid in sorted(pids - self._others, key=int):
            with suppress(OSError):  # it has just ended
                name = self._name(pid)
                if name not in self._programs:
                    if now - self._first_seen[pid] >= YOUNG_SECONDS:
                        self._others.add(pid)
                elif name not in found and (daemon := self._daemon(pid)):
                    found[name] = daemon
        return found

    def _name(self, pid: str) -> str:
        with open(f"{self._root}/proc/{pid}/comm", "rb", buffering=0) as file:
            return file.read(64).decode(errors="replace").rstrip("\n")

    def _daemon(self, pid: str) -> Daemon | None:
        folder = self._root / "proc" / pid
        status = (folder / "status").read_text(errors="replace")
        parent = re.search(r"^PPid:\t(\d+)", status, re.MULTILINE)
        arguments = _strings(folder / "cmdline")  # a zombie has none
        if parent and arguments and _ROOT_ON_THE_HOST.search(status) and not _is_setuid(folder):
            return Daemon(self._root, int(pid), int(parent[1]), arguments)
        return None


def _is_setuid(process: Path) -> bool:
    """Such a program can become root, with the name and the variables that its user chose."""
    try:
        return bool((process / "exe").stat().st_mode & stat.S_ISUID)
    except OSError:
        return False


def _strings(path: Path) -> tuple[str, ...]:
    return tuple(filter(None, path.read_bytes().decode(errors="replace").split("\0")))

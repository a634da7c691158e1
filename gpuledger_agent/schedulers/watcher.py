"""Asks each scheduler's reader for its assignments, at every poll."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

from gpuledger_agent.observation import Watch, Workload
from gpuledger_agent.schedulers.daemons import Daemon, DaemonFinder
from gpuledger_agent.schedulers.kubernetes import Kubernetes
from gpuledger_agent.schedulers.nomad import Nomad
from gpuledger_agent.schedulers.slurm import Slurm
from gpuledger_agent.wire import Gpu

GRACE_SECONDS = 300


class Reader(Protocol):
    scheduler: str
    programs: tuple[str, ...]  # as the kernel names them, in at most 15 characters
    daemon: str  # as people name it

    def watch(self, daemon: Daemon, gpus: Sequence[Gpu], work: Sequence[Workload]) -> Watch | None:
        """The scheduler's assignments, or None if it hands out none of these GPUs.

        `work` holds only that scheduler's workloads.
        """


class Watcher:
    def __init__(self, root: Path = Path("/"), clock: Callable[[], float] = time.monotonic) -> None:
        readers: list[Reader] = [Kubernetes(), Nomad(), Slurm(clock)]
        self._finder = DaemonFinder(
            root, [name for each in readers for name in each.programs], clock
        )
        self._trackers = [_Tracker(reader, Daemon(root), clock) for reader in readers]

    def watches(self, gpus: Sequence[Gpu], workloads: Sequence[Workload]) -> tuple[Watch, ...]:
        running = self._finder.running()
        found = (each.watch(running, gpus, workloads) for each in self._trackers if gpus)
        return tuple(watch for watch in found if watch)


class _Tracker:
    """Keeps a scheduler counted as present while its daemon restarts."""

    def __init__(self, reader: Reader, daemon: Daemon, clock: Callable[[], float]) -> None:
        self._reader, self._daemon, self._clock = reader, daemon, clock
        self._was_watched = False
        # The clock starts at boot, so a daemon that has yet to start has its grace too.
        self._seen_at = 0.0

    def watch(
        self, running: dict[str, Daemon], gpus: Sequence[Gpu], workloads: Sequence[Workload]
    ) -> Watch | None:
        reader = self._reader
        work = [each for each in workloads if each.scheduler == reader.scheduler]
        daemon = next((running[name] for name in reader.programs if name in running), None)
        if daemon:
            self._daemon, self._seen_at = daemon, self._clock()
        watch = None
        if work or self._clock() < self._seen_at + GRACE_SECONDS:
            watch = reader.watch(self._daemon, gpus, work)
            if self._was_watched and not (watch or daemon):
                watch = Watch(reader.scheduler, error=f"{reader.daemon} is not running.")
        self._was_watched = watch is not None
        return watch

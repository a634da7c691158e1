"""Builds this machine's reply to a poll: its hardware, its readings and what runs on it."""

from __future__ import annotations

import os
import threading
from collections.abc import Container, Sequence
from dataclasses import replace

from gpuledger_agent import __version__
from gpuledger_agent.host import find_drivers, read_host, with_drivers
from gpuledger_agent.host_files import host_root
from gpuledger_agent.maintenance import IN_MAINTENANCE
from gpuledger_agent.nvidia.reader import NvmlReader, merge_with_known
from gpuledger_agent.nvidia.survey import Survey
from gpuledger_agent.observation import Observation, Watch, Workload
from gpuledger_agent.schedulers import Watcher
from gpuledger_agent.wire import Fingerprint, Gpu, PollReply
from gpuledger_agent.workloads.observer import Observer
from gpuledger_agent.workloads.procfs import list_pids
from gpuledger_agent.workloads.reporting import is_sandbox

MAX_REMEMBERED = 2000  # workloads, while no poll comes


class Fingerprinter:
    def __init__(self, nvml: NvmlReader, drivers: Sequence[str] = ()) -> None:
        self._nvml, self._drivers = nvml, drivers
        self._host = read_host(host_root())
        self._known: tuple[Gpu, ...] = ()
        self._is_in_maintenance = False  # its cards may be swapped or split meanwhile
        self._observer, self._watcher = Observer(os.getpid()), Watcher(host_root())
        self._workloads: dict[str, Workload] = {}  # the last poll's, and any that started since
        self._watching = threading.Lock()

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        """The GPUs as the last poll found them."""
        return () if self._is_in_maintenance else self._known

    def watches_with(self, newcomers: Sequence[Workload]) -> tuple[Watch, ...]:
        """Asks the schedulers between polls, since they soon forget a job that has ended."""
        with self._watching:
            self._workloads.update((each.id, each) for each in newcomers)
            for id in list(self._workloads)[:-MAX_REMEMBERED]:
                del self._workloads[id]
            return self._watcher.watches(self._known, list(self._workloads.values()))

    def reply(self) -> PollReply:
        if IN_MAINTENANCE.get():
            self._is_in_maintenance = True
            return PollReply(__version__, released=self._nvml.release())
        earlier_pids = list_pids()
        survey = self._nvml.read()
        if survey.error:
            return PollReply(__version__, error=survey.error, health=survey.health)
        gpus, unreadable = merge_with_known(survey, self._known)
        if unreadable and not gpus:
            error = f"No card could be read. {'; '.join(unreadable)}."
            return PollReply(__version__, error=error, health=survey.health)
        self._known, self._is_in_maintenance = gpus, False
        host = with_drivers(self._host, self._drivers or find_drivers())
        return PollReply(
            __version__,
            Fingerprint(host, gpus, unreadable),
            observation=self._observe(gpus, survey, earlier_pids),
            readings=survey.readings,
            health=survey.health,
        )

    def _observe(
        self, gpus: tuple[Gpu, ...], survey: Survey, earlier_pids: Container[int]
    ) -> Observation:
        seen = self._observer.observe(gpus, survey.processes, earlier_pids)
        with self._watching:
            self._workloads = {each.id: each for each in seen.workloads}
            watches = self._watcher.watches(gpus, seen.workloads)
        return replace(
            seen,
            # A pause container is not reported. It only shows the watcher that its pod is alive.
            workloads=tuple(each for each in seen.workloads if not is_sandbox(each)),
            unlisted={**seen.unlisted, **survey.unlisted},
            watches=watches,
        )

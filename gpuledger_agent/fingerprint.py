"""Builds this machine's reply to a poll: its hardware, its readings and what runs on it."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from dataclasses import replace

from gpuledger_agent import __version__
from gpuledger_agent.host import find_drivers, read_host, with_drivers
from gpuledger_agent.maintenance import IN_MAINTENANCE
from gpuledger_agent.nvidia.reader import NvmlReader, merge_with_known
from gpuledger_agent.nvidia.survey import Survey
from gpuledger_agent.observation import Observation
from gpuledger_agent.schedulers import Watcher
from gpuledger_agent.wire import Fingerprint, Gpu, PollReply
from gpuledger_agent.workloads.observer import Observer
from gpuledger_agent.workloads.procfs import list_pids
from gpuledger_agent.workloads.reporting import is_sandbox


class Fingerprinter:
    def __init__(self, nvml: NvmlReader, drivers: Sequence[str] = ()) -> None:
        self._nvml, self._drivers = nvml, drivers
        self._host = read_host()
        self._known: tuple[Gpu, ...] = ()
        self._observer, self._watcher = Observer(os.getpid()), Watcher()

    def reply(self) -> PollReply:
        if IN_MAINTENANCE.get():
            return PollReply(__version__, released=self._nvml.release())
        earlier_pids = list_pids()
        survey = self._nvml.read()
        if survey.error:
            return PollReply(__version__, error=survey.error, health=survey.health)
        gpus, unreadable = merge_with_known(survey, self._known)
        if unreadable and not gpus:
            error = f"No card could be read. {'; '.join(unreadable)}."
            return PollReply(__version__, error=error, health=survey.health)
        self._known = gpus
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
        return replace(
            seen,
            # A pause container is not reported. It only shows the watcher that its pod is alive.
            workloads=tuple(each for each in seen.workloads if not is_sandbox(each)),
            unlisted={**seen.unlisted, **survey.unlisted},
            watches=self._watcher.watches(gpus, seen.workloads),
        )

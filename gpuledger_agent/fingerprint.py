"""This machine's answer to a poll."""

from __future__ import annotations

from collections.abc import Sequence

from gpuledger_agent import __version__
from gpuledger_agent.host import find_drivers, read_host, with_drivers
from gpuledger_agent.nvml.inventory import recall
from gpuledger_agent.nvml.reader import NvmlReader
from gpuledger_agent.wire import Fingerprint, Gpu, PollReply


class Fingerprinter:
    def __init__(self, nvml: NvmlReader, drivers: Sequence[str] = ()) -> None:
        self._nvml, self._drivers = nvml, drivers
        self._host = read_host()
        self._known: tuple[Gpu, ...] = ()

    def reply(self) -> PollReply:
        survey = self._nvml.read()
        if survey.error:
            return PollReply(__version__, error=survey.error)
        gpus, unreadable = recall(survey, self._known)
        if unreadable and not gpus:
            return PollReply(__version__, error=f"No card could be read. {'; '.join(unreadable)}.")
        self._known = gpus
        host = with_drivers(self._host, self._drivers or find_drivers())
        return PollReply(__version__, Fingerprint(host, gpus, unreadable))

"""One session with NVML: it opens the library, surveys the cards and closes it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pynvml

from gpuledger_agent.nvidia import landlock, library, queries
from gpuledger_agent.nvidia.driver import PciBus
from gpuledger_agent.nvidia.queries import Handle, XidEvents
from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL, Request, Survey
from gpuledger_agent.wire import Gpu, Health, Reading


def survey(request: Request) -> Survey:
    root = Path(request.root)
    path = library.load(root)
    try:
        if request.hidden:
            landlock.refuse(root / "dev", [f"nvidia{minor}" for minor in request.hidden])
        pynvml.nvmlInit()
        result = _Session(PciBus(root)).survey(request)
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        result = Survey(error=library.advice_for(error))
    return replace(result, library=path or library.loaded_path())


class _Session:
    def __init__(self, bus: PciBus) -> None:
        self._bus, self._events, self._found = bus, XidEvents(), Survey()
        self._readings: list[Reading] = []
        self._health: dict[str, Health] = {}
        self._sound: dict[str, Handle] = {}

    def survey(self, request: Request) -> Survey:
        # By index, since a lookup by UUID may fail for every card once one is lost.
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid = queries.read_uuid(handle)
            except pynvml.NVMLError as error:
                self._found.lost.append((index, str(error)))
            else:
                self._add_card(handle, Gpu(uuid, UNKNOWN_MODEL, index=index))
        gpus = self._found.gpus
        has_wiring = not request.hidden and self._sound.keys() != set(request.wired)
        return replace(
            self._found,
            gpus=queries.add_wiring(gpus, self._sound, self._health) if has_wiring else gpus,
            has_wiring=has_wiring,
            readings=tuple(self._readings),
            health=tuple(self._health.values()),
            xids=self._events.drain() if request.takes_xids else [],
        )

    def _add_card(self, handle: Handle, card: Gpu) -> None:
        hears_xids = self._events.listen_to(handle, card.uuid)
        try:
            card = queries.read_card(handle, card, self._bus)
            health = queries.read_health(handle, card, self._bus)
            self._health[card.uuid] = replace(health, hears_xids=hears_xids)
            slices, unreadable = queries.read_slices(handle, card) if card.mig_enabled else ([], [])
            for gpu, its_handle in [(card, handle), *slices]:
                self._add_use(its_handle, gpu)
        except pynvml.NVMLError as error:
            self._found.gpus.append(replace(card, fault=str(error)))
            self._found.unlisted[card.uuid] = str(error)
        else:
            self._sound[card.uuid] = handle
            self._found.gpus.extend([card, *(gpu for gpu, _ in slices)])
            self._found.unreadable_slices.extend(unreadable)

    def _add_use(self, handle: Handle, gpu: Gpu) -> None:
        memory: tuple[tuple[int, int], ...] = ()
        if not gpu.mig_enabled:
            processes, memory, error = queries.read_processes(handle, gpu.uuid)
            self._found.processes.extend(processes)
            if error:
                self._found.unlisted[gpu.uuid] = error
        self._readings.append(replace(queries.read_gauges(handle, gpu.uuid), process_memory=memory))

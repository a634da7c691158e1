"""The process that calls NVML. It writes one Survey for each line on its standard input."""

from __future__ import annotations

import ctypes
import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace

import pynvml

from gpuledger_agent.nvidia.queries import (
    Handle,
    Topology,
    XidListener,
    read_card,
    read_gauges,
    read_health,
    read_processes,
    read_slices,
    read_uuid,
)
from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL, Survey
from gpuledger_agent.uuids import is_slice
from gpuledger_agent.wire import Gpu

_ADVICE = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "NVIDIA's library libnvidia-ml.so.1 was not found. Install the NVIDIA driver, or add "
        "the library's folder to LD_LIBRARY_PATH."
    ),
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: (
        "The NVIDIA driver is not loaded. Run `modprobe nvidia`, and see `dmesg` if that fails."
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "Driver/library version mismatch: the NVIDIA driver was upgraded while it was loaded. "
        "Reboot the node."
    ),
}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C, the agent ends this process
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the library prints warnings
    surveyor = _Surveyor()
    with suppress(BrokenPipeError), replies:
        for _request in sys.stdin.buffer:
            replies.write(surveyor.survey().encode())
            replies.flush()


class _Surveyor:
    def __init__(self) -> None:
        self._xids: XidListener | None = None
        self._topology = Topology()

    def survey(self) -> Survey:
        try:
            survey = self._in_session()
        except pynvml.NVMLError as error:
            default = f"NVML failed: {error}. See whether `nvidia-smi` works on the node."
            survey = Survey(error=_ADVICE.get(error.value, default))
        return replace(survey, xids=self._xids.drain() if self._xids else [])

    def _in_session(self) -> Survey:
        if not self._xids:
            # NVML counts its sessions. This first session stays open, to receive Xids and so
            # that the cards are not set up again at every poll.
            pynvml.nvmlInit()
            self._xids = XidListener()
            # Frees the heap that compiling pynvml used. NVML has loaded, so libc is glibc.
            ctypes.CDLL(None).malloc_trim(0)
        pynvml.nvmlInit()
        try:
            return self._survey_cards(self._xids)
        finally:
            pynvml.nvmlShutdown()

    def _survey_cards(self, xids: XidListener) -> Survey:
        survey = Survey()
        handles = _find_gpus(survey)
        cards = {uuid: handle for uuid, handle in handles.items() if not is_slice(uuid)}
        for gpu in survey.gpus:
            if gpu.uuid in handles and not gpu.mig_enabled:
                processes, error = read_processes(handles[gpu.uuid], gpu.uuid)
                survey.processes.extend(processes)
                if error:
                    survey.unlisted[gpu.uuid] = error
        return replace(
            survey,
            gpus=self._topology.add_to(survey.gpus, cards),
            readings=tuple(read_gauges(handle, uuid) for uuid, handle in handles.items()),
            health=tuple(
                replace(read_health(handle, uuid), hears_xids=xids.listen_to(handle, uuid))
                for uuid, handle in cards.items()
            ),
        )


def _find_gpus(survey: Survey) -> dict[str, Handle]:
    """Adds cards and slices to the survey, and returns the handles of those that answer."""
    handles: dict[str, Handle] = {}
    # By index, since a lookup by UUID may fail for every card once one is lost.
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            uuid = read_uuid(handle)
        except pynvml.NVMLError as error:
            survey.lost.append((index, str(error)))
            continue
        try:
            card = read_card(handle, uuid, index)
            slices, unreadable = read_slices(handle, card) if card.mig_enabled else ([], [])
        except pynvml.NVMLError as error:
            survey.gpus.append(Gpu(uuid, UNKNOWN_MODEL, index=index, fault=str(error)))
            survey.unlisted[uuid] = str(error)
            continue
        for gpu, its_handle in [(card, handle), *slices]:
            survey.gpus.append(gpu)
            handles[gpu.uuid] = its_handle
        survey.unreadable_slices.extend(unreadable)
    return handles

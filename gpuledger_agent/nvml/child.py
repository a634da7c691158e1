"""The process that calls NVML: one line of Survey for each line on its standard input."""

from __future__ import annotations

import os
import signal
import sys
from contextlib import suppress
from dataclasses import replace

import pynvml

from gpuledger_agent.nvml.calls import Handle
from gpuledger_agent.nvml.cards import read_card, read_slices, read_uuid
from gpuledger_agent.nvml.survey import UNKNOWN_MODEL, Survey
from gpuledger_agent.nvml.topology import with_topology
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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the agent, which ends this
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the library prints warnings
    # Sessions are counted. This one stays open, so that the cards are not set up at every poll.
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    with suppress(BrokenPipeError), replies:
        for _request in sys.stdin.buffer:
            replies.write(_survey().encode())
            replies.flush()


def _survey() -> Survey:
    try:
        pynvml.nvmlInit()
        try:
            return _survey_cards()
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        default = f"NVML failed: {error}. See whether `nvidia-smi` works on the node."
        return Survey(error=_ADVICE.get(error.value, default))


def _survey_cards() -> Survey:
    survey = Survey()
    sound: dict[str, Handle] = {}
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
            continue
        sound[uuid] = handle
        survey.gpus.extend([card, *slices])
        survey.unreadable_slices.extend(unreadable)
    return replace(survey, gpus=with_topology(survey.gpus, sound))

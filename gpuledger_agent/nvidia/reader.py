"""Asks a child process for a Survey within a deadline, and keeps what must outlive the child."""

from __future__ import annotations

import os
import selectors
import subprocess
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from gpuledger_agent.nvidia.survey import UNKNOWN_MODEL, Survey
from gpuledger_agent.wire import Gpu, Health

DEADLINE_SECONDS = 4.0
# A child that misses the deadline may only be slow, so it is not replaced at once.
PATIENCE_SECONDS = 120.0

_NO_PYNVML = 3
# The child gets our sys.path, so it finds the same code in a checkout, a wheel or a zip file.
_PROGRAM = f"""
import sys
sys.path[:] = sys.argv[1:]
try:
    import pynvml
except ImportError:
    sys.exit({_NO_PYNVML})
from gpuledger_agent.nvidia.child import main
main()
"""


class NvmlReader:
    """`deadline` limits one read. A child that is silent for `patience` seconds is replaced."""

    def __init__(
        self, deadline: float = DEADLINE_SECONDS, patience: float = PATIENCE_SECONDS
    ) -> None:
        self._deadline, self._patience = deadline, patience
        self._lock = threading.Lock()
        self._child: _Child | None = None
        self._tally = _XidTally()
        self._hung = Survey(
            error=f"NVML did not answer within {deadline:g} s, so the NVIDIA driver may be hung. "
            "See `dmesg` on the node."
        )

    def read(self) -> Survey:
        until = time.monotonic() + self._deadline
        if not self._lock.acquire(timeout=self._deadline):
            return self._hung
        try:
            return self._tally.add_totals_to(self._read(until))
        except TimeoutError:
            return self._tally.add_totals_to(self._hung)
        except OSError as error:
            return Survey(error=f"The process that reads NVML could not be started: {error}.")
        finally:
            self._lock.release()

    def close(self) -> None:
        self.release()

    def release(self) -> bool:
        """Closes NVML until the next read. Returns False if the child is stuck in the driver."""
        if child := self._child:
            child.kill()  # so that a poll that waits for the child releases the lock
        with self._lock:
            return not self._child or self._child.stop()

    def _read(self, until: float) -> Survey:
        if self._child and not self._child.is_usable(self._patience):
            if not self._child.stop():  # it is stuck in the kernel, as a new child would be
                raise TimeoutError
            self._child = None
        self._child = self._child or _Child(self._tally)
        survey = self._child.ask(until)
        if survey.error:
            self._child.stop()  # only a new process loads a repaired library
        return survey


class _Child:
    def __init__(self, tally: _XidTally) -> None:
        self._tally = tally
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self._process.stdin
        assert self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._received = b""
        self._asked_at: float | None = None
        self._stopped = False

    def is_usable(self, patience: float) -> bool:
        overdue = self._asked_at is not None and time.monotonic() - self._asked_at > patience
        return not (self._stopped or overdue) and self._process.poll() is None

    def ask(self, until: float) -> Survey:
        try:
            if self._asked_at is not None:
                self._receive(until)  # a late answer is dropped, but its Xids are counted
            self._asked_at = time.monotonic()
            self._requests.write(b"\n")
            return self._receive(until)
        except (EOFError, BrokenPipeError):
            return Survey(error=self._cause_of_death())

    def kill(self) -> None:
        self._stopped = True
        self._process.kill()

    def stop(self) -> bool:
        """Kills the process, and returns whether it has gone."""
        self.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=0.5)
        self._requests.close()
        self._replies.close()
        return self._process.returncode is not None

    def _receive(self, until: float) -> Survey:
        with selectors.DefaultSelector() as selector:
            selector.register(self._replies, selectors.EVENT_READ)
            while not self._received.endswith(b"\n"):
                if not selector.select(until - time.monotonic()):
                    raise TimeoutError
                if not (chunk := os.read(self._replies.fileno(), 2**16)):
                    raise EOFError
                self._received += chunk
        line, self._received, self._asked_at = self._received, b"", None
        survey = Survey.decode(line)
        self._tally.add(survey)
        return survey

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=0.5)
        if self._process.returncode == _NO_PYNVML:
            return "The module pynvml is missing. Run `pip install nvidia-ml-py` on the node."
        status = self._process.returncode
        return f"The process that reads NVML ended with status {status}. See the agent's log."


class _XidTally:
    """Counts each card's Xids since the agent started."""

    def __init__(self) -> None:
        self._id = os.urandom(8).hex()
        self._counts: dict[str, Counter[int]] = defaultdict(Counter)

    def add(self, survey: Survey) -> None:
        for uuid, number in survey.xids:
            self._counts[uuid][number] += 1

    def add_totals_to(self, survey: Survey) -> Survey:
        """Puts the totals in the survey's health, even for cards that no longer answer."""
        health = {each.uuid: each for each in survey.health}
        for uuid, counts in self._counts.items():
            known = health.get(uuid, Health(uuid))
            health[uuid] = replace(known, xids=dict(sorted(counts.items())), tally=self._id)
        return replace(survey, health=tuple(health.values()))


def merge_with_known(
    survey: Survey, known: Sequence[Gpu]
) -> tuple[tuple[Gpu, ...], tuple[str, ...]]:
    """Fills in lost and faulty cards from the last poll's GPUs.

    Returns the node's GPUs, and a message for each device that cannot be identified.
    """
    identified, nameless = _identify_lost(survey, known)
    previous = {gpu.uuid: gpu for gpu in known}
    gpus = []
    for gpu in [*survey.gpus, *identified]:
        if gpu.uuid not in previous:
            gpus.append(gpu)
        elif gpu.fault:
            gpus.append(_faulty(replace(previous[gpu.uuid], index=gpu.index), gpu.fault))
            gpus.extend(_faulty(each, gpu.fault) for each in known if each.parent == gpu.uuid)
        elif gpu.model == UNKNOWN_MODEL:
            gpus.append(replace(gpu, model=previous[gpu.uuid].model))
        else:
            gpus.append(gpu)
    return _in_card_order(gpus), (*nameless, *survey.unreadable_slices)


def _identify_lost(survey: Survey, known: Sequence[Gpu]) -> tuple[list[Gpu], list[str]]:
    answering = {gpu.uuid for gpu in survey.gpus}
    silent = [gpu for gpu in known if gpu.parent is None and gpu.uuid not in answering]
    # Indices shift when a card is removed, and then there is no telling which is which.
    if [card.index for card in silent] != [index for index, _ in survey.lost]:
        return [], [f"GPU {index}: {error}" for index, error in survey.lost]
    return [replace(card, fault=error) for card, (_, error) in zip(silent, survey.lost)], []


def _faulty(gpu: Gpu, fault: str) -> Gpu:
    return replace(gpu, fault=fault, nvlinks=(), pcie_distances={})


def _in_card_order(gpus: list[Gpu]) -> tuple[Gpu, ...]:
    indices = {gpu.uuid: gpu.index or 0 for gpu in gpus}
    return tuple(sorted(gpus, key=lambda gpu: indices[gpu.parent or gpu.uuid]))

"""What a Nomad client gave its tasks, from its own state file, which needs no token."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpuledger_agent.observation import NOMAD, Assignment, Watch, Workload
from gpuledger_agent.schedulers.bolt import Bolt
from gpuledger_agent.schedulers.daemons import Daemon
from gpuledger_agent.schedulers.unpacking import unpack
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Gpu

STATE_FILE = "state.db"
TRIES = 3
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


class Nomad:
    scheduler = NOMAD
    # A client hands out GPUs only through this plugin, which runs as its child.
    programs: tuple[str, ...] = ("nomad-device-nv",)
    daemon = "Nomad's NVIDIA plugin"

    def __init__(self) -> None:
        self._state_files: dict[int, str] = {}  # by the pid of the client
        # By allocation, whose devices never change. None: the client knows no such allocation.
        self._known: dict[str, Assignment | None] = {}

    def watch(self, daemon: Daemon, gpus: Sequence[Gpu], work: Sequence[Workload]) -> Watch | None:
        if not daemon.pid:
            return None
        client = replace(daemon, pid=daemon.parent)
        here = {each.scheduler_id for each in work}
        try:
            self._known = self._read(client, here)
        except (OSError, struct.error, *_MALFORMED) as error:
            cause = f"The Nomad client's state cannot be read ({error})."
            return Watch(NOMAD, error=f"{cause} Run the agent as root, or add a mirror.")
        assignments = (each for _, each in sorted(self._known.items()) if each and each.gpus)
        return Watch(NOMAD, tuple(assignments))

    def _read(self, client: Daemon, here: set[str]) -> dict[str, Assignment | None]:
        if client.pid not in self._state_files:
            self._state_files = {client.pid: _find_state_file(client)}
        with client.file(self._state_files[client.pid]).open("rb") as file:
            for _ in range(TRIES):
                state = Bolt(file.fileno())
                known = {
                    id: each
                    for id, each in self._known.items()
                    if id in here or (each and _will_restart(state, each))
                }
                # A newcomer may have been given the GPUs of one that is now stopping.
                if not here <= known.keys():
                    known = {id: _assignment(state, id) for id in here | known.keys()}
                if state.is_intact():
                    return known
        raise ValueError("it keeps changing")


def _find_state_file(client: Daemon) -> str:
    """Among its open files, which spares reading its configuration."""
    for descriptor in (client.proc / "fd").iterdir():
        with suppress(FileNotFoundError):
            if os.path.basename(path := os.readlink(descriptor)) == STATE_FILE:
                return path
    raise ValueError(f"it has no {STATE_FILE} open, as in -dev mode")


def _assignment(state: Bolt, id: str) -> Assignment | None:
    record = state.get("allocations", id, "alloc")
    if record is None:
        return None
    allocation = unpack(record)["Alloc"]
    tasks = sorted(allocation["AllocatedResources"]["Tasks"].items())
    gpus = {task: uuids for task, resources in tasks if (uuids := _uuids(resources))}
    name, namespace = allocation["JobID"], allocation["Namespace"]
    stopping, started = allocation["DesiredStatus"] != "run", allocation.get("CreateTime", 0)
    return Assignment(NOMAD, id, name, gpus, namespace, stopping=stopping, started=started // 10**9)


def _uuids(resources: dict[str, Any]) -> tuple[str, ...]:
    ids = (id for device in resources.get("Devices") or () for id in device["DeviceIDs"])
    return tuple(sorted(filter(None, map(normalise_uuid, ids))))


def _will_restart(state: Bolt, assignment: Assignment) -> bool:
    """An allocation keeps its GPUs while a task of it waits to be started again."""
    for task in assignment.gpus:
        record = state.get("allocations", assignment.id, f"task-{task}", "task_state")
        if record and unpack(record)["State"] != "dead":
            return True
    return False

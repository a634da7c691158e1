"""Caches each container's name, image and variables, and never waits long for its runtime."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from gpuledger_agent.host_files import on_host
from gpuledger_agent.workloads.background import Background
from gpuledger_agent.workloads.cgroup_owners import DOCKER, PODMAN
from gpuledger_agent.workloads.process_sets import ProcessSet
from gpuledger_agent.workloads.runtimes import (
    UNREADABLE,
    Description,
    from_socket,
    from_state_files,
    is_setting_up,
)

WAIT_SECONDS = 0.5
_RETRY_SECONDS = 60.0
_SOCKETS = {
    DOCKER: ("DOCKER_HOST", "unix:///var/run/docker.sock"),
    PODMAN: ("CONTAINER_HOST", "unix:///run/podman/podman.sock"),
}


@dataclass
class _Record:
    from_files: Description | None = None
    from_socket: Description | None = None
    ask_at: float = field(default_factory=time.monotonic)


class DescriptionCache:
    def __init__(self, socket_seconds: float = WAIT_SECONDS) -> None:
        self._socket_seconds = socket_seconds
        self._records: dict[str, _Record] = {}
        # Two threads, so that a hung daemon does not keep the files from being read.
        self._files, self._sockets = Background(), Background()

    def describe(self, process_sets: Sequence[ProcessSet]) -> None:
        self._records = {
            u.owner.id: self._records.get(u.owner.id) or _Record() for u in process_sets
        }
        pairs = [(process_set, self._records[process_set.owner.id]) for process_set in process_sets]
        if unread := [(u, r) for u, r in pairs if r.from_files is None and u.supervisor]:
            self._files.run(lambda: _read_files(unread), WAIT_SECONDS)
        if unasked := [
            (process_set, record) for process_set, record in pairs if _is_due(process_set, record)
        ]:
            self._sockets.run(lambda: _ask_sockets(unasked), self._socket_seconds)
        for process_set, record in pairs:
            process_set.description = record.from_files or process_set.description
            if record.from_socket:
                process_set.description = record.from_socket.completed_by(process_set.description)


def _is_due(process_set: ProcessSet, record: _Record) -> bool:
    if (
        record.from_socket
        or process_set.runtime not in _SOCKETS
        or time.monotonic() < record.ask_at
    ):
        return False
    # A daemon does not answer about a container until it has started that container.
    return not all(is_setting_up(member.stat) for member in process_set.members)


def _read_files(pairs: list[tuple[ProcessSet, _Record]]) -> None:
    for process_set, record in pairs:
        if supervisor := process_set.supervisor:
            record.from_files = from_state_files(process_set.owner.id, supervisor)


def _ask_sockets(pairs: list[tuple[ProcessSet, _Record]]) -> None:
    for process_set, record in pairs:
        record.ask_at = time.monotonic() + _RETRY_SECONDS
        variable, default = _SOCKETS[process_set.runtime]
        scheme, _, path = (os.environ.get(variable) or default).partition("://")
        if scheme == "unix":  # any other daemon is not this node's
            try:
                record.from_socket = from_socket(process_set.owner.id, str(on_host(path)))
            except UNREADABLE:
                continue

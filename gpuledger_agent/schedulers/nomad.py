"""What a Nomad client gave its tasks, read from the client's state file, which needs no token.

The file is a bbolt database of MessagePack records. Small readers of both formats are at the end of
this module, since the agent has only the standard library.
"""

from __future__ import annotations

import io
import os
import struct
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from gpuledger_agent.observation import NOMAD, Assignment, Watch, Workload
from gpuledger_agent.schedulers.daemons import Daemon
from gpuledger_agent.uuids import normalise_uuid
from gpuledger_agent.wire import Gpu

# bbolt's file format.
_BOLT_MAGIC = 0xED0CDAED
_MAX_DEPTH = 32
_MAX_PAGE_BYTES = 16 * 2**20
_HEADER = struct.Struct("=QHHI")  # page number, flags, elements, further pages
_META = struct.Struct("=IIIIQQQQQ")
_BRANCH, _LEAF = struct.Struct("=IIQ"), struct.Struct("=IIII")
_IS_BRANCH = 1

# MessagePack's tags.
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
# Floats and extensions of a fixed size, which are left as bytes.
_OPAQUE = {0xCA: 4, 0xCB: 8, 0xD4: 2, 0xD5: 3, 0xD6: 5, 0xD7: 9, 0xD8: 17}
# A tag -> its kind, and the width of the number that follows it.
_SIZED = {
    first + step: (kind, width)
    for first, kind, widths in (
        (0xC4, "text", (1, 2, 4)),
        (0xC7, "extension", (1, 2, 4)),
        (0xCC, "unsigned", (1, 2, 4, 8)),
        (0xD0, "signed", (1, 2, 4, 8)),
        (0xD9, "text", (1, 2, 4)),
        (0xDC, "list", (2, 4)),
        (0xDE, "map", (2, 4)),
    )
    for step, width in enumerate(widths)
}

_STATE_FILE = "state.db"
_TRIES = 3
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
            for _ in range(_TRIES):
                state = _BoltFile(file.fileno())
                known = {
                    id: each
                    for id, each in self._known.items()
                    if id in here or (each and _will_restart(state, each))
                }
                # A new allocation may have the GPUs of a known one that is stopping, so reread all.
                if not here <= known.keys():
                    known = {id: _assignment(state, id) for id in here | known.keys()}
                if state.is_intact():
                    return known
        raise ValueError("it keeps changing")


def _find_state_file(client: Daemon) -> str:
    """Finds the state file among the client's open files, without reading its configuration."""
    for descriptor in (client.proc / "fd").iterdir():
        with suppress(FileNotFoundError):
            if os.path.basename(path := os.readlink(descriptor)) == _STATE_FILE:
                return path
    raise ValueError(f"it has no {_STATE_FILE} open, as in -dev mode")


def _assignment(state: _BoltFile, id: str) -> Assignment | None:
    record = state.get("allocations", id, "alloc")
    if record is None:
        return None
    allocation = unpack_msgpack(record)["Alloc"]
    tasks = sorted(allocation["AllocatedResources"]["Tasks"].items())
    gpus = {task: uuids for task, resources in tasks if (uuids := _uuids(resources))}
    name, namespace = allocation["JobID"], allocation["Namespace"]
    stopping, started = allocation["DesiredStatus"] != "run", allocation.get("CreateTime", 0)
    return Assignment(NOMAD, id, name, gpus, namespace, stopping=stopping, started=started // 10**9)


def _uuids(resources: dict[str, Any]) -> tuple[str, ...]:
    ids = (id for device in resources.get("Devices") or () for id in device["DeviceIDs"])
    return tuple(sorted(filter(None, map(normalise_uuid, ids))))


def _will_restart(state: _BoltFile, assignment: Assignment) -> bool:
    """An allocation keeps its GPUs while a task of it waits to be started again."""
    for task in assignment.gpus:
        record = state.get("allocations", assignment.id, f"task-{task}", "task_state")
        if record and unpack_msgpack(record)["State"] != "dead":
            return True
    return False


class _BoltFile:
    """Reads a bbolt database. Raises ValueError or struct.error if the file is malformed."""

    def __init__(self, descriptor: int) -> None:
        self._file = descriptor
        magic, _, self._page_size, *_ = self._meta(0)
        if magic != _BOLT_MAGIC:
            raise ValueError("it is not a bbolt database")
        self._transaction, self._root = self._newest()

    def is_intact(self) -> bool:
        """Whether nothing was committed since the file was opened. If so, the reads were valid."""
        return self._newest()[0] == self._transaction

    def get(self, *path: str) -> bytes | None:
        """The value of the last key, inside the buckets that the others name."""
        bucket: bytes | None = struct.pack("=QQ", self._root, 0)
        for key in path:
            if bucket is None:
                break
            (root,) = struct.unpack_from("=Q", bucket)
            # A small bucket has no page of its own, and follows its header.
            bucket = self._find(self._page(root) if root else bucket[16:], key.encode())
        return bucket

    def _find(self, page: bytes, key: bytes) -> bytes | None:
        for _ in range(_MAX_DEPTH):
            if not _HEADER.unpack_from(page)[1] & _IS_BRANCH:
                for start, (_, offset, key_size, size) in _elements(page, _LEAF):
                    if page[start + offset : (end := start + offset + key_size)] == key:
                        return page[end : end + size]
                return None
            children = [
                child
                for start, (offset, size, child) in _elements(page, _BRANCH)
                if page[start + offset : start + offset + size] <= key
            ]
            if not children:
                return None
            page = self._page(children[-1])
        raise ValueError("its pages form a loop")

    def _page(self, number: int) -> bytes:
        start = number * self._page_size
        size = (_HEADER.unpack(os.pread(self._file, _HEADER.size, start))[3] + 1) * self._page_size
        if size > _MAX_PAGE_BYTES:
            raise ValueError("a record is too large")
        return os.pread(self._file, size, start)

    def _newest(self) -> tuple[int, int]:
        return max((meta[8], meta[4]) for meta in map(self._meta, (0, self._page_size)))

    def _meta(self, start: int) -> tuple[int, ...]:
        return _META.unpack(os.pread(self._file, _META.size, start + _HEADER.size))


def _elements(page: bytes, layout: struct.Struct) -> Iterator[tuple[int, tuple[int, ...]]]:
    for at in range(_HEADER.unpack_from(page)[2]):
        start = _HEADER.size + at * layout.size
        yield start, layout.unpack_from(page, start)


def unpack_msgpack(data: bytes) -> Any:
    """Decodes MessagePack, with bytes as text. Raises ValueError if the data is cut short."""
    return _value(io.BytesIO(data))


def _value(stream: io.BytesIO) -> Any:
    (tag,) = _take(stream, 1)
    if tag < 0x80 or tag >= 0xE0:
        return tag if tag < 0x80 else tag - 0x100
    if tag in _CONSTANTS:
        return _CONSTANTS[tag]
    if tag in _OPAQUE:
        return _take(stream, _OPAQUE[tag])
    if tag < 0xA0:
        return _content(stream, "map" if tag < 0x90 else "list", tag & 0x0F)
    if tag < 0xC0:
        return _content(stream, "text", tag & 0x1F)
    kind, width = _SIZED[tag]
    return _content(
        stream, kind, int.from_bytes(_take(stream, width), "big", signed=kind == "signed")
    )


def _content(stream: io.BytesIO, kind: str, number: int) -> Any:
    if kind == "map":
        return {_value(stream): _value(stream) for _ in range(number)}
    if kind == "list":
        return [_value(stream) for _ in range(number)]
    if kind == "text":
        return _take(stream, number).decode(errors="replace")
    return _take(stream, number + 1) if kind == "extension" else number


def _take(stream: io.BytesIO, size: int) -> bytes:
    if len(taken := stream.read(size)) < size:
        raise ValueError("a record is cut short")
    return taken

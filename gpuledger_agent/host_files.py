"""Finds the host's files for an agent that runs in a container."""

from __future__ import annotations

import os
from pathlib import Path

HOST_ROOT_VARIABLE = "GPULEDGER_HOST_ROOT"
_MAX_LINKS = 40  # as in the kernel


def host_root() -> Path:
    return Path(os.environ.get(HOST_ROOT_VARIABLE) or "/")


def is_contained() -> bool:
    return host_root() != Path("/")


def on_host(path: str) -> Path:
    return inside(host_root(), path) if is_contained() else Path(path)


def inside(root: Path, path: str) -> Path:
    """The file that `path` names for a process whose root is `root`.

    The kernel would follow an absolute link from our own root.
    """
    found: list[str] = []
    rest, links = path.split("/"), 0
    while rest:
        part = rest.pop(0)
        if part == "..":
            found = found[:-1]
        elif part not in ("", "."):
            target = _link_target(root.joinpath(*found, part)) if links < _MAX_LINKS else ""
            if target:
                found = [] if target.startswith("/") else found
                rest, links = target.split("/") + rest, links + 1
            else:
                found.append(part)
    return root.joinpath(*found)


def _link_target(path: Path) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""

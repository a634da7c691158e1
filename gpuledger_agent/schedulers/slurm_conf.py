"""Slurm's numbering of this node's GPUs, worked out from its configuration as slurmd does."""

from __future__ import annotations

import os
import re
import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gpuledger_agent.schedulers.daemons import Daemon
from gpuledger_agent.wire import Gpu

NVIDIA_MAJOR = 195
MAX_INCLUDE_DEPTH = 10
CACHED_CONF = "/run/slurm/conf/slurm.conf"  # slurmd's copy from the controller
USUAL_FOLDERS = ("/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc")
_SETTING = re.compile(r'(\w+)\s*=\s*(?:"([^"]*)"|(\S*))')

Line = dict[str, str]  # its keys in lower case


@dataclass(frozen=True)
class Numbering:
    conf: str
    node: str
    uuids: tuple[str | None, ...]  # by Slurm's index; None where that cannot be known


def read_numbering(daemon: Daemon, gpus: Sequence[Gpu]) -> Numbering | None:
    """Returns None if slurmd offers none of these GPUs. Raises OSError or ValueError."""
    conf = _find_conf(daemon)
    if not conf:
        return None
    node, gres = _node_and_gres(daemon, conf)
    counts = _gpu_counts(gres)
    if not counts:
        return None
    everyone = list(_lines(daemon, os.path.join(os.path.dirname(conf), "gres.conf")))
    lines = [line for line in everyone if "nodename" not in line]
    lines += [line for line in everyone if node in expand(line.get("nodename", ""))]
    devices = list(_devices(daemon, lines, gpus))
    detection = [line["autodetect"].lower() for line in lines if "autodetect" in line]
    if detection and detection[-1] != "off":
        uuids = _detected(detection[-1], devices, sum(count for _, count in counts), gpus)
    else:
        uuids = _listed(devices, counts)
    return Numbering(conf, node, tuple(uuids))


def expand(hostlist: str) -> Iterator[str]:
    """The names in a list such as `a[01-03,7]x,b`."""
    for name in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        if found := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", name):
            for number in numbers(found[2]):
                yield from expand(found[1] + number + found[3])
        else:
            yield name


def numbers(ranges: str) -> Iterator[str]:
    for span in filter(None, ranges.split(",")):
        first, _, last = span.partition("-")
        if int(last or first) - int(first) > 2**16:
            raise ValueError(f"the range {span} is too long")
        yield from (str(n).zfill(len(first)) for n in range(int(first), int(last or first) + 1))


def _find_conf(daemon: Daemon) -> str:
    folders = list(USUAL_FOLDERS)
    with suppress(OSError):  # a build of the site's own keeps it in PREFIX/etc
        folders.append(str(Path(os.readlink(daemon.proc / "exe")).parent.parent / "etc"))
    given = daemon.option("-f") or daemon.variable("SLURM_CONF")
    paths = [given] if given else [f"{folder}/slurm.conf" for folder in folders]
    paths.insert(0 if daemon.option("--conf-server") else len(paths), CACHED_CONF)
    if found := next((path for path in paths if daemon.file(path).exists()), ""):
        return found
    if daemon.pid:
        raise ValueError(f"there is none at {', '.join(paths)}")
    return ""


def _lines(daemon: Daemon, path: str, depth: int = 0) -> Iterator[Line]:
    if depth > MAX_INCLUDE_DEPTH:
        raise ValueError(f"{path} includes itself")
    try:
        text = daemon.file(path).read_text(encoding="utf-8-sig", errors="replace")
    except FileNotFoundError:
        return
    for line in re.sub(r"\\[ \t]*\n", "", re.sub(r"(?<!\\)#.*", "", text)).splitlines():
        if included := re.match(r"\s*include\s+(\S+)", line, re.IGNORECASE):
            yield from _lines(daemon, os.path.join(os.path.dirname(path), included[1]), depth + 1)
        elif line := line.strip():
            yield _settings(line)


def _settings(line: str) -> Line:
    return {key.lower(): quoted or bare for key, quoted, bare in _SETTING.findall(line)}


def _node_and_gres(daemon: Daemon, conf: str) -> tuple[str, str]:
    given, host = daemon.option("-N"), socket.gethostname()
    short, default = host.partition(".")[0], ""
    for line in _lines(daemon, conf):
        names = line.get("nodename", "")
        if names.lower() == "default":
            default = line.get("gres", default)
        for name, its_host in zip(expand(names), expand(line.get("nodehostname", names))):
            if name == given or (not given and its_host in (host, short, "localhost")):
                return name, line.get("gres", default)
    # A dynamic node is not in the file.
    gres = _settings(daemon.option("--conf")).get("gres", "")
    if daemon.pid and not gres and "-Z" not in daemon.arguments:
        raise ValueError(f"{conf} has no node {given or short}")
    return given or short, gres


def _gpu_counts(gres: str) -> list[tuple[str, int]]:
    """The GPU types and counts, in order, in a value such as `gpu:a100:2,gpu:1,shard:8`."""
    counts = []
    for entry in gres.lower().split(","):
        name, *rest = (part for part in entry.split(":") if part != "no_consume")
        count = int(rest.pop()) if rest and rest[-1].isdigit() else 1
        if name == "gpu" and count:
            counts.append(("".join(rest), count))
    return counts


def _devices(
    daemon: Daemon, lines: Sequence[Line], gpus: Sequence[Gpu]
) -> Iterator[tuple[str, str | None]]:
    """The type and the UUID of each GPU that gres.conf gives a file for."""
    cards = {
        os.makedev(NVIDIA_MAJOR, gpu.minor): gpu.uuid
        for gpu in gpus
        if gpu.minor is not None and not (gpu.parent or gpu.mig_enabled)
    }
    for line in (line for line in lines if line.get("name", "").lower() == "gpu"):
        kind = line.get("type", "").lower()
        if "multiplefiles" in line:  # a MIG slice
            yield kind, None
        for path in expand(line.get("file", "")):
            try:
                yield kind, cards.get(daemon.file(path).stat().st_rdev)
            except FileNotFoundError:
                yield kind, None


def _listed(
    devices: list[tuple[str, str | None]], counts: Sequence[tuple[str, int]]
) -> list[str | None]:
    """Orders GPUs by type as slurm.conf names the types, and then in the order of gres.conf."""
    return [
        uuid
        for wanted, count in counts
        for uuid in [uuid for kind, uuid in devices if wanted in (kind, "")][:count]
    ]


def _detected(
    method: str, devices: list[tuple[str, str | None]], count: int, gpus: Sequence[Gpu]
) -> list[str | None]:
    """Orders GPUs as NVML does: by PCI address, which is often not the device files' order."""
    chosen = {uuid for _, uuid in devices}
    cards = [gpu for gpu in gpus if not chosen or gpu.uuid in chosen]
    cards.sort(key=lambda gpu: gpu.index or 0)
    minors = [gpu.minor or 0 for gpu in cards]
    is_certain = method == "nvml" or (method == "nvidia" and minors == sorted(minors))
    if is_certain and len(cards) == count and not any(gpu.mig_enabled for gpu in cards):
        return [gpu.uuid for gpu in cards]
    return []

"""Drains this node in Slurm, and lifts that drain again. This runs as root.

The node's name comes from slurmd's own configuration. The server gives only a reason, which is
reduced to plain characters. Nothing is stored, since Slurm's own record says whose drain it is.
"""

from __future__ import annotations

import logging
import re
import threading
import time
import zlib
from pathlib import Path

from gpuledger_agent.errors import AgentError
from gpuledger_agent.schedulers.daemons import DaemonFinder
from gpuledger_agent.schedulers.scontrol import SLURMD, scontrol
from gpuledger_agent.schedulers.slurm_conf import read_node_conf
from gpuledger_agent.wire import DRAIN, UNDRAIN, DrainReply

ANSWER_SECONDS = 5  # for each of up to three calls of scontrol
MAX_REASON = 150
PREFIX = "gpuledger: "
# Only Slurm or a person puts a node in such a state.
_OUT_OF_SERVICE = re.compile(r"DOWN|FAIL|FUTURE|REBOOT.*")

log = logging.getLogger(__name__)


class Drainer:
    def __init__(self, root: Path = Path("/")) -> None:
        self._finder = DaemonFinder(root, SLURMD, time.monotonic)
        self._lock = threading.Lock()

    def answer(self, method: str, reason: str) -> DrainReply:
        # A request that waited its turn might take effect after the server has changed its mind.
        if not self._lock.acquire(blocking=False):
            return DrainReply(error="The agent is still waiting for Slurm's last answer.")
        try:
            return _Node(self._finder).change(method, reason)
        except AgentError as error:
            return DrainReply(error=str(error))
        except (OSError, ValueError) as error:
            return DrainReply(error=f"Slurm's configuration cannot be read: {error}.")
        finally:
            self._lock.release()


class _Node:
    def __init__(self, finder: DaemonFinder) -> None:
        running = finder.running()
        daemon = next((running[name] for name in SLURMD if name in running), None)
        if not (daemon and (conf := read_node_conf(daemon))):
            raise AgentError("slurmd is not running, so the node's name in Slurm is not known.")
        self._daemon, self._conf, self._name = daemon, conf.path, conf.name

    def change(self, method: str, reason: str) -> DrainReply:
        now = self._read()
        if method == DRAIN and not (now.is_ours or now.is_theirs):
            settings = ["State=DRAIN", f"Reason={signed(reason)}"]
        elif method == UNDRAIN and now.is_ours and not now.is_theirs:
            settings = ["State=UNDRAIN"]  # RESUME would also revive a node that has just gone down
        else:
            return now
        self._scontrol("update", f"NodeName={self._name}", *settings)
        log.info("In Slurm, set %s on %s.", " ".join(settings), self._name)
        return self._read()

    def _read(self) -> DrainReply:
        shown = self._scontrol("show", "node", self._name)
        states = re.findall(r"^   State=(\S+)", shown, re.MULTILINE)
        # scontrol would take a list, or the word ALL, for several nodes.
        if len(states) != 1 or not shown.startswith(f"NodeName={self._name} "):
            raise AgentError(f"scontrol does not show exactly one node as {self._name}.")
        found = re.search(r"^   Reason=(.*?)(?: \[[^\[]*\])?$", shown, re.MULTILINE)
        flags, reason = re.findall(r"[A-Z_]+", states[0]), found[1] if found else ""
        is_ours = "DRAIN" in flags and is_signed(reason)
        is_theirs = ("DRAIN" in flags and not is_ours) or any(map(_OUT_OF_SERVICE.fullmatch, flags))
        return DrainReply(self._name, states[0], reason, is_ours, is_theirs)

    def _scontrol(self, *arguments: str) -> str:
        output, complaint = scontrol(self._daemon, self._conf, *arguments, seconds=ANSWER_SECONDS)
        if complaint:
            raise AgentError(f"scontrol {arguments[0]} failed: {complaint.rstrip('.')}.")
        return output


def signed(reason: str) -> str:
    """Slurm keeps one reason for a node. The checksum shows that nobody has edited ours."""
    words = re.sub(r"[^A-Za-z0-9.,:()/_-]", " ", reason)[:MAX_REASON].split()
    text = " ".join(words) or "no reason given"
    return f"{PREFIX}{text} {zlib.crc32(text.encode()):08x}"


def is_signed(reason: str) -> bool:
    return reason == signed(reason.removeprefix(PREFIX).rpartition(" ")[0])

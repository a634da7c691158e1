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
from collections.abc import Callable
from pathlib import Path

from gpuledger_agent.errors import AgentError
from gpuledger_agent.schedulers.daemons import DaemonFinder
from gpuledger_agent.schedulers.scontrol import SLURMD, scontrol
from gpuledger_agent.schedulers.slurm_conf import read_node_conf
from gpuledger_agent.wire import DRAIN, DrainReply

ANSWER_SECONDS = 5  # for each of up to three calls of scontrol
MAX_REASON = 150
PREFIX = "gpuledger: "
# Slurm adds this to a drain's reason when a person reboots the node, as they do after many faults.
_REBOOTED = " : reboot issued"
# Only Slurm or a person puts a node in one of these states.
_OUT_OF_SERVICE = frozenset(("DOWN", "FAIL", "FUTURE", "INVALID_REG", "REBOOT_ISSUED"))
# These can depend on a drain, so that the node's jobs come to an end.
_AWAITING_DRAIN = frozenset(("REBOOT_REQUESTED", "POWER_DOWN"))
# The first line ends with who set it and when. Further lines are indented.
_REASON = re.compile(r"^   Reason=(.*?)(?: \[[^\[\n]*\])?$((?:\n {4}.*)*)", re.MULTILINE)

log = logging.getLogger(__name__)


class Drainer:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    def answer(self, method: str, reason: str) -> DrainReply:
        # A request that waited its turn might take effect after the server has changed its mind.
        if not self._lock.acquire(blocking=False):
            return DrainReply(error="The agent is still waiting for Slurm's last answer.")
        try:
            return _answer(lambda node: node.drain(reason) if method == DRAIN else node.undrain())
        finally:
            self._lock.release()


def look() -> DrainReply:
    """Needs no flag, so that a drain is still followed after the flag has been taken away."""
    return _answer(_Node.read)


def _answer(step: Callable[[_Node], DrainReply]) -> DrainReply:
    try:
        return step(_Node())
    except AgentError as error:
        return DrainReply(error=str(error))
    except (OSError, ValueError) as error:
        return DrainReply(error=f"Slurm's configuration cannot be read: {error}.")


class _Node:
    def __init__(self) -> None:
        running = DaemonFinder(Path("/"), SLURMD, time.monotonic).running()
        daemon = next((running[name] for name in SLURMD if name in running), None)
        if not (daemon and (conf := read_node_conf(daemon))):
            raise AgentError("slurmd is not running, so the node's name in Slurm is not known.")
        self._daemon, self._conf, self._name = daemon, conf.path, conf.name

    def read(self) -> DrainReply:
        return read_node(self._name, self._scontrol("show", "node", self._name))

    def drain(self, reason: str) -> DrainReply:
        now = self.read()
        if now.is_theirs or (now.is_ours and now.reason == signed(reason)):
            return now
        return self._update("State=DRAIN", f"Reason={signed(reason)}")

    def undrain(self) -> DrainReply:
        now = self.read()
        # RESUME would also revive a node that has just gone down.
        return self._update("State=UNDRAIN") if now.is_ours and not now.is_theirs else now

    def _update(self, *settings: str) -> DrainReply:
        self._scontrol("update", f"NodeName={self._name}", *settings)
        log.info("In Slurm, set %s on %s.", " ".join(settings), self._name)
        return self.read()

    def _scontrol(self, *arguments: str) -> str:
        output, complaint = scontrol(self._daemon, self._conf, *arguments, seconds=ANSWER_SECONDS)
        if complaint:
            raise AgentError(f"scontrol {arguments[0]} failed: {complaint.rstrip('.')}.")
        return output


def read_node(name: str, shown: str) -> DrainReply:
    """Reads the output of `scontrol show node NAME`."""
    states = re.findall(r"^   State=(\S+)", shown, re.MULTILINE)
    # scontrol would take a list, or the word ALL, for several nodes.
    if len(states) != 1 or not shown.startswith(f"NodeName={name} ") or name.upper() == "ALL":
        raise AgentError(f"scontrol does not show exactly one node as {name}.")
    flags, found = set(re.findall(r"[A-Z_]+", states[0])), _REASON.search(shown)
    reason = " ".join("".join(found.groups()).split()) if found else ""
    is_ours = "DRAIN" in flags and _is_signed(reason)
    needs_drain = "DRAIN" in flags and bool(not is_ours or flags & _AWAITING_DRAIN)
    is_theirs = needs_drain or bool(flags & _OUT_OF_SERVICE)
    return DrainReply(name, states[0], reason, is_ours, is_theirs)


def signed(reason: str) -> str:
    """Slurm keeps one reason for a node. The checksum shows that nobody has edited ours."""
    words = re.sub(r"[^A-Za-z0-9.,:()/_-]", " ", reason)[:MAX_REASON].split()
    text = " ".join(words) or "no reason given"
    return f"{PREFIX}{text} {zlib.crc32(text.encode()):08x}"


def _is_signed(reason: str) -> bool:
    while reason.endswith(_REBOOTED):
        reason = reason.removesuffix(_REBOOTED)
    return reason == signed(reason.removeprefix(PREFIX).rpartition(" ")[0])

"""Runs Slurm's scontrol against the cluster that this node's slurmd belongs to."""

from __future__ import annotations

import os
import shutil
import subprocess
from contextlib import suppress
from typing import NamedTuple

from gpuledger_agent.errors import AgentError
from gpuledger_agent.schedulers.daemons import Daemon

# On Debian, slurmd is a link, and `scontrol reconfigure` starts it again under its file's name.
SLURMD = ("slurmd", "slurmd-wlm")
MAX_COMPLAINT = 200


class NoAnswerError(AgentError):
    pass


class Answer(NamedTuple):
    output: str
    complaint: str  # empty if it succeeded


def scontrol(daemon: Daemon, conf: str, *arguments: str, seconds: float) -> Answer:
    folders = [os.environ.get("PATH", os.defpath)]
    with suppress(OSError):
        folders.append(os.path.join(os.path.dirname(os.readlink(daemon.proc / "exe")), "../bin"))
    program = shutil.which("scontrol", path=os.pathsep.join(folders))
    if not program:
        raise NoAnswerError("Slurm cannot be asked: put scontrol on the agent's PATH.")
    try:
        done = subprocess.run(
            [program, *arguments],
            env={**os.environ, "SLURM_CONF": conf, "SLURM_TIME_FORMAT": "%s"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=seconds,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswerError("Slurm's controller does not answer scontrol.") from error
    output = done.stdout.decode(errors="replace")
    if not done.returncode:
        return Answer(output, "")
    said = done.stderr.decode(errors="replace").strip() or output.strip()
    return Answer(output, said.rpartition("\n")[2][:MAX_COMPLAINT] or f"status {done.returncode}")

"""What Slurm gave the jobs on this node. The controller is asked once for each job.

scontrol prints a job's name, comment and paths with their line breaks, so a user can forge lines. A
user cannot remove Slurm's own lines, so a field is believed only if it appears exactly once.

A job's environment would be cheaper to read, but its user can set that to anything.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gpuledger_agent.observation import SLURM, Assignment, Watch, Workload
from gpuledger_agent.schedulers.daemons import Daemon
from gpuledger_agent.schedulers.scontrol import SLURMD, NoAnswerError, scontrol
from gpuledger_agent.schedulers.slurm_conf import expand, numbers
from gpuledger_agent.schedulers.slurm_numbering import Numbering, read_numbering
from gpuledger_agent.wire import Gpu

_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "COMPLETING", "CONFIGURING", "RESIZING")
_GRES = re.compile(r"(?:^|,)(gpu|shard|mps)(?::[^(,]*)?\(([^)]*)\)")

ASK_SECONDS = 2  # the limit of one scontrol call; a poll starts no more after this long
RETRY_SECONDS = 60
# A requeued job keeps its id. Slurm makes it wait this long, so frequent polls see it leave.
REQUEUE_SECONDS = 120


class _UnknownGpusError(Exception):
    pass


@dataclass
class _Job:
    workloads: frozenset[str]
    known_at: float  # when it was last asked about, or seen to go on
    assignment: Assignment | None = None
    error: str = ""


class Slurm:
    scheduler = SLURM
    programs: tuple[str, ...] = SLURMD
    daemon = "slurmd"

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._numbering: Numbering | None = None
        self._read_for: object = None
        self._jobs: dict[str, _Job] = {}
        self._failure, self._retry_at = "", 0.0

    def watch(self, daemon: Daemon, gpus: Sequence[Gpu], work: Sequence[Workload]) -> Watch | None:
        # slurmd reads its files when it starts, so an edit means nothing until then.
        inputs = daemon, [(gpu.uuid, gpu.index, gpu.minor) for gpu in gpus]
        if inputs != self._read_for:
            try:
                self._numbering, self._read_for = read_numbering(daemon, gpus), inputs
            except (OSError, ValueError) as error:
                return Watch(SLURM, error=f"Slurm's configuration cannot be read: {error}.")
        if not self._numbering:
            return None
        if not self._numbering.has_gpu_gres:
            cause = "Slurm seems to hand out these cards as a resource that is not named `gpu`."
            return Watch(SLURM, error=cause, node_name=self._numbering.node)
        here: dict[str, frozenset[str]] = {}
        for each in work:
            here[each.scheduler_id] = here.get(each.scheduler_id, frozenset()) | {each.id}
        self._update(here, daemon, self._numbering)
        return self._watch(here, self._numbering)

    def _update(self, here: dict[str, frozenset[str]], daemon: Daemon, conf: Numbering) -> None:
        started = self._clock()
        for id in self._due(here):
            if not self._retry_at <= self._clock() < started + ASK_SECONDS:
                break
            job = _Job(here.get(id, frozenset()), self._clock())
            try:
                job.assignment = read_job(id, _show_job(id, daemon, conf.conf), conf)
            except _UnknownGpusError as error:
                job.error = str(error)
            except NoAnswerError as error:
                self._failure, self._retry_at = str(error), self._clock() + RETRY_SECONDS
                break
            self._jobs[id], self._failure = job, ""

    def _due(self, here: dict[str, frozenset[str]]) -> list[str]:
        """The jobs to ask about: first those with no process here, then the new ones.

        A job with no process may only be between two steps.
        """
        # A new job may have been given an idle job's GPUs.
        idle, has_newcomer = [], not here.keys() <= self._jobs.keys()
        for id, job in list(self._jobs.items()):
            is_recent = self._clock() < job.known_at + REQUEUE_SECONDS
            if is_recent and job.workloads & here.get(id, frozenset()):
                job.workloads, job.known_at = here[id], self._clock()
            elif id in here or not job.assignment:
                del self._jobs[id]
            elif job.workloads or has_newcomer or self._clock() >= job.known_at + RETRY_SECONDS:
                idle.append(id)
        return idle + sorted(here.keys() - self._jobs.keys())

    def _watch(self, here: dict[str, frozenset[str]], numbering: Numbering) -> Watch:
        waiting = self._failure or "Some of Slurm's jobs have yet to be looked up."
        errors = {id: self._jobs[id].error if id in self._jobs else waiting for id in here}
        return Watch(
            SLURM,
            tuple(job.assignment for _, job in sorted(self._jobs.items()) if job.assignment),
            " ".join(sorted(set(errors.values()) - {""})),
            tuple(sorted(each for id in here if errors[id] for each in here[id])),
            numbering.node,
            tuple(sorted(numbering.uuids)) if all(numbering.uuids) else (),
            numbering.mistaken_for,
        )


def _show_job(id: str, daemon: Daemon, conf: str) -> str:
    """The output of scontrol for one job, which is empty if Slurm has forgotten the job.

    The id is the job's number or its SLUID, whichever its cgroup is named by.
    """
    if not re.fullmatch(r"[0-9A-Za-z]+", id):
        return ""
    text = _scontrol(id, daemon, conf)
    number = _found(rf"JobId=(\d+) .*\n   SLUID={id}$", text)
    member = _member_id(_only(id, number) if number else id, text)
    return _scontrol(member, daemon, conf) if member else text


def _scontrol(id: str, daemon: Daemon, conf: str) -> str:
    output, complaint = scontrol(daemon, conf, "--details", "show", "job", id, seconds=ASK_SECONDS)
    if complaint and "Invalid job id" not in complaint:
        raise NoAnswerError(f"scontrol cannot look up Slurm's jobs: {complaint}.")
    return output


def _member_id(id: str, text: str) -> str:
    """The id that selects only this member of an array or heterogeneous job, if one is needed.

    Such a group shares its id with one member, and for that id scontrol shows every member.
    """
    for group, member, separator in (
        ("ArrayJobId", "ArrayTaskId", "_"),
        ("HetJobId", "HetJobOffset", "+"),
    ):
        if re.match(rf"JobId=\d+ {group}={id} ", text):
            return id + separator + _only(id, _found(rf"JobId={id} \S+ {member}=(\d+) ", text))
    return ""


def read_job(id: str, text: str, numbering: Numbering) -> Assignment | None:
    """Parses the output of scontrol. Returns None if the job holds no GPU on this node."""
    if not text.strip():
        return None
    if _only(id, _found(r"   JobState=(\S+)", text)) not in _LIVE_STATES:
        return None
    try:
        details = re.findall(r"^ +Nodes=(\S{1,9999}) CPU_IDs=.* GRES=(.*)", text, re.MULTILINE)
        gres = _only(id, [gres for nodes, gres in details if _has(nodes, numbering.node)])
        given = [(kind, at) for kind, where in _GRES.findall(gres) for at in _indices(where)]
    except (ValueError, RecursionError) as error:
        raise _UnknownGpusError(f"Slurm job {id} has GPUs in a form that is not known.") from error
    if not given:
        if re.search(r"(?:^|,)(?:gpu|shard|mps)\b", gres):
            raise _UnknownGpusError(f"Slurm does not say which GPUs job {id} has.")
        return None
    starts = _found(r"   StartTime=([0-9]{1,11}) ", text)
    return Assignment(
        SLURM,
        id,
        "".join(_found(r"JobId=.*? JobName=(.*)", text)[:1]).strip()[:200] or id,
        {"": _uuids([at for _, at in given], numbering)},
        account=_only(id, _found(r"   Priority=.*? Account=(\S*)", text)).replace("(null)", ""),
        user=_only(id, _found(r"   UserId=([^(\n]*)", text)),
        shared=all(kind != "gpu" for kind, _ in given),
        started=int(starts[0]) if len(starts) == 1 else 0,
        command_id=_command_id(id, text),
    )


def _command_id(id: str, text: str) -> str:
    number = found[1] if (found := re.match(r"JobId=(\d+) ", text)) else id
    return _member_id(number, text) or ("" if number == id else number)


def _found(line: str, text: str) -> list[str]:
    return re.findall(f"^{line}", text, re.MULTILINE)


def _only(id: str, found: list[str]) -> str:
    if len(found) != 1:
        raise _UnknownGpusError(
            f"Slurm's record of job {id} is ambiguous; see `scontrol -d show job`."
        )
    return found[0]


def _has(hostlist: str, node: str) -> bool:
    for count, name in enumerate(expand(hostlist)):
        if name == node:
            return True
        if count > 2**16:
            raise ValueError("too many nodes")
    return False


def _indices(where: str) -> list[int]:
    if where.startswith("IDX:"):
        return [int(number) for number in numbers(where[len("IDX:") :][:1000])]
    if where.startswith("CNT:"):
        return []
    # Newer releases give a shared GPU's tokens card by card, as TAKEN/ALL.
    return [at for at, share in enumerate(where.split(",")) if int(share.partition("/")[0])]


def _uuids(indices: list[int], numbering: Numbering) -> tuple[str, ...]:
    known = dict(enumerate(numbering.uuids))
    if not all(known.get(at) for at in indices):
        raise _UnknownGpusError(
            "Slurm's GPU numbers cannot be matched to cards. That takes whole cards, all present, "
            "with AutoDetect=nvml or a File= for each in gres.conf."
        )
    return tuple(sorted({known[at] for at in indices}))

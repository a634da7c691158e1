"""What `scontrol --details show job` prints.

It prints a job's name, comment and paths as they are, line breaks included, so a user can add
lines. They cannot remove Slurm's own, so a line is believed only if it is the one of its kind.
"""

from __future__ import annotations

import re

from gpuledger_agent.observation import SLURM, Assignment
from gpuledger_agent.schedulers.slurm_conf import Numbering, expand, numbers

_LIVE_STATES = ("RUNNING", "SUSPENDED", "STOPPED", "COMPLETING", "CONFIGURING", "RESIZING")
_GRES = re.compile(r"(?:^|,)(gpu|shard|mps)(?::[^(,]*)?\(([^)]*)\)")


class UnknownGpus(Exception):
    pass


def narrower_id(id: str, text: str) -> str:
    """An array or a heterogeneous job goes by one member's id, and scontrol then shows all."""
    for group, member, separator in (
        ("ArrayJobId", "ArrayTaskId", "_"),
        ("HetJobId", "HetJobOffset", "+"),
    ):
        if re.match(rf"JobId=\d+ {group}={id} ", text):
            return id + separator + _only(id, _found(rf"JobId={id} \S+ {member}=(\d+) ", text))
    return ""


def read_job(id: str, text: str, numbering: Numbering) -> Assignment | None:
    """None if it holds no GPU on this node."""
    if not text.strip():
        return None
    if _only(id, _found(r"   JobState=(\S+)", text)) not in _LIVE_STATES:
        return None
    try:
        details = re.findall(r"^ +Nodes=(\S{1,9999}) CPU_IDs=.* GRES=(.*)", text, re.MULTILINE)
        gres = _only(id, [gres for nodes, gres in details if _has(nodes, numbering.node)])
        given = [(kind, at) for kind, where in _GRES.findall(gres) for at in _indices(where)]
    except (ValueError, RecursionError) as error:
        raise UnknownGpus(f"Slurm job {id} has GPUs in a form that is not known.") from error
    if not given:
        if re.search(r"(?:^|,)(?:gpu|shard|mps)\b", gres):
            raise UnknownGpus(f"Slurm does not say which GPUs job {id} has.")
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
    )


def _found(line: str, text: str) -> list[str]:
    return re.findall(f"^{line}", text, re.MULTILINE)


def _only(id: str, found: list[str]) -> str:
    if len(found) != 1:
        raise UnknownGpus(f"Slurm's record of job {id} is ambiguous; see `scontrol -d show job`.")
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
        raise UnknownGpus(
            "Slurm's GPU numbers cannot be matched to cards. That takes whole cards, all present, "
            "with AutoDetect=nvml or a File= for each in gres.conf."
        )
    return tuple(sorted({known[at] or "" for at in indices}))

"""Problems, in the words that an operator reads."""

from collections.abc import Iterable, Iterator, Mapping

from gpuledger_agent.wire import Fingerprint
from scheduling.drift.types import Judgement, Problem, Severity

MAX_NAMED = 8


def mismatch(
    judgement: Judgement, *, allocation: str, job: str, node: str, holders: Mapping[str, str]
) -> Problem:
    """`holders` gives the name of the job that holds each unexpected GPU, if one does."""
    parts = []
    if judgement.missing:
        parts.append(f"lacks {_listed(judgement.missing)}")
    if judgement.unexpected:
        strays = (_with_holder(uuid, holders) for uuid in judgement.unexpected)
        parts.append(f"has {_listed(strays)}, which it was not given")
    intrudes = any(uuid in holders for uuid in judgement.unexpected)
    return Problem(
        key=f"mismatch:{allocation}",
        kind="mismatch",
        severity=Severity.CRITICAL if intrudes or judgement.missing else Severity.WARNING,
        node=node,
        allocation=allocation,
        gpus=(*judgement.missing, *judgement.unexpected),
        missing=judgement.missing,
        unexpected=judgement.unexpected,
        summary=f"The container of {job} {' and '.join(parts)}.",
        next_step="Recreate the container with the allocation's NVIDIA_VISIBLE_DEVICES, then "
        "report its `nvidia-smi -L` again.",
    )


def poll_failed(node: str, error: str, holders: Mapping[str, str]) -> Problem:
    affected = f" Affected: {_listed(sorted(set(holders.values())))}." if holders else ""
    return Problem(
        key=f"poll:{node}",
        kind="hardware",
        severity=Severity.CRITICAL if holders else Severity.WARNING,
        node=node,
        gpus=tuple(sorted(holders)),
        summary=f"{node} cannot be polled. {error.rstrip('.')}.{affected}",
        next_step="Check the agent and the NVIDIA driver on the node. Its allocations stand, and "
        "nothing new is placed there until a poll succeeds.",
    )


def out_of_service(
    node: str, uuid: str, fault: str | None, *, allocation: str | None, holders: Mapping[str, str]
) -> Problem:
    """A GPU that is faulty or, with no fault, missing."""
    state = f"is faulty: {fault.rstrip('.')}" if fault else "is missing"
    return Problem(
        key=f"gpu:{node}:{uuid}",
        kind="hardware",
        severity=Severity.CRITICAL if allocation else Severity.WARNING,
        node=node,
        allocation=allocation,
        gpus=(uuid,),
        missing=() if fault else (uuid,),
        summary=f"{_with_holder(uuid, holders)} on {node} {state}.",
        next_step="Check the card and the kernel log. If it is gone for good, stop any job that "
        "holds it and cordon it, which closes this finding.",
    )


def unaccounted_cards(
    node: str, fingerprint: Fingerprint, contested: Mapping[str, str]
) -> Iterator[Problem]:
    """Cards that the node has but that the inventory cannot take."""
    if fingerprint.unreadable:
        yield Problem(
            key=f"unreadable:{node}",
            kind="hardware",
            severity=Severity.WARNING,
            node=node,
            summary=f"{node} has cards that give no UUID: {_listed(fingerprint.unreadable)}.",
            next_step="Check the kernel log on the node. A lost card usually needs a reboot.",
        )
    if contested:
        claims = (f"{uuid} (on {owner})" for uuid, owner in sorted(contested.items()))
        yield Problem(
            key=f"contested:{node}",
            kind="hardware",
            severity=Severity.WARNING,
            node=node,
            gpus=tuple(sorted(contested)),
            summary=f"{node} reports GPUs that another node has: {_listed(claims)}.",
            next_step="If the cards moved here, retire the other node or let it be polled. If one "
            "machine joined twice, retire one of its names.",
        )


def _with_holder(uuid: str, holders: Mapping[str, str]) -> str:
    return f"{uuid} (held by {holders[uuid]})" if uuid in holders else uuid


def _listed(items: Iterable[str]) -> str:
    names = list(items)
    rest = f" and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return ", ".join(names[:MAX_NAMED]) + rest

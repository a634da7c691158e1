"""Rules for strays: containers and processes that have no live allocation.

The caller has removed from each workload whatever the allow-list allows.
"""

from collections.abc import Container, Mapping, Set
from dataclasses import replace

from gpuledger_agent.observation import ALLOCATION_VARIABLE, KUBERNETES, Observation, Workload
from gpuledger_agent.uuids import is_slice
from scheduling.verification.rules.commands import to_stop_stray
from scheduling.verification.rules.readings import computed_on
from scheduling.verification.rules.slurm_jobs import reaches_only_spare_cards
from scheduling.verification.rules.types import Allocated, Kind, Problem, Severity, key_of
from scheduling.verification.rules.wording import called, listed, sentence, shown_by, with_holder


def is_excused(
    workload: Workload, observation: Observation, usable: Set[str], *, mirrored: str
) -> bool:
    """Whether its access is incidental, or may come from an assignment that the ledger lacks.

    `mirrored` is the scheduler, if any, whose allocations come from a mirror and not from polls.
    """
    if _has_only_incidental_access(workload, observation, usable):
        return True
    if any(workload.id in watch.excused for watch in observation.watches):
        return True
    for watch in observation.watches:
        if watch.scheduler == workload.scheduler:
            assigned = watch.assignments
            return assigned is None or any(each.id == workload.scheduler_id for each in assigned)
    return bool(mirrored) and workload.scheduler == mirrored


def _has_only_incidental_access(
    workload: Workload, observation: Observation, usable: Set[str]
) -> bool:
    """Whether the workload computes nowhere, and reaches GPUs only by the way that it is run.

    A pod that asks for no GPU and reaches them all is privileged, as a cluster's network, storage
    and monitoring pods are.
    """
    if workload.processes:
        return False
    asks_for_none = not workload.request or workload.requested == ()
    # Its /dev is a copy from its start, so it lacks the slices that were cut since.
    cards = {uuid for uuid in usable if not is_slice(uuid)} or usable
    reaches_all = cards <= set(workload.access or ())
    is_privileged_pod = workload.scheduler == KUBERNETES and asks_for_none and reaches_all
    return is_privileged_pod or reaches_only_spare_cards(workload, observation)


def without_doubtful_use(workload: Workload, held: Container[str]) -> Workload:
    """Drops an opaque workload's use of held GPUs, because it may be their holder."""
    if not workload.is_opaque:
        return workload
    return replace(workload, processes=tuple(e for e in workload.processes if e.gpu not in held))


def gpus_to_adopt(workload: Workload, every: Set[str], held: Container[str]) -> set[str]:
    """The GPUs that the workload can reach, or just those it uses if it reaches too many.

    It reaches too many if it sees every card, or cards that others hold.
    """
    used, reached = computed_on(workload), set(workload.access or ())
    sees_all = len(reached) > 1 and reached >= every
    sees_others = any(uuid in held for uuid in reached - used)
    return set(used) if used and (sees_all or sees_others) else reached | used


def what_joining_does(allocated: Allocated) -> str:
    return (
        f"Adopting joins it to the job {allocated.job} of {allocated.owner}, whose allocation "
        f"{allocated.id} holds these GPUs and has shown no sign of life. That allocation then "
        "ends when this does."
    )


def unmanaged(node: str, workload: Workload, holders: Mapping[str, str]) -> Problem | None:
    used = sorted(computed_on(workload))
    if not (gpus := used or sorted(workload.access or ())):
        return None
    named = listed(with_holder(uuid, holders) for uuid in gpus)
    what = f"{called(workload)} on {node} {'computes on' if used else 'can reach'} {named}"
    carried = (
        f"It carries {ALLOCATION_VARIABLE}={workload.allocation}, which is not live on {node}."
    )
    claim = [carried] if workload.allocation else []
    return Problem(
        key=key_of(Kind.UNMANAGED, node, workload.id),
        kind=Kind.UNMANAGED,
        severity=_severity(used, holders) if used else Severity.NOTICE,
        node=node,
        gpus=tuple(gpus),
        summary=sentence(f"{what}, with no allocation."),
        next_step="Adopt it as an allocation, allow-list it, or stop it. Meanwhile, what it "
        f"computes on is not offered.{to_stop_stray(workload)}"
        if used
        else "If it needs no GPU, recreate it with NVIDIA_VISIBLE_DEVICES=void and without "
        "--privileged. Else adopt it or allow-list it. The GPUs stay on offer.",
        evidence=(*shown_by(workload), *claim),
        workload=workload.id,
    )


def leftover(ended: Allocated, workload: Workload, holders: Mapping[str, str]) -> Problem:
    used = sorted(computed_on(workload))
    named = listed(with_holder(uuid, holders) for uuid in used)
    return Problem(
        key=key_of(Kind.LEFTOVER, ended.node, workload.id),
        kind=Kind.LEFTOVER,
        severity=_severity(used, holders),
        node=ended.node,
        allocation=ended.id,
        gpus=tuple(used),
        summary=f"The allocation of {ended.job} has ended, but {called(workload)} still computes "
        f"on {named}.",
        next_step=f"Have {ended.owner} stop it on {ended.node}, or adopt it. Meanwhile, what it "
        "computes on is not offered.",
        evidence=tuple(shown_by(workload)),
        workload=workload.id,
    )


def _severity(used: list[str], holders: Mapping[str, str]) -> Severity:
    return Severity.CRITICAL if any(uuid in holders for uuid in used) else Severity.WARNING

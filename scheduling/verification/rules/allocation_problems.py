"""Problems with an allocation, in the words that an operator reads.

`holders` gives the names of the jobs that hold a GPU, for those that have any.
"""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from gpuledger_agent.observation import CONTAINER, KUBERNETES, NOMAD, SLURM, Workload
from scheduling.spec.handover.versions import PIN_FIX
from scheduling.spec.rules.language import IDS
from scheduling.verification.rules.commands import to_recreate, to_stop
from scheduling.verification.rules.types import (
    ACCESS,
    REPORT,
    REQUEST,
    Allocated,
    Judgement,
    Kind,
    Problem,
    Reading,
    Severity,
    key_of,
)
from scheduling.verification.rules.wording import listed, shown_by, with_holder

HOUR = timedelta(hours=1)
_FOR_A_FENCE = (
    "Its fence does not match its GPUs. Stop the job and submit it again, and look for what "
    "changed its unit's device rules."
)
_FOR_LOST_ACCESS = (
    "Recreate the container; its GPUs stay held. The usual cause is a `systemctl daemon-reload` "
    "or a container update, which drops device rules that the NVIDIA hook added. GPUs given by "
    "CDI are not affected."
)


def evidence_of(workloads: Sequence[Workload], readings: Sequence[Reading]) -> tuple[str, ...]:
    lines = [line for workload in workloads for line in shown_by(workload)]
    for each in readings:
        if each.source in (REPORT, REQUEST):
            parts = (listed(sorted(each.seen)), each.error.rstrip("."))
            said = ". ".join(filter(None, parts)) or "no GPU"
            lines.append(f"{each.source.capitalize()}, sent by {each.author}: {said}.")
    return tuple(lines)


def mismatch(
    allocated: Allocated,
    judgement: Judgement,
    workloads: Sequence[Workload],
    holders: Mapping[str, str],
    evidence: tuple[str, ...],
) -> Problem | None:
    missing = tuple(uuid for uuid in judgement.missing if uuid not in judgement.lost)
    unexpected = judgement.unexpected
    is_host = bool(workloads) and all(e.kind != CONTAINER or e.is_unfenced for e in workloads)
    is_fenced = is_host and any(each.access is not None for each in workloads)
    obstructed = _obstructed(workloads, missing)
    because = f", because {obstructed.obstacle}" if obstructed else ""
    parts = [f"lacks {listed(missing)}{because}"] if missing else []
    if unexpected:
        strays = listed(with_holder(uuid, holders) for uuid in unexpected)
        verb = "computes on" if is_host and not is_fenced else "has"
        parts.append(f"{verb} {strays}, which it was not given")
    if not parts:
        return None
    intrudes = any(uuid in holders for uuid in unexpected)
    return _problem(
        Kind.MISMATCH,
        allocated,
        Severity.CRITICAL if intrudes or missing else Severity.WARNING,
        f"{'A process' if is_host else 'The container'} of {allocated.job} {' and '.join(parts)}.",
        obstructed.remedy + to_recreate(allocated)
        if obstructed
        else _next_step_for_mismatch(allocated, judgement, workloads, is_host),
        gpus=(*missing, *unexpected),
        missing=missing,
        unexpected=unexpected,
        evidence=evidence,
    )


def _obstructed(workloads: Sequence[Workload], lacking: Sequence[str]) -> Workload | None:
    """A workload that would have some of these GPUs but for an obstacle that its agent found."""
    for each in workloads:
        if each.obstacle and lacking and (not each.denied or set(each.denied) & set(lacking)):
            return each
    return None


def _next_step_for_mismatch(
    allocated: Allocated, judgement: Judgement, workloads: Sequence[Workload], is_host: bool
) -> str:
    if any(each.runtime == SLURM for each in workloads):
        return (
            f"Have {allocated.owner} see that the job leaves CUDA_VISIBLE_DEVICES alone. Slurm "
            "keeps a job from other cards only with ConstrainDevices=yes in cgroup.conf, and only "
            f"from those that gres.conf gives it.{to_stop(allocated)}"
        )
    if is_host and judgement.basis == ACCESS:
        return _FOR_A_FENCE + to_stop(allocated)
    if is_host and allocated.run_by:
        return f"See that it keeps to its own GPUs, and then restart it.{to_recreate(allocated)}"
    if is_host:
        return "Restart it with `gpuledger run`, and see that it leaves CUDA_VISIBLE_DEVICES alone."
    if judgement.basis == REPORT:
        return (
            "Recreate the container with the allocation's NVIDIA_VISIBLE_DEVICES, then report its "
            f"`nvidia-smi -L` again.{to_recreate(allocated)}"
        )
    if any(allocated.uuids.intersection(each.denied) for each in workloads):
        return (
            "Its runtime made the device files, but no cgroup rule allows them. Give the GPUs as "
            f"devices or by CDI, not as volumes, and recreate it.{to_stop(allocated)}"
        )
    if any(each.requested and set(each.requested) <= allocated.uuids for each in workloads):
        return (
            "It asked its runtime for the right GPUs and got others. Check the node's NVIDIA hook, "
            "regenerate its CDI spec, and look for --privileged or --device. Then recreate it."
            + to_recreate(allocated)
        )
    if allocated.run_by == KUBERNETES and not any(each.requested for each in workloads):
        return (
            "Unless the pod is privileged or mounts devices itself, the node's DRA driver or "
            "device plugin handed over other GPUs than Kubernetes allocated. Check its log and "
            f"the node's CDI specs, and then replace the pod.{to_stop(allocated)}"
        )
    by = f"have {allocated.run_by} recreate it" if allocated.run_by else "recreate it"
    step = f"Take any GPU setting of its own out of the job or its image, and {by}."
    return step + to_stop(allocated)


def access_lost(
    allocated: Allocated,
    judgement: Judgement,
    workloads: Sequence[Workload],
    evidence: tuple[str, ...],
) -> Problem:
    gpus = judgement.lost or tuple(sorted(allocated.uuids))
    how = "" if judgement.lost else f" It reported: {judgement.failure.rstrip('.')}."
    if obstructed := _obstructed(workloads, judgement.lost):
        how = f" That is because {obstructed.obstacle}."
    is_host = bool(workloads) and all(each.kind != CONTAINER for each in workloads)
    remedy = _FOR_A_FENCE if is_host else _FOR_LOST_ACCESS
    return _problem(
        Kind.ACCESS_LOST,
        allocated,
        Severity.CRITICAL,
        f"{'A process' if is_host else 'The container'} of {allocated.job} can no longer open "
        f"{listed(gpus)}.{how}",
        (obstructed.remedy if obstructed else remedy) + to_recreate(allocated),
        gpus=gpus,
        missing=judgement.lost,
        evidence=evidence,
    )


def constraint(
    allocated: Allocated, violations: Sequence[str], others: Mapping[str, str]
) -> Problem:
    """`others` gives the name of the second job that holds a GPU, by UUID."""
    twice = [f"{uuid} was also given to {job}" for uuid, job in sorted(others.items())]
    reasons = [*violations, *twice]
    what = "does not have what it asked for" if violations else "shares a GPU"
    named = tuple(
        uuid for uuid in sorted(allocated.uuids) if any(e.startswith(uuid) for e in reasons)
    )
    return _problem(
        Kind.CONSTRAINT,
        allocated,
        Severity.CRITICAL,
        f"{allocated.job} {what}: {'; '.join(reasons[:3]).rstrip('.')}.",
        _remedy_for_constraint(allocated, violations, others),
        gpus=named or tuple(sorted(allocated.uuids)),
        evidence=tuple(f"{each.rstrip('.')}." for each in reasons),
    )


def _remedy_for_constraint(
    allocated: Allocated, violations: Sequence[str], others: Mapping[str, str]
) -> str:
    if allocated.placed_by:
        step = (
            f"{allocated.placed_by.capitalize()} chose these GPUs, so a restart would keep them."
            f"{to_stop(allocated) or ' Stop it there.'} A replacement may get wrong ones again."
        )
        if allocated.placed_by != NOMAD or not violations:
            return step
        if any(IDS in each for each in violations):
            step += f" {PIN_FIX}"
        return f"{step} With `gpuledger submit --via`, gpuledger chooses the GPUs."
    if others:
        return (
            f"Another scheduler gave {listed(sorted(set(others.values())))} a GPU that this job "
            "holds. Stop that work in its own scheduler, or stop this job and submit it again."
        )
    return "The hardware changed under it. Stop the job and submit it again."


def never_started(allocated: Allocated, after: timedelta, *, by_agent: bool) -> Problem:
    starter = f"the agent on {allocated.node}" if by_agent else allocated.run_by
    return _problem(
        Kind.NEVER_STARTED,
        allocated,
        Severity.WARNING,
        f"{allocated.job} of {allocated.owner} has had no container or process in over "
        f"{_span(after)}.",
        f"See why {starter} has not started it.{to_stop(allocated)}"
        if starter
        else "Start it as the job's page says, or stop the job. "
        "A container started another way needs the allocation's GPULEDGER_ALLOCATION.",
        gpus=tuple(sorted(allocated.uuids)),
        evidence=(f"The agent on {allocated.node} sees nothing that is bound to {allocated.id}.",),
    )


def idle(allocated: Allocated, idle_for: Mapping[str, timedelta], fraction: float) -> Problem:
    """`fraction` is the part of each GPU that the allocation holds."""
    hours = fraction * sum(idle_for.values(), timedelta()) / HOUR
    part, whose = ("its share of ", "this job on ") if fraction < 1 else ("", "")
    return _problem(
        Kind.IDLE,
        allocated,
        Severity.NOTICE,
        f"{allocated.job} of {allocated.owner} has left {part}{listed(sorted(idle_for))} idle "
        f"for {_span(min(idle_for.values()))}: {hours:.1f} GPU-hours lost so far.",
        f"Ask {allocated.owner} whether the job still needs them, or stop it.{to_stop(allocated)}",
        gpus=tuple(sorted(idle_for)),
        evidence=tuple(
            f"Every poll for {_span(span)} has shown {whose}{uuid} doing no work."
            for uuid, span in sorted(idle_for.items())
        ),
    )


def _span(span: timedelta) -> str:
    seconds = span.total_seconds()
    unit, size = ("hour", 3600) if seconds >= 3600 else ("minute", 60)
    unit, size = (unit, size) if seconds >= 60 else ("second", 1)
    count = int(seconds // size)
    return f"{count} {unit}{'' if count == 1 else 's'}"


def _problem(
    kind: Kind, allocated: Allocated, severity: Severity, summary: str, next_step: str, **more: Any
) -> Problem:
    key = key_of(kind, allocated.id)
    return Problem(key, kind, severity, allocated.node, summary, next_step, allocated.id, **more)

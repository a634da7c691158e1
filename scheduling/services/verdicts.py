"""Taking a container's report, and judging its allocation."""

from typing import NamedTuple, TypedDict

from django.db.models import Q
from django.utils import timezone

from accounts.roles import Actor
from audit import trail
from audit.refusals import Invalid
from inventory.models import Gpu
from inventory.readers.errors import ReadError
from inventory.readers.report import read_report
from scheduling.drift import compare, problems
from scheduling.drift.types import Judgement, Reading, Verdict
from scheduling.models import Allocation, Evidence
from scheduling.selectors import holders_of
from scheduling.services import findings
from scheduling.services.jobs import live_allocation


class Reported(NamedTuple):
    judgement: Judgement
    error: str  # what nvidia-smi said instead of a full list


def report_container(*, id: str, text: str, task: str = "", actor: Actor) -> Reported:
    """`text` is what the container printed. With no task, it speaks for all that have GPUs."""
    try:
        report = read_report(text)
    except ReadError as cause:
        raise Invalid(cause) from cause
    seen = compare.usable_gpus(report.gpus)
    with trail.writing():
        allocation = live_allocation(id, actor)
        task = _task_of(allocation, task, seen)
        expected = allocation.gpus_by_task[task] if task else allocation.placement.uuids
        error = "" if report.found_no_devices and not expected else report.error
        if allocation.current_verdict[0] != allocation.verdict:
            _judge(allocation, trail.SYSTEM)  # so that the trail shows the gap before this report
        _keep(
            Evidence(
                allocation=allocation,
                source=compare.REPORT,
                task=task,
                seen=sorted(seen),
                error=error,
                author=actor.name,
                taken_at=trail.now(),
            )
        )
        what = f"an error: {error}" if error else "its GPUs"
        trail.record(
            "allocation.reported",
            f"The container of {allocation.job.name} reported {what}",
            actor=actor.name,
            gpus=sorted(seen),
            after={"task": task} if task else None,
            **_subjects(allocation),
        )
        return Reported(_judge(allocation, actor.name), error)


def _keep(evidence: Evidence) -> None:
    """A good reading replaces all before it. An error forgets nothing that was seen."""
    earlier = evidence.allocation.evidence.filter(source=evidence.source, task=evidence.task)
    if evidence.error:
        earlier = earlier.exclude(error="")
        evidence.seen = sorted(set(evidence.seen).union(*earlier.values_list("seen", flat=True)))
    earlier.delete()
    evidence.save()


def _task_of(allocation: Allocation, task: str, seen: frozenset[str]) -> str:
    """The task that a report is about, or "" for the whole of an allocation of several."""
    by_task = allocation.gpus_by_task
    if task and task not in by_task:
        raise Invalid(f"The allocation has no task {task}. Its tasks: {', '.join(by_task)}.")
    with_gpus = {name: set(uuids) for name, uuids in by_task.items() if uuids}
    candidates = list(with_gpus or by_task)
    if task or len(candidates) == 1:
        return task or candidates[0]
    if seen in with_gpus.values():
        raise Invalid(
            "These are the GPUs of just one task. Name the task whose container printed them "
            f"(in the API, with ?task=): {', '.join(with_gpus)}."
        )
    return ""


def review_verdicts() -> None:
    """Expires old evidence, and keeps the other holders that a mismatch names up to date."""
    due = Q(verdict=Verdict.DRIFT) | Q(verdict=Verdict.VERIFIED, verified_until__lte=timezone.now())
    live = Allocation.objects.filter(ended_at=None).select_related("job")
    for id in list(live.filter(due).values_list("id", flat=True)):
        with trail.writing():
            for allocation in live.filter(id=id):
                _judge(allocation, trail.SYSTEM)


def _judge(allocation: Allocation, actor: str) -> Judgement:
    readings = [
        Reading(each.source, each.task, frozenset(each.seen), each.taken_at, each.error)
        for each in allocation.evidence.order_by("pk")
    ]
    held = Gpu.objects.filter(uuid__in=allocation.placement.uuids).values_list("uuid", "parent")
    parents = {uuid: parent for uuid, parent in held if parent}
    judgement = compare.judge(allocation.gpus_by_task, readings, parents=parents, now=trail.now())
    _store_verdict(allocation, judgement, actor)
    mismatches = []
    if judgement.verdict == Verdict.DRIFT:
        holders = holders_of(judgement.unexpected)
        mismatches.append(
            problems.mismatch(
                judgement,
                allocation=allocation.id,
                job=allocation.job.name,
                node=allocation.node_id,
                holders={uuid: holder.job_name for uuid, holder in holders.items()},
            )
        )
    findings.reconcile(
        allocation.findings.filter(kind="mismatch"),
        mismatches,
        actor=actor,
        why_closed="The container now reports no difference.",
    )
    return judgement


def _store_verdict(allocation: Allocation, judgement: Judgement, actor: str) -> None:
    before = {"verdict": allocation.verdict, "basis": allocation.basis}
    after = {"verdict": judgement.verdict.value, "basis": judgement.basis}
    if before != after:
        # Evidence runs out at its own time, which may be before we came to look.
        since = min(allocation.verified_until or trail.now(), trail.now())
        trail.record(
            "allocation.verdict",
            f"The verdict on {allocation.job.name} is {judgement.verdict}",
            actor=actor,
            gpus=allocation.placement.uuids,
            before=before,
            after={**after, "since": since},
            **_subjects(allocation),
        )
    if before != after or allocation.verified_until != judgement.verified_until:
        allocation.verdict, allocation.basis = judgement.verdict.value, judgement.basis
        allocation.verified_until = judgement.verified_until
        allocation.ever_drifted |= judgement.verdict == Verdict.DRIFT
        allocation.save(update_fields=["verdict", "basis", "verified_until", "ever_drifted"])


class _Subjects(TypedDict):
    node: str
    job: str
    allocation: str
    team: str


def _subjects(allocation: Allocation) -> _Subjects:
    job = allocation.job
    return {
        "node": allocation.node_id,
        "job": job.id,
        "allocation": allocation.id,
        "team": job.team,
    }

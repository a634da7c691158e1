"""The actions that suit each thing as it stands, and that this person may take."""

from collections.abc import Iterator, Sequence

from accounts.roles import Actor, Role
from gpuledger.dashboard.actions import findings, fleet, jobs
from gpuledger.dashboard.actions.base import Action, choice_of
from gpuledger.dashboard.selectors.gpus import GpuRow
from gpuledger_agent.observation import Workload
from inventory.models import Gpu, Node
from scheduling.models import Allocation, Finding, Job
from scheduling.verification.rules.types import Kind


def for_finding(
    finding: Finding, workload: Workload | None, gpus: Sequence[GpuRow], actor: Actor
) -> Iterator[Action]:
    if finding.closed_at:
        return
    if actor.can(Role.OPERATOR):
        if not finding.acknowledged_at:
            yield findings.Acknowledge(target=[finding.pk])
        if workload:
            yield findings.Adopt.of(finding)
            yield findings.Allow.of(finding, workload)
        if finding.kind == Kind.HARDWARE:
            yield from _for_hardware(finding)
        if uncordoned := [(gpu.uuid, _named(gpu)) for gpu in gpus if not gpu.cordoned]:
            yield choice_of(fleet.CordonGpu(), "Which GPUs", uncordoned)
    if finding.allocation:
        yield from for_allocation(finding.allocation, actor)


def _named(gpu: GpuRow) -> str:
    return f"{gpu.uuid}, held by {', '.join(gpu.held_by)}" if gpu.holders else gpu.uuid


def _for_hardware(finding: Finding) -> Iterator[Action]:
    faulty = Gpu.objects.filter(pk__in=finding.gpus).exclude(held_fault="")
    if uuids := [(uuid, uuid) for uuid in faulty.values_list("uuid", flat=True)]:
        yield choice_of(fleet.ClearFault(), "Which cards", uuids)
    yield from _upkeep(finding.node)


def for_node(node: Node, actor: Actor) -> Iterator[Action]:
    if actor.can(Role.OPERATOR) and node.state != Node.State.RETIRED:
        yield from _upkeep(node)
        yield (fleet.UncordonNode if node.cordoned else fleet.CordonNode)(target=[node.name])


def _upkeep(node: Node) -> Iterator[Action]:
    if node.maintenance_until:
        yield fleet.EndMaintenance(target=[node.name])
        return
    if node.source == Node.Source.AGENT:
        yield fleet.PollNow(target=[node.name])
    yield fleet.StartMaintenance(target=[node.name])


def for_gpu(gpu: Gpu, card: Gpu, actor: Actor) -> Iterator[Action]:
    if actor.can(Role.OPERATOR):
        if card.held_fault:
            yield fleet.ClearFault(target=[card.uuid])
        yield (fleet.UncordonGpu if gpu.cordoned else fleet.CordonGpu)(target=[gpu.uuid])


def for_job(job: Job, actor: Actor) -> Iterator[Action]:
    if actor.can(Role.OPERATOR) and not (job.ended_at or job.scheduler):
        yield jobs.ReviseJob(target=[job.id], priority=f"{job.priority:g}", team=job.team)
    yield from _stop(job, actor)


def for_allocation(allocation: Allocation, actor: Actor) -> Iterator[Action]:
    if not allocation.ended_at:
        yield from _stop(allocation.job, actor)
        if actor.can(Role.OPERATOR):
            yield jobs.ForceRelease(target=[allocation.id])


def _stop(job: Job, actor: Actor) -> Iterator[Action]:
    if actor.owns(submitter=job.submitter, team=job.team) and not (job.ended_at or job.scheduler):
        yield jobs.StopJob(target=[job.id])

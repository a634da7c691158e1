"""Which actions a page offers, given the state of its subject and the role of the person."""

from collections.abc import Iterator, Sequence

from accounts.actions import Action
from accounts.roles import Actor, Role
from gpuledger.dashboard.actions.stops import RestartAllocation, StopAllocation
from gpuledger.dashboard.selectors.gpus import GpuRow
from gpuledger_agent.observation import Workload
from inventory import actions as inventory
from inventory.models import Gpu, Node
from inventory.selectors import card_of
from scheduling import actions as scheduling
from scheduling.acting import stops
from scheduling.models import Allocation, Finding, Job
from scheduling.models.bookings import Booking
from scheduling.verification.rules.hardware import ABOUT_A_CARD
from scheduling.verification.rules.types import OF_HARDWARE, Kind


def for_finding(
    finding: Finding, workload: Workload | None, gpus: Sequence[GpuRow], actor: Actor
) -> Iterator[Action]:
    if finding.closed_at:
        return
    if actor.can(Role.OPERATOR):
        if not finding.acknowledged_at:
            yield scheduling.Acknowledge(target=[finding.pk])
        if workload:
            yield scheduling.Adopt.of(finding)
            yield scheduling.Allow.of(finding)
        if finding.kind == Kind.DEGRADED:
            yield inventory.AcceptCondition(target=finding.gpus)
        if finding.kind in OF_HARDWARE:
            yield from _for_hardware(finding)
        if uncordoned := [(gpu.uuid, _gpu_label(gpu)) for gpu in gpus if not gpu.has_own_cordon]:
            yield inventory.CordonGpu().with_choice("Which GPUs", uncordoned)
        yield from _for_drift(finding)
    if finding.allocation:
        yield from for_allocation(finding.allocation, actor)


def _for_drift(finding: Finding) -> Iterator[Action]:
    for action in (RestartAllocation, StopAllocation):
        if stops.is_possible(action.kind, finding):
            yield action(target=[finding.pk])


def _gpu_label(gpu: GpuRow) -> str:
    return f"{gpu.uuid}, held by {', '.join(gpu.held_by)}" if gpu.holders else gpu.uuid


def _for_hardware(finding: Finding) -> Iterator[Action]:
    faulty = Gpu.objects.filter(pk__in=finding.gpus).exclude(held_fault="")
    if uuids := [(uuid, uuid) for uuid in faulty.values_list("uuid", flat=True)]:
        yield inventory.ClearFault().with_choice("Which cards", uuids)
    if finding.key.startswith(ABOUT_A_CARD) or finding.kind == Kind.DEGRADED:
        for gpu in Gpu.objects.filter(pk__in=finding.gpus, node=finding.node_id):
            yield from _departure(card_of(gpu))
    yield from _maintenance_and_poll(finding.node)


def _departure(card: Gpu) -> Iterator[Action]:
    if not card.parent:
        yield inventory.MarkCard.of(card)
    if card.departure:
        yield inventory.UndoMark(target=[card.uuid])


def for_node(node: Node, actor: Actor) -> Iterator[Action]:
    if actor.can(Role.OPERATOR) and node.state != Node.State.RETIRED:
        yield from _maintenance_and_poll(node)
        cordon = inventory.UncordonNode if node.cordoned else inventory.CordonNode
        yield cordon(target=[node.name])
        if actor.can(Role.ADMIN) and node.source == Node.Source.AGENT:
            yield (inventory.Unvouch if node.is_vouched else inventory.Vouch)(target=[node.name])


def _maintenance_and_poll(node: Node) -> Iterator[Action]:
    if node.maintenance_until:
        yield inventory.ExtendMaintenance(target=[node.name])
        yield inventory.EndMaintenance(target=[node.name])
        return
    if node.source == Node.Source.AGENT:
        yield inventory.PollNow(target=[node.name])
    yield inventory.StartMaintenance(target=[node.name])


def for_gpu(gpu: Gpu, card: Gpu, actor: Actor) -> Iterator[Action]:
    if actor.can(Role.OPERATOR):
        if card.degraded:
            yield inventory.AcceptCondition(target=[card.uuid])
        if card.held_fault:
            yield inventory.ClearFault(target=[card.uuid])
        yield (inventory.UncordonGpu if gpu.cordoned else inventory.CordonGpu)(target=[gpu.uuid])
        if gpu == card:
            yield from _departure(card)


def for_job(job: Job, actor: Actor) -> Iterator[Action]:
    if actor.can(Role.OPERATOR) and not (job.ended_at or job.is_placed_externally):
        yield scheduling.ReviseJob(target=[job.id], priority=f"{job.priority:g}", team=job.team)
    if (job.time_limit or job.ends_by) and not job.ended_at and actor.may_change(job):
        yield scheduling.ExtendJob(target=[job.id])
    yield from _stop(job, actor)


def for_booking(booking: Booking, actor: Actor) -> Iterator[Action]:
    if not booking.ended_at and actor.may_change(booking):
        yield scheduling.CancelBooking(target=[booking.id])


def for_allocation(allocation: Allocation, actor: Actor) -> Iterator[Action]:
    if not allocation.ended_at:
        yield from _stop(allocation.job, actor)
        if actor.can(Role.OPERATOR):
            yield scheduling.ForceRelease(target=[allocation.id])


def _stop(job: Job, actor: Actor) -> Iterator[Action]:
    can_be_stopped = not (job.ended_at or job.is_placed_externally)
    if can_be_stopped and actor.may_change(job):
        yield scheduling.StopJob(target=[job.id])

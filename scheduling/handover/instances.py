"""What becomes of a handed-over instance, as Nomad places, runs and ends it.

An instance that leaves is first stopping, and ends once Nomad can no longer run it.
"""

from collections.abc import Sequence

import msgspec
from django.db.models import QuerySet

from accounts.roles import Actor
from audit import trail
from audit.kinds import Touches
from gpuledger_agent.observation import NOMAD
from gpuledger_common import bulk
from inventory.models import Gpu
from scheduling.handover.events import HandoverEvent
from scheduling.lifecycle import release, stopping
from scheduling.models import Allocation, Finding, HandedInstance, Job
from scheduling.placement.options import avoiding
from scheduling.selectors import allocations_with_jobs
from scheduling.spec.limits import MAX_LIST_ITEMS
from scheduling.verification import early_sightings, review
from scheduling.verification.rules.readings import binding
from scheduling.verification.rules.types import Kind

Ending = Allocation.Ending
# An allocation has such a finding while one of its cards is faulty, missing or elsewhere.
DEAD_CARDS = Finding.objects.filter(kind=Kind.HARDWARE, closed_at=None, allocation__isnull=False)
WANTED = HandedInstance.objects.filter(allocation__ended_at=None, allocation__stopping_since=None)
_BULKY = ("job__source", "job__spec_json", "job__variables", "node__meta")
_WITH_THEIR_GANG = "It is all_at_once, and another of its instances was withdrawn."


def with_allocations() -> QuerySet[HandedInstance]:
    rows = HandedInstance.objects.select_related("allocation__job", "allocation__node")
    return rows.defer(*(f"allocation__{name}" for name in _BULKY)).order_by("allocation__number")


def dying_services() -> QuerySet[HandedInstance]:
    """The instances of services that have a dead card, and have yet to be withdrawn."""
    return WANTED.filter(pk__in=DEAD_CARDS.values("allocation"), handover__is_service=True)


def is_wanted(instance: HandedInstance) -> bool:
    return not (instance.allocation.stopping_since or instance.allocation.ended_at)


def nomad_id_of(allocation_binding: str) -> str:
    return allocation_binding.removeprefix(binding(NOMAD, ""))


@trail.requires_write
def bind(pairs: Sequence[tuple[Allocation, str]], actor: Actor) -> None:
    """Makes each allocation the record of Nomad's allocation of that id."""
    for allocation, id in pairs:
        allocation.binding, allocation.review_at = binding(NOMAD, id), trail.now()
        trail.record(
            HandoverEvent.PLACED,
            f"Nomad placed {allocation.job.name} on {allocation.node_id}",
            actor=actor.name,
            gpus=allocation.uuids,
            after={"nomad_allocation": id},
            **allocation.subjects,
        )
    bulk.update([allocation for allocation, _ in pairs], ["binding", "review_at"])
    early_sightings.poll_for_matched({allocation.node_id for allocation, _ in pairs})


@trail.requires_write
def leave(
    instance: HandedInstance,
    ending: Ending,
    reason: str,
    actor: Actor,
    exit_code: int | None = None,
) -> None:
    """The caller then serves the queue."""
    instance.reason, instance.allocation.exit_code = reason, exit_code
    instance.save(update_fields=["reason"])
    stopping.stop_allocations([instance.allocation], reason=reason, actor=actor, ending=ending)


@trail.requires_write
def withdraw_gang(job: Job, actor: Actor) -> None:
    """A job that must start all at once does not keep a part of its cards while it waits."""
    if job.spec.demand.all_at_once:
        for each in with_allocations().filter(pk__in=WANTED.filter(handover__job=job)):
            leave(each, Ending.WITHDRAWN, _WITH_THEIR_GANG, actor)


@trail.requires_write
def avoid_failed_nodes(job: Job) -> None:
    """Has the job take last the nodes on which Nomad did not place it."""
    unplaced = job.allocations.filter(ending=Ending.WITHDRAWN, binding="")
    cards = Gpu.objects.filter(node__in=unplaced.values("node"), present=True).order_by("node")
    if uuids := cards.values_list("uuid", flat=True)[:MAX_LIST_ITEMS]:
        job.spec_json = msgspec.json.encode(avoiding(job.spec, ",".join(uuids))).decode()
        job.save(update_fields=["spec_json"])
        trail.touch(Touches.JOB, [job.id])


@trail.requires_write
def end(instances: Sequence[HandedInstance], actor: Actor) -> None:
    """The caller has set each allocation's `ending`, and then serves the queue."""
    for reason in dict.fromkeys(each.reason for each in instances):
        alike = [each.allocation for each in instances if each.reason == reason]
        release.end(alike, actor=actor.name, reason=reason)
    review.review_released([each.allocation for each in instances])


def live_on(node: str) -> list[Allocation]:
    return list(allocations_with_jobs().filter(node=node, ended_at=None).exclude(job__via=""))

"""What becomes of handed-over jobs when their mirror is edited or removed."""

import shlex

from django.db.models import QuerySet

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad.handover import offers
from scheduling.handover import instances
from scheduling.handover.outbox import OPEN
from scheduling.lifecycle import stopping
from scheduling.models import Allocation, Handover, Job, Offer
from scheduling.placement import queue

REMOVED = "Its mirror was removed."


def stop_command(handover: Handover) -> str:
    return shlex.join(["nomad", "job", "stop", f"-namespace={handover.namespace}", handover.id])


def handed_over(mirror: Mirror) -> list[str]:
    sent = OPEN.filter(via=mirror.name).exclude(sent_at=None)
    names = sent.select_related("job").only("namespace", "job__name").order_by("job__number")
    unsent = _live_jobs(mirror).exclude(pk__in=sent.values("job")).values_list("name", flat=True)
    return [
        *(f"The job {e.job.name} is there, and `{stop_command(e)}` stops it." for e in names),
        *(f"The job {name} waits to be sent there." for name in unsent),
    ]


@trail.requires_write
def on_edit(mirror: Mirror) -> None:
    OPEN.filter(via=mirror.name).exclude(due_at=None).update(due_at=trail.now())
    if mirror.can(Mirror.Right.PLACE) != Offer.objects.filter(via=mirror.name).exists():
        # These offers leave out what Nomad's own work takes, so a sync is made due.
        offers.store(offers.changes(mirror, (), {}))
        Mirror.objects.filter(pk=mirror.pk).update(reread_at=trail.now())
        queue.serve_queue()


@trail.requires_write
def abandon(mirror: Mirror, *, actor: str) -> None:
    """Ends the jobs here. What Nomad runs goes on, and agents then record it as Nomad's own."""
    remover, its = Actor(actor, Role.OPERATOR), OPEN.filter(via=mirror.name)
    offers.store(dict.fromkeys(Offer.objects.filter(via=mirror.name).values_list("pk", flat=True)))
    for job in _live_jobs(mirror).defer("source", "spec_json"):
        stopping.end_job(job, reason=REMOVED, actor=remover)
    left = list(instances.with_allocations().filter(handover__in=its, allocation__ended_at=None))
    for each in left:
        each.reason, each.allocation.ending = REMOVED, Allocation.Ending.FORCED
    instances.end(left, remover)
    its.update(is_open=False, due_at=None, error="")


def _live_jobs(mirror: Mirror) -> QuerySet[Job]:
    return Job.objects.filter(via=mirror.name, ended_at=None).order_by("number")

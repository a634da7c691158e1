"""What becomes of handed-over jobs when their mirror is edited or removed."""

import shlex
from collections.abc import Iterable

from django.db.models import QuerySet

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad import reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.handover import offers
from scheduling.handover import instances
from scheduling.handover.outbox import OPEN
from scheduling.lifecycle import stopping
from scheduling.models import Allocation, HandedInstance, Handover, Job, Offer
from scheduling.placement import queue

REMOVED = "Its mirror was removed."
MOST_NAMED = 10


def stop_command(handover: Handover) -> str:
    return shlex.join(["nomad", "job", "stop", f"-namespace={handover.namespace}", handover.id])


def check_same_cluster(
    mirror: Mirror, client: Client, listed: Iterable[replies.Allocation]
) -> None:
    """For a new URL. Another cluster lacks our jobs, so they would end here while they ran on."""
    arrived = OPEN.filter(via=mirror.name).exclude(create_index=None)
    names = dict(arrived.order_by("job__number").values_list("pk", "job__name"))
    if not names or any(each.job_id in names for each in listed):
        return
    # They may be unplaced, or have ended and been erased while the old URL was out of reach.
    used = HandedInstance.objects.filter(handover__in=arrived).values("allocation__node")
    theirs = {id: node.modify_index for id, node in reading.list_nodes(client).items.items()}
    ids = set(mirror.nodes.filter(node__in=used).values_list("remote_id", flat=True))
    # A node that moves to another cluster keeps its id, but neither its index nor its work.
    knows_a_node = theirs.items() & set(mirror.nodes.values_list("remote_id", "modify_index"))
    if not (knows_a_node or (ids and ids <= theirs.keys())):
        jobs = list(dict.fromkeys(names.values()))
        named = ", ".join(jobs[:MOST_NAMED]) + ", and others" * (len(jobs) > MOST_NAMED)
        raise client.error(
            f"is not the cluster that was handed these jobs, which may still run: {named}. Change "
            "the URL back and stop them first. If that cluster has gone for good, remove the "
            "mirror by force"
        )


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

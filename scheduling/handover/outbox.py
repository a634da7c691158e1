"""What Nomad is to be sent, stored in the write that places or stops an allocation.

Nomad is to run an instance for as long as its allocation is neither stopping nor ended. Nothing
here makes a query for a job that is not handed over.
"""

import secrets
from collections import defaultdict
from collections.abc import Sequence

import msgspec
from django.db.models import Exists, OuterRef

from audit import trail
from gpuledger_common import bulk
from scheduling.handover.events import HandoverEvent
from scheduling.models import Allocation, HandedInstance, HandedJob, Handover, Job
from scheduling.spec.handover import pinning
from scheduling.spec.handover.prepared import Prepared

OPEN = Handover.objects.filter(is_open=True)


@trail.requires_write
def store(pairs: Sequence[tuple[Job, Prepared]]) -> None:
    """Keeps the JSON of new jobs. The caller inserts the jobs."""
    bulk.insert(
        [
            HandedJob(job_id=job.id, document_json=msgspec.json.encode(each.document).decode())
            for job, each in pairs
        ]
    )


@trail.requires_write
def order_starts(allocations: Sequence[Allocation]) -> None:
    by_job = defaultdict(list)
    for each in allocations:
        by_job[each.job_id].append(each)
    if not by_job:
        return
    kept = HandedJob.objects.select_related("job").defer("job__source", "job__spec_json")
    handovers, instances = [], []
    for handed in bulk.filter_in(kept, "job", by_job):
        its, document = by_job[handed.job_id], handed.document
        # When a batch job changes, Nomad runs its finished groups again. So one instance could not
        # be taken out of a batch job that had several.
        for together in [its] if pinning.is_service(document) else [[each] for each in its]:
            handovers.append(handover := _ordered(handed))
            for each in together:
                group = pinning.group_name(document, each.placement.group, each.placement.instance)
                instances.append(
                    HandedInstance(allocation_id=each.id, handover_id=handover.id, group=group)
                )
    bulk.insert(handovers)
    bulk.insert(instances)


def _ordered(handed: HandedJob) -> Handover:
    job = handed.job
    handover = Handover(
        id=pinning.nomad_job_id(job.name, secrets.token_hex(8)),
        job_id=job.id,
        via=job.via,
        namespace=pinning.namespace_of(handed.document),
        is_service=pinning.is_service(handed.document),
        due_at=trail.now(),
    )
    summary = f"Job {job.name} is to be sent to the Nomad of {job.via}, as {handover}"
    trail.record(HandoverEvent.ORDERED, summary, actor=trail.SYSTEM, job=job.id, team=job.team)
    return handover


def sent(allocations: Sequence[Allocation]) -> set[str]:
    """The allocations that Nomad may have, and so must show to have ended."""
    rows = HandedInstance.objects.filter(handover__is_open=True, handover__sent_at__isnull=False)
    return set(bulk.filter_in(rows.values_list("pk", flat=True), "pk", _handed(allocations)))


@trail.requires_write
def order_stops(allocations: Sequence[Allocation]) -> None:
    for chunk in bulk.chunks(_handed(allocations)):
        its = OPEN.filter(pk__in=HandedInstance.objects.filter(pk__in=chunk).values("handover"))
        its.update(due_at=trail.now())
        live = HandedInstance.objects.filter(handover=OuterRef("pk"), allocation__ended_at=None)
        its.filter(~Exists(live), sent_at=None).update(is_open=False, due_at=None, error="")


@trail.requires_write
def erase_secrets(job: Job) -> None:
    if job.via:
        HandedJob.objects.filter(job=job.id).delete()


def _handed(allocations: Sequence[Allocation]) -> list[str]:
    return [each.id for each in allocations if each.job.via]

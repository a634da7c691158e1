"""How the handovers of a job stand."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from accounts.roles import Actor
from gpuledger_common import bulk
from scheduling.models import Allocation, HandedInstance, Handover, Job
from scheduling.privacy import shows_request

State = Literal["sending", "placing", "running", "stopping", "ended"]
MAX_ENDED = 5  # of a job's ended handovers, the latest are shown
_WITHHELD = "It is held up. Only its owners and operators see why."
_SUMMARIES: dict[State, str] = {
    "sending": "It is being sent to Nomad.",
    "placing": "Nomad has it, and has yet to start all of it.",
    "running": "Nomad runs it.",
    "stopping": "It keeps its GPUs until Nomad shows that it has ended.",
    "ended": "It has ended.",
}
_INSTANCES = HandedInstance.objects.select_related("handover", "allocation").only(
    *("status", "reason", "allocation__ended_at", "allocation__stopping_since"),
    *(f"handover__{field.name}" for field in Handover._meta.concrete_fields),
)


class Status(Struct, frozen=True):
    nomad_job: str
    namespace: str
    state: State
    summary: str
    error: str | None


def of_jobs(jobs: Sequence[Job], viewer: Actor | None) -> dict[str, list[Status]]:
    """For each of these jobs that is handed over, its jobs in Nomad, oldest first."""
    if not (handed := {job.id: job for job in jobs if job.via}):
        return {}
    rows = bulk.filter_in(_INSTANCES.order_by("allocation__number"), "handover__job", handed)
    instances = defaultdict(list)
    for each in rows:
        instances[each.handover].append(each)
    found = defaultdict(list)
    for handover, its in instances.items():
        found[handover.job_id].append(_status(handover, its, handed[handover.job_id], viewer))
    return {id: _without_old(found[id]) for id in handed}


def of_job(job: Job, viewer: Actor | None) -> list[Status]:
    return of_jobs([job], viewer).get(job.id, [])


def of_allocation(allocation: Allocation, viewer: Actor | None) -> Status | None:
    job = allocation.job
    instance = _INSTANCES.filter(pk=allocation.id).first() if job.via else None
    return _status(instance.handover, [instance], job, viewer) if instance else None


def _status(
    handover: Handover, instances: Sequence[HandedInstance], job: Job, viewer: Actor | None
) -> Status:
    state = _state(handover, instances)
    reasons = [each.reason for each in instances if each.reason and state in ("stopping", "ended")]
    # Nomad's errors may quote the job.
    error = handover.error and (handover.error if shows_request(job, viewer) else _WITHHELD)
    summary = " ".join([_SUMMARIES[state], *reasons[-1:]])
    return Status(handover.id, handover.namespace, state, summary, error or None)


def _state(handover: Handover, instances: Sequence[HandedInstance]) -> State:
    live = [each for each in instances if not each.allocation.ended_at]
    if not (wanted := [each for each in live if not each.allocation.stopping_since]):
        return "stopping" if live else "ended"
    if handover.create_index is None:
        return "sending"
    return "running" if all(each.status == "running" for each in wanted) else "placing"


def _without_old(statuses: list[Status]) -> list[Status]:
    old = set([each for each in statuses if each.state == "ended"][:-MAX_ENDED])
    return [each for each in statuses if each not in old]

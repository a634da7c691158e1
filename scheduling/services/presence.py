"""Whether an allocation's container has come, or gone for good.

Only polls move these clocks, so a server that was away releases nothing.
"""

from collections.abc import Sequence
from datetime import timedelta

from django.conf import settings

from audit import trail
from gpuledger_agent.observation import Workload
from scheduling.drift.readings import id_of
from scheduling.events import AllocationEvent
from scheduling.models import Allocation
from scheduling.services.scenes import Scene


def has_left(scene: Scene, allocation: Allocation, workloads: Sequence[Workload]) -> bool:
    """Notes what the last poll shows. True if the allocation is now to end."""
    observation, at = scene.observation, scene.observed_after(allocation.timers_start)
    if not (observation and at):
        return False
    if workloads:
        if not allocation.seen_at:
            summary = f"Job {allocation.job.name} is running on {allocation.node_id}"
            trail.record(AllocationEvent.SEEN, summary, actor=trail.SYSTEM, **allocation.subjects)
        allocation.seen_at, allocation.gone_since = allocation.seen_at or at, None
        return False
    if allocation.job.scheduler:
        return False
    on_its_gpus = [each for uuid in allocation.uuids for each in scene.computing.get(uuid, ())]
    is_whole = observation.complete and not any(each.is_opaque for each in on_its_gpus)
    if allocation.stopping_since:
        is_later = at >= allocation.stopping_since
        return is_later and (is_whole or (not on_its_gpus and _left_no_trace(scene, allocation)))
    if not (allocation.seen_at and is_whole):
        allocation.gone_since = None
        return False
    allocation.gone_since = allocation.gone_since or at
    return at - allocation.gone_since >= timedelta(seconds=settings.GRACE_SECONDS)


def _left_no_trace(scene: Scene, allocation: Allocation) -> bool:
    """Enough for one that is said to be over, where the agent cannot see every binding."""
    assert scene.observation
    known = {id_of(run) for row in scene.evidence[allocation.id] for run in row.workloads}
    is_listed = scene.observation.unlisted.keys().isdisjoint(allocation.uuids)
    return is_listed and known.isdisjoint(each.id for each in scene.observation.workloads)

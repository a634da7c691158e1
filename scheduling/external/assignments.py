"""Turns the assignments that an agent reads from another scheduler into allocations.

Assigned GPUs are held even if an operator has overridden the node's watching. An override decides
only whether the ledger places jobs there.
"""

from datetime import datetime

from msgspec.structs import replace

from audit import trail
from gpuledger_agent.observation import SCHEDULERS, SLURM, Assignment, Observation, Watch
from inventory.local_users import person_of
from inventory.models import Node
from inventory.watched_nodes import note_scheduler
from scheduling.engine.types import Placement
from scheduling.external import allocations as external_allocations
from scheduling.external.mirrored import is_from_mirror, replaces_agent
from scheduling.external.team_rules import team_for
from scheduling.models import Allocation

GROUP = "main"


@trail.requires_write
def follow(node: Node, observation: Observation, unseen_since: datetime | None = None) -> None:
    """Starts and ends allocations to match a changed observation, before the node is reviewed.

    `unseen_since` is the time of the node's previous poll, if there was a gap in polling.
    """
    watches = {each.scheduler: each for each in observation.watches}
    if not (watches or node.scheduler):
        return
    # New work began after the previous poll, if that poll was already watching a scheduler.
    not_before = (unseen_since or node.observed_at) if node.scheduler else None
    present = []
    for scheduler in SCHEDULERS:
        watch = watches.get(scheduler)
        is_mirrored = replaces_agent(node, scheduler)
        has_work = not is_mirrored and _follow(node, scheduler, watch, observation, not_before)
        if watch or has_work:
            present.append(scheduler)
    if node.scheduler not in present:
        note_scheduler(node, present[0] if present else "")


@trail.requires_write
def record_ended(node: Node, watch: Watch, seen_at: datetime) -> Allocation | None:
    """Records work that a scheduler began and ended between two polls, if it was given GPUs.

    `watch` is about that work alone. It is known to have held its GPUs only until `seen_at`.
    """
    assigned = next((each for each in watch.assignments or () if any(each.gpus.values())), None)
    if not assigned or replaces_agent(node, watch.scheduler) or watch.scheduler not in SCHEDULERS:
        return None
    actor, end = f"agent:{node}", seen_at.timestamp()
    began = end - external_allocations.SHORTEST.total_seconds()
    claim = external_allocations.Claim(began, end)
    ended = replace(_allocation(node, watch.scheduler, assigned, None), claim=claim)
    [allocation] = external_allocations.start([ended], actor=actor)
    external_allocations.end([allocation], actor=actor)
    external_allocations.end_as_claimed([(allocation, claim)])
    return allocation


def _follow(
    node: Node,
    scheduler: str,
    watch: Watch | None,
    observation: Observation,
    not_before: datetime | None,
) -> bool:
    """Returns whether any of the scheduler's earlier allocations are still live."""
    actor = f"agent:{node}"
    live = {id: row for (_, id), row in external_allocations.live(scheduler, [node.name]).items()}
    mirrors = {id for id, row in live.items() if is_from_mirror(row)}
    live = {id: row for id, row in live.items() if id not in mirrors}
    listed = (watch and watch.assignments) or ()
    assigned = {e.id: e for e in listed if any(e.gpus.values()) and e.id not in mirrors}
    staying = {
        id
        for id, row in live.items()
        if (_is_same(row, assigned[id]) if id in assigned else _may_live(id, watch, observation))
    }
    external_allocations.end([row for id, row in live.items() if id not in staying], actor=actor)
    new = [
        _allocation(node, scheduler, each, not_before)
        for id, each in assigned.items()
        if id not in staying
    ]
    if new:
        started = external_allocations.start(new, actor=actor)
        live |= {each.id: row for each, row in zip(new, started, strict=True)}
    external_allocations.note_stopping(
        [live[id] for id in assigned if assigned[id].stopping], actor=actor
    )
    return bool(staying)


def _is_same(allocation: Allocation, assigned: Assignment) -> bool:
    """A job that is requeued can come back under its id with other GPUs."""
    allocated = {task: sorted(uuids) for task, uuids in allocation.gpus_by_task.items() if uuids}
    return allocated == {task: sorted(uuids) for task, uuids in assigned.gpus.items() if uuids}


def _may_live(id: str, watch: Watch | None, observation: Observation) -> bool:
    """Whether an unlisted allocation may still be live, because the agent could not tell."""
    running = {each.id for each in observation.workloads if each.scheduler_id == id}
    if not watch:  # as when the agent has restarted while the scheduler's daemon is down
        return bool(running) or not observation.complete
    is_blind = observation.unlisted and not (observation.complete or observation.workloads)
    return watch.assignments is None or bool(is_blind) or not running.isdisjoint(watch.excused)


def _allocation(
    node: Node, scheduler: str, assigned: Assignment, not_before: datetime | None
) -> external_allocations.ExternalAllocation:
    assert node.observed_at
    job = external_allocations.ExternalJob(
        scheduler,
        # A Slurm job can span nodes, and two clusters can use one id.
        f"{assigned.id} {assigned.user} {assigned.name}"[:500],
        assigned.name,
        assigned.namespace,
        team_for(scheduler, assigned.namespace, assigned.account, assigned.user),
        assigned.user,
        # Only Slurm's users are the node's own Unix users.
        owner=person_of(assigned.user, node) if scheduler == SLURM else "",
    )
    gpus: dict[str, tuple[tuple[str, ...], ...]] = {
        task: (uuids,) for task, uuids in assigned.gpus.items()
    }
    placement = Placement(GROUP, 0, node.name, gpus)
    claim = external_allocations.Claim(assigned.started, not_before=not_before)
    return external_allocations.ExternalAllocation(
        job, assigned.id, placement, node.observed_at, assigned.shared, claim=claim
    )

"""Taking a container or process that is already running into the ledger."""

from collections.abc import Sequence

import msgspec

from accounts.roles import Actor, Role
from accounts.services import ensure_team
from audit import trail
from audit.refusals import Conflict
from gpuledger_agent.observation import Workload
from inventory.models import Node
from inventory.models.gpus import CAPACITY
from scheduling.drift.readings import ADOPTED, binding, computed_on
from scheduling.drift.wording import called, listed, with_holder
from scheduling.engine.types import Placement
from scheduling.events import AllocationEvent
from scheduling.models import Allocation, Finding, Job, new_id
from scheduling.selectors import get_allocation, holders_of
from scheduling.services import records, review, triage
from scheduling.spec.reader import read_job


@trail.writing()
def adopt(*, id: str, name: str = "", team: str = "", actor: Actor) -> Allocation:
    """Gives the workload of a finding an allocation, which ends once the workload has gone."""
    actor.require(Role.OPERATOR)
    finding = triage.open_finding(id)
    workload = _adoptable(finding)
    uuids = _gpus_for(workload, finding.node)
    allocation = _waiting_for(uuids) or _allocate(finding.node, workload, uuids, name, team, actor)
    allocation.binding, allocation.seen_at = binding(ADOPTED, workload.id), trail.now()
    allocation.review_at = trail.now()
    allocation.save(update_fields=["binding", "seen_at", "review_at"])
    trail.record(
        AllocationEvent.ADOPTED,
        f"{allocation.job.name} is {called(workload)}, which was running with no allocation",
        actor=actor.name,
        gpus=uuids,
        **allocation.subjects,
    )
    review.review_nodes([finding.node_id], actor.name)
    return get_allocation(allocation.id)


def _adoptable(finding: Finding) -> Workload:
    node = finding.node
    if not (workload := triage.workload_of(finding)):
        raise Conflict(f"Finding {finding.pk} is not about something that runs with no allocation.")
    if node.current_state != Node.State.READY:
        raise Conflict(f"{node} is {node.current_state}, so what runs there now is not known.")
    return workload


def _gpus_for(workload: Workload, node: Node) -> list[str]:
    """All that it can reach; but only what it uses, if it sees every card or others' cards."""
    used, reached = computed_on(workload), set(workload.access or ())
    every = set(node.gpus.filter(CAPACITY).values_list("uuid", flat=True))
    sees_all = len(reached) > 1 and reached >= every
    return sorted(used if used and (sees_all or holders_of(reached - used)) else used | reached)


def _waiting_for(uuids: Sequence[str]) -> Allocation | None:
    """The allocation that it was evidently started for, though without our variable."""
    if not (holders := holders_of(uuids)):
        return None
    allocation = get_allocation(next(iter(holders.values())).allocation)
    is_free = not (allocation.seen_at or allocation.binding or allocation.stopping_since)
    if is_free and set(uuids) <= set(allocation.uuids):
        return allocation
    names = {uuid: holder.job_name for uuid, holder in holders.items()}
    raise Conflict(
        f"It cannot be given {listed(with_holder(uuid, names) for uuid in sorted(names))}. "
        "Stop one of the two, or allow-list this one."
    )


def _allocate(
    node: Node, workload: Workload, uuids: Sequence[str], name: str, team: str, actor: Actor
) -> Allocation:
    name = name or _free_name(workload, actor)
    source = msgspec.json.encode({"name": name, "uuids": uuids}).decode()
    spec = read_job(source, {})
    if _is_taken(spec.name, actor):
        raise Conflict(f"You have a live job named {spec.name}. Give this one another name.")
    if team:
        team = ensure_team(name=team, actor=actor)
    job = records.placed_job(
        spec, source=source, submitter=actor.name, team=team, unix_user=workload.user
    )
    job.save(force_insert=True)
    [group] = spec.demand.groups
    placement = Placement(group.name, 0, node.name, {group.tasks[0].name: (tuple(uuids),)})
    allocation = records.new_allocation(job, placement, actor=actor.name)
    records.insert_allocations([allocation])
    return get_allocation(allocation.id)


def _free_name(workload: Workload, actor: Actor) -> str:
    name = (workload.name or workload.id)[:150].strip() or ADOPTED
    return new_id(name) if _is_taken(name, actor) else name


def _is_taken(name: str, actor: Actor) -> bool:
    return Job.objects.filter(name=name, submitter=actor.name, ended_at=None).exists()

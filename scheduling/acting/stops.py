"""Stopping or restarting another scheduler's allocation, from a finding about it."""

from accounts.roles import Actor, Role
from audit import trail
from gpuledger_agent.observation import NOMAD
from gpuledger_common.errors import Conflict
from scheduling.acting import actions
from scheduling.acting.actions import Kind, State
from scheduling.acting.clusters import Cluster, Power, cluster_of
from scheduling.models import Allocation, Finding
from scheduling.models.acting import SchedulerAction
from scheduling.verification.rules import types
from scheduling.verification.triage import open_finding

# A restart makes a new container for the same GPUs, so it cannot mend a wrong choice of GPUs.
_MENDED_BY_RESTART = (types.Kind.MISMATCH, types.Kind.ACCESS_LOST)
_DRIFT = (*_MENDED_BY_RESTART, types.Kind.CONSTRAINT)


@trail.write_transaction()
def request(kind: Kind, *, id: str, reason: str = "", actor: Actor) -> SchedulerAction:
    """While the same request waits, that one is returned."""
    actor.require(Role.OPERATOR)
    finding, reason = open_finding(id), trail.checked_reason(reason)
    allocation, cluster = _checked(kind, finding)
    same = SchedulerAction.objects.filter(allocation=allocation, kind=kind, state=State.WAITING)
    if waiting := same.first():
        return waiting
    allocated = allocation.allocated
    action = actions.new(
        kind,
        cluster,
        allocation.node,
        actor=actor.name,
        reason=reason,
        allocation=allocation,
        finding=finding,
        gpus=allocation.uuids,
        parameters={
            "id": allocated.scheduler_id,
            "namespace": allocated.namespace,
            "name": allocated.job,
        },
    )
    actions.enqueue([action])
    return action


def is_possible(kind: Kind, finding: Finding) -> bool:
    try:
        _checked(kind, finding)
    except Conflict:
        return False
    return True


def _checked(kind: Kind, finding: Finding) -> tuple[Allocation, Cluster]:
    allocation = finding.allocation
    if not allocation or finding.kind not in _DRIFT:
        raise Conflict(f"Finding {finding.pk} is not about a drifting allocation.")
    job, allocated = allocation.job, allocation.allocated
    if not job.is_run_externally or (kind == Kind.STOP and not job.is_placed_externally):
        raise Conflict(f"gpuledger placed {job.name}, so stop the job {job.id} itself.")
    if allocation.ended_at or allocation.stopping_since or not allocated.scheduler_id:
        raise Conflict(f"The allocation of {job.name} is not running.")
    if kind == Kind.RESTART and job.run_by != NOMAD:
        raise Conflict("Only Nomad can restart an allocation in place. Stop it instead.")
    if kind == Kind.RESTART and finding.kind not in _MENDED_BY_RESTART:
        raise Conflict("A restart would keep the same GPUs. Stop it instead.")
    cluster = cluster_of(allocation.node)
    if cluster and cluster.scheduler == job.run_by:
        refusal = cluster.refusals(Power.STOP, [allocation.node]).get(allocation.node_id)
        if not refusal:
            return allocation, cluster
    else:
        refusal = f"No mirror follows {job.run_by.capitalize()} on {allocation.node_id}."
    raise Conflict(f"{refusal} The finding's next step has the command.")

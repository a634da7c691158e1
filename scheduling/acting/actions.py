"""Storing an action in the outbox, and its end. Each goes with an event."""

from collections.abc import Collection, Mapping, Sequence

from audit import trail
from gpuledger_common import bulk
from inventory.models import Node
from inventory.watched_nodes import TITLES
from scheduling.acting.clusters import Cluster
from scheduling.acting.events import ActionEvent
from scheduling.models import Allocation, Finding
from scheduling.models.acting import Removal, SchedulerAction

Kind = SchedulerAction.Kind
State = SchedulerAction.State
DRY_RUN = "Nothing was sent, because this is a dry run."
CLUSTER_GONE = "Its mirror was removed."
MAX_RESULT = 1000


@trail.requires_write
def new(
    kind: Kind,
    cluster: Cluster,
    node: Node,
    *,
    actor: str,
    reason: str = "",
    allocation: Allocation | None = None,
    finding: Finding | None = None,
    gpus: Sequence[str] = (),
    parameters: Mapping[str, object] | None = None,
    refusal: str = "",
) -> SchedulerAction:
    """An action for `enqueue`. With a refusal, or in a dry run, it will only be recorded."""
    action = SchedulerAction(
        kind=kind,
        state=State.WAITING,
        cluster=cluster.name,
        scheduler=cluster.scheduler,
        node=node,
        gpus=list(gpus),
        allocation=allocation,
        finding=finding,
        parameters=dict(parameters or {}),
        actor=actor,
        reason=reason,
        created_at=trail.now(),
    )
    if withheld := withholding(cluster, refusal):
        (action.state, action.result), action.finished_at = withheld, trail.now()
    else:
        action.next_try_at = trail.now()
    return action


@trail.requires_write
def enqueue(unsaved: Sequence[SchedulerAction]) -> None:
    for action in SchedulerAction.objects.bulk_create(unsaved):
        asks = "would ask" if action.is_withheld else "asks"
        summary = f"gpuledger {asks} {TITLES[action.scheduler]} to {_in_words(action)}"
        event = ActionEvent.WITHHELD if action.is_withheld else ActionEvent.REQUESTED
        reason = " ".join(filter(None, (action.result, action.reason)))
        _record(event, action, summary, action.actor, reason)


def withholding(cluster: Cluster, refusal: str) -> tuple[State, str] | None:
    """The state and result of an action that must not be sent."""
    if refusal:
        return State.NOT_ALLOWED, refusal
    return (State.DRY_RUN, DRY_RUN) if cluster.dry_run else None


@trail.requires_write
def finish(action: SchedulerAction, state: State, result: str) -> None:
    """Ends an action, unless it has ended. A worker that is sending it keeps its claim."""
    if action.state != State.WAITING:
        return
    action.state, action.result = state, result[:MAX_RESULT]
    action.finished_at, action.next_try_at = trail.now(), None
    action.save(update_fields=["state", "result", "finished_at", "next_try_at"])
    summary = f"{_subject(action)} ended as {action.get_state_display()}"
    _record(ActionEvent.ENDED, action, summary, trail.SYSTEM, action.result)


@trail.requires_write
def note_failure(action: SchedulerAction, error: str) -> bool:
    """Stores why a try failed, and returns whether that is news. Only the first is an event."""
    error = error[:MAX_RESULT]
    if action.state != State.WAITING or action.result == error:
        return False
    if not action.result:
        summary = f"{_subject(action)} failed, and will be tried again"
        _record(ActionEvent.FAILED, action, summary, trail.SYSTEM, error)
    action.result = error
    action.save(update_fields=["result"])
    return True


@trail.requires_write
def retry_now(cluster: str) -> None:
    later = SchedulerAction.objects.filter(next_try_at__gt=trail.now(), claimed_until=None)
    later.filter(cluster=cluster).update(next_try_at=trail.now())


@trail.requires_write
def look_soon(names: Collection[str]) -> None:
    """For when the scheduler's record of these nodes has changed."""
    for some in bulk.chunks(list(names)):
        Removal.objects.filter(node__in=some).exclude(look_at=None).update(look_at=trail.now())


def _in_words(action: SchedulerAction) -> str:
    if action.kind == Kind.TAKE_OUT:
        cards = action.gpus[0] if len(action.gpus) == 1 else f"{len(action.gpus):,} GPUs"
        return f"take {f'{cards} on ' if action.gpus else ''}{action.node_id} out of service"
    if action.kind == Kind.GIVE_BACK:
        return f"return {action.node_id} to service"
    name = action.allocation.job.name if action.allocation else "work"
    return f"{action.kind} {name} on {action.node_id}"


def _subject(action: SchedulerAction) -> str:
    return f"The request that {TITLES[action.scheduler]} {_in_words(action)}"


def _record(
    kind: ActionEvent, action: SchedulerAction, summary: str, actor: str, reason: str
) -> None:
    job = action.allocation.job if action.allocation else None
    trail.record(
        kind,
        summary,
        actor=actor,
        node=action.node_id,
        gpus=action.gpus,
        job=job.id if job else "",
        allocation=action.allocation_id or "",
        team=job.team if job else "",
        after={"action": str(action.pk), "kind": action.kind, "state": action.state},
        reason=reason,
    )

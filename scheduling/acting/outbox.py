"""Sends the outbox's actions, each at least once, and reads back what we have out of service.

No lock is held while a scheduler is asked. A claim keeps other workers off the node meanwhile.
"""

import logging
import math
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from django.db.models import QuerySet

from audit import trail
from gpuledger_common import ledger_time
from scheduling.acting import actions, removals
from scheduling.acting.actions import Kind, State
from scheduling.acting.clusters import (
    Cluster,
    Memo,
    Outcome,
    Power,
    Refused,
    TryAgain,
    all_clusters,
)
from scheduling.models.acting import Removal, SchedulerAction
from scheduling.verification import hardware_findings

log = logging.getLogger(__name__)
T = TypeVar("T")

# Renewed whenever a memo is saved. It is also how long a killed worker holds up a node.
CLAIM = timedelta(seconds=45)
FIRST_RETRY, LONGEST_RETRY = timedelta(seconds=1), timedelta(seconds=30)
TURN_SECONDS = 5
# In an outage, a turn need not try every action. One dead agent must not end it, though.
FAILURES_PER_TURN = 3
UNEXPECTED = "Something unexpected went wrong. The server's log has the details."

# A scheduler that hangs holds one of the worker's 12 threads, which polls need too. Each cluster
# gets one thread at a time, so that it delays no other.
_threads = threading.BoundedSemaphore(4)
_busy: set[str] = set()
_busy_lock = threading.Lock()


def due_clusters() -> list[str]:
    due = (rows.values_list("cluster", flat=True) for rows in (_due_actions(), _due_looks()))
    return sorted({name for names in due for name in names.distinct()})


def take_turn(name: str) -> None:
    """Works for a few seconds. If no thread can be spared, the work is due at the next tick."""
    with _busy_lock:
        if name in _busy or not _threads.acquire(blocking=False):
            return
        _busy.add(name)
    try:
        _work(name, TURN_SECONDS)
    finally:
        _busy.discard(name)
        _threads.release()


def send_due() -> None:
    """Does all that is due, in this thread."""
    for name in due_clusters():
        _work(name, math.inf)


def _work(name: str, seconds: float) -> None:
    """Sends and looks take turns, so that neither starves the other."""
    deadline, failures = time.monotonic() + seconds, 0
    while failures < FAILURES_PER_TURN and time.monotonic() < deadline:
        results = [_send_next(name), _look_at_next(name)]
        if results == [None, None]:
            return
        failures += False in results


def _due_actions() -> QuerySet[SchedulerAction]:
    return SchedulerAction.objects.filter(next_try_at__lte=ledger_time.now())


def _due_looks() -> QuerySet[Removal]:
    due = Removal.objects.filter(look_at__lte=ledger_time.now())
    return due.exclude(action__state=State.WAITING)


def _claimed_nodes() -> QuerySet[SchedulerAction, Any]:
    return SchedulerAction.objects.filter(claimed_until__gt=ledger_time.now()).values("node")


def _send_next(name: str) -> bool | None:
    """Returns whether the action ended, or None if none is due."""
    due = _due_actions().filter(cluster=name).exclude(node__in=_claimed_nodes())
    if not due.exists():
        return None
    with trail.write_transaction():
        if not (action := due.select_related("node").order_by("tries", "next_try_at").first()):
            return None
        if not (cluster := _cluster_for(action)):
            return True
        removal = _claim(action)
    holder = removal or action
    memo = Memo(holder.memo, lambda notes: _save_memo(action, holder, notes))
    result = _attempt(lambda: _perform(cluster, action, removal, memo))
    with trail.write_transaction():
        if _store_memo(action, holder, memo):
            _conclude(action, result)
    return not isinstance(result, TryAgain)


def _cluster_for(action: SchedulerAction) -> Cluster | None:
    """Ends the action instead, if it may no longer be sent."""
    if not (cluster := all_clusters().get(action.cluster)):
        removals.abandon(action.cluster, actor=trail.SYSTEM)
        return None
    if action.finding and action.finding.closed_at:  # work that was put right must not be ended
        again = " again" if action.tries else ""
        actions.finish(action, State.SUPERSEDED, f"Its finding closed, so it was not sent{again}.")
        return None
    power = Power.CORDON if action.is_about_service else Power.STOP
    refusal = cluster.refusals(power, [action.node]).get(action.node_id, "")
    if withheld := actions.withholding(cluster, refusal):
        actions.finish(action, *withheld)
        removals.review([action.node_id])
        return None
    return cluster


def _claim(action: SchedulerAction) -> Removal | None:
    action.tries += 1
    action.next_try_at = action.claimed_until = trail.now() + CLAIM
    action.save(update_fields=["tries", "next_try_at", "claimed_until"])
    if not action.is_about_service:
        return None
    Removal.objects.filter(action=action).update(was_sent=True)
    return Removal.objects.select_related("node").get(action=action)


def _perform(
    cluster: Cluster, action: SchedulerAction, removal: Removal | None, memo: Memo
) -> Outcome | str:
    if removal:
        change = cluster.take_out if action.kind == Kind.TAKE_OUT else cluster.give_back
        return change(removal, memo)
    return (cluster.stop if action.kind == Kind.STOP else cluster.restart)(action, memo)


def _attempt(call: Callable[[], T]) -> T | TryAgain | Refused:
    try:
        return call()
    except (TryAgain, Refused) as error:
        return error
    except trail.OUTAGES:
        raise
    except Exception:  # one bad reply must not stall the outbox
        log.exception("An action in another scheduler failed")
        return TryAgain(UNEXPECTED)


def _save_memo(
    action: SchedulerAction, holder: Removal | SchedulerAction, notes: dict[str, Any]
) -> None:
    with trail.write_transaction():
        if not _store_memo(action, holder, notes):
            raise TryAgain("Another worker has taken this over.")


def _store_memo(
    action: SchedulerAction, holder: Removal | SchedulerAction, notes: dict[str, Any]
) -> bool:
    """Renews the claim and stores the notes, unless another worker has taken the node over."""
    others = _claimed_nodes().filter(node=action.node_id).exclude(pk=action.pk)
    ours = SchedulerAction.objects.filter(pk=action.pk, tries=action.tries)
    if others.exists() or not ours.update(claimed_until=trail.now() + CLAIM):
        return False
    type(holder).objects.filter(pk=holder.pk).update(memo=dict(notes))
    return True


def _conclude(action: SchedulerAction, result: Outcome | str | TryAgain | Refused) -> None:
    action.refresh_from_db()
    action.claimed_until = None
    if action.state == State.WAITING:
        doubled: timedelta = FIRST_RETRY * 2 ** min(action.tries - 1, 10)
        action.next_try_at = trail.now() + min(doubled, LONGEST_RETRY)
    action.save(update_fields=["claimed_until", "next_try_at"])
    if isinstance(result, Outcome):
        removals.settle(action, result)
    elif isinstance(result, str):
        actions.finish(action, State.DONE, result)
    elif isinstance(result, Refused) and not action.is_about_service:
        actions.finish(action, State.REFUSED, str(result))
    elif actions.note_failure(action, str(result)):
        hardware_findings.review_nodes([action.node_id])


def _look_at_next(name: str) -> bool | None:
    """Returns whether the scheduler answered, or None if no look is due."""
    due = _due_looks().filter(cluster=name).exclude(node__in=_claimed_nodes())
    if not due.exists():
        return None
    with trail.write_transaction():
        removal = due.select_related("node").order_by("look_at").first()
        if not (removal and (cluster := all_clusters().get(name))):
            return None
        # After a failure, the next look is when this claim runs out.
        this, claimed_until = Removal.objects.filter(pk=removal.pk), trail.now() + CLAIM
        this.update(look_at=claimed_until)
    memo = Memo(removal.memo, lambda notes: None)
    result = _attempt(lambda: cluster.look(removal, memo))
    with trail.write_transaction():
        # An action that was stored meanwhile knows better.
        unchanged = this.filter(action=removal.action_id).exclude(action__state=State.WAITING)
        if (current := unchanged.first()) and current.memo == removal.memo:
            if isinstance(result, Outcome):
                this.update(memo=dict(memo))
                this.filter(look_at=claimed_until).update(look_at=trail.now() + cluster.look_every)
                removals.observe(current, result)
            else:
                removals.note_unread(current, str(result))
    return isinstance(result, Outcome)

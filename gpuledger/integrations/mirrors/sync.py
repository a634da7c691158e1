"""Syncing a mirror: now, on request, or whenever its cluster says that something has changed."""

import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.mirrors import nodes
from gpuledger.integrations.mirrors.endpoints import TIMEOUT_SECONDS
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.events import MirrorEvent
from gpuledger.integrations.mirrors.kinds import Changes, kind_of
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.models.mirrors import FRESH_FOR
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger.integrations.mirrors.sync_lease import Lease, Superseded, leased
from gpuledger_common import ledger_time
from gpuledger_common.errors import Conflict, NotFound
from inventory.readers.reply import printable
from scheduling.acting.actions import retry_now
from scheduling.acting.removals import note_outage

WAIT_SECONDS = 10  # of a blocking query
# A blocking query holds one of a worker's threads, and polls need them too.
MAX_BLOCKING = 4
PAUSE_SECONDS = 3  # between turns that cannot block
PATIENCE_SECONDS = 120
# Handing a job over takes the lease for a moment, just as the cluster changes.
TURN_PATIENCE_SECONDS = 2
# A policy, or a node of ours, can change while the cluster's indexes stand still.
REREAD_EVERY = timedelta(minutes=5)
MAX_WARNINGS = 10
MAX_WARNING = 500
SYNCED_FIELDS = (
    *("synced_at", "error", "node_warnings", "allocation_warnings"),
    *("indexes", "listed_index", "reread_at", "nodes_fresh_until"),
)


def sync_mirror(*, name: str, actor: Actor) -> Mirror:
    """Returns once the ledger has all that the cluster had when it was called."""
    actor.require(Role.OPERATOR)
    with leased(name, PATIENCE_SECONDS) as lease:
        _sync(lease, everything=True)
    if lease.mirror.error:
        raise Conflict(f"The sync of {name} failed. {lease.mirror.error}")
    return lease.mirror


def catch_up(name: str) -> None:
    """Syncs now, without waiting for a change, unless a sync is under way."""
    with suppress(Superseded, NotFound), leased(name, 0) as lease:
        _sync(lease, everything=False)


def due_mirrors() -> list[str]:
    return list(
        Mirror.objects.filter(next_turn_at__lte=ledger_time.now()).values_list("pk", flat=True)
    )


def take_turn(name: str) -> None:
    """Waits for a change, and applies it. Of concurrent callers, only one does so."""
    with trail.write_transaction():
        booked = trail.now() + timedelta(seconds=TIMEOUT_SECONDS)
        due = Mirror.objects.filter(name=name, next_turn_at__lte=trail.now())
        if not due.update(next_turn_at=booked):
            return
        mirror, may_block = get_mirror(name), Mirror.objects.count() <= MAX_BLOCKING
    pause: float = PAUSE_SECONDS
    with suppress(Superseded, NotFound):
        changes = _wait_for_change(mirror, WAIT_SECONDS if may_block else 0)
        began = time.monotonic()
        with leased(name, TURN_PATIENCE_SECONDS) as lease:
            _sync(
                lease,
                everything=lease.mirror.reread_at <= ledger_time.now(),
                changes=changes,
            )
        # Pause for as long as the sync took, so that a busy cluster is read at most half the time.
        rest = 0 if may_block and not lease.mirror.error else PAUSE_SECONDS
        pause = rest + time.monotonic() - began
    with trail.write_transaction():
        ours = Mirror.objects.filter(name=name, next_turn_at=booked)
        ours.update(next_turn_at=trail.now() + timedelta(seconds=pause))


def _wait_for_change(mirror: Mirror, seconds: float) -> Changes | None:
    if mirror.indexes and (kind_of(mirror).has_cache or mirror.reread_at > ledger_time.now()):
        # The sync that follows meets the same error, and records it.
        with suppress(MirrorError):
            return kind_of(mirror).wait_for_change(mirror, seconds)
    return None


def _sync(lease: Lease, *, everything: bool, changes: Changes | None = None) -> None:
    mirror, error = lease.mirror, ""
    try:
        nodes_changed = _read(lease, everything or not mirror.indexes, changes)
    except MirrorError as failure:
        error, nodes_changed, mirror.indexes = str(failure), bool(mirror.indexes), {}
    with lease.write_transaction():
        was_failing = bool(mirror.problem)
        _note_error(mirror, error)
        is_ageing = (mirror.nodes_fresh_until or trail.now()) - trail.now() < FRESH_FOR / 2
        if everything or is_ageing or nodes_changed:
            nodes.set_states(mirror)
        mirror.synced_at = mirror.synced_at if error else trail.now()
        mirror.save(update_fields=SYNCED_FIELDS)
        if was_failing != bool(error):
            note_outage(mirror.actor)


def _read(lease: Lease, everything: bool, changes: Changes | None) -> bool:
    mirror = lease.mirror
    if everything:
        mirror.reread_at = ledger_time.now() + REREAD_EVERY
    try:
        return kind_of(mirror).read(lease, everything=everything, changes=changes)
    finally:
        mirror.node_warnings = _bounded(mirror.node_warnings)
        mirror.allocation_warnings = _bounded(mirror.allocation_warnings)


def _bounded(warnings: Sequence[str]) -> list[str]:
    """Bounding them twice changes nothing."""
    room = MAX_WARNINGS if len(warnings) > MAX_WARNINGS + 1 else len(warnings)
    kept = [printable(each, MAX_WARNING) for each in warnings[:room]]
    more = len(warnings) - len(kept)
    return [*kept, f"There are {more:,} more like these."] if more else kept


def _note_error(mirror: Mirror, error: str) -> None:
    if error and not mirror.error:
        summary = f"The mirror {mirror} cannot be synced"
        trail.record(MirrorEvent.FAILED, summary, actor=mirror.actor, reason=error)
    elif mirror.error and not error:
        trail.record(
            MirrorEvent.RECOVERED, f"The mirror {mirror} is up to date", actor=mirror.actor
        )
        retry_now(mirror.actor)
    mirror.error = error

"""Finds the handovers that need a turn, and stores how each turn went."""

import logging
import time
from collections.abc import Mapping
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import NamedTuple

from django.db import DatabaseError
from django.db.models import F, QuerySet

from audit import trail
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.sync_lease import Lease, Superseded
from gpuledger.integrations.nomad import intake, reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.handover import offers
from gpuledger.integrations.nomad.handover.mirror_edits import stop_command
from gpuledger.integrations.nomad.handover.offers import GroupKey
from gpuledger.integrations.nomad.handover.turn import Turn
from gpuledger_common import bulk, ledger_time
from gpuledger_common.errors import Refusal
from scheduling.handover import instances
from scheduling.handover.events import HandoverEvent
from scheduling.handover.outbox import OPEN
from scheduling.models import HandedInstance, Handover
from scheduling.models.allocations import read_placement
from scheduling.placement import queue

RETRY_AFTER = timedelta(seconds=5)
PATIENCE_SECONDS = 3  # for Nomad's scheduler, in one sync
SECONDS_PER_SYNC = 20  # what is left then waits for the next, so that the mirror keeps up
UNEXPECTED = "An unexpected error holds it up. The server's log has the details."
Listing = reading.Listing[replies.Allocation]
logger = logging.getLogger(__name__)


class _Known(NamedTuple):
    """An instance of an open handover."""

    handover: str
    nomad_id: str
    status: str
    uuids: list[str] | None  # None once its allocation has ended


def due_mirrors() -> list[str]:
    """A mirror that is failing is left out, since it is tried again anyway."""
    if not OPEN.exists():
        return []
    due = OPEN.filter(due_at__lte=ledger_time.now()).values_list("via", flat=True)
    names = {*due.distinct(), *_dying().values_list("via", flat=True)}
    return list(Mirror.objects.filter(name__in=names, error="").values_list("name", flat=True))


def serve(lease: Lease, client: Client, listing: Listing, *, everything: bool) -> Listing:
    """Returns the listing without our own allocations, for which the ledger has records.

    The offers come first and Nomad's own allocations last. So a card that Nomad has given away is
    not chosen again, and has left our allocation before it is recorded as another's.
    """
    known, listed = _known(lease.mirror), listing.without_gpus | listing.items
    held = {key: each.uuids for key, each in known.items() if each.uuids is not None}
    if changed := offers.changes(lease.mirror, listed.values(), held):
        with lease.write_transaction():
            offers.store(changed)
            queue.serve_queue()
    began, check_version = time.monotonic(), cache(partial(intake.check_version, client))
    for id in _in_need(lease, known, listed, everything=everything):
        if time.monotonic() > began + SECONDS_PER_SYNC:
            with lease.write_transaction():
                OPEN.filter(pk=id, due_at=None).update(due_at=trail.now())
            continue
        turn = Turn(lease, client, id, listed, began + PATIENCE_SECONDS, check_version)
        if not _take(lease, turn):
            began -= SECONDS_PER_SYNC
    theirs = {id: each for id, each in listing.items.items() if offers.key_of(each) not in known}
    return replace(listing, items=theirs)


def note_outage(lease: Lease, error: MirrorError) -> None:
    if (unaware := OPEN.filter(via=lease.mirror.name).exclude(error=str(error))).exists():
        with lease.write_transaction():
            unaware.update(error=str(error))


def _dying() -> QuerySet[Handover]:
    return OPEN.filter(pk__in=instances.dying_services().values("handover"), due_at=None)


def _known(mirror: Mirror) -> dict[GroupKey, _Known]:
    rows = HandedInstance.objects.filter(handover__in=OPEN.filter(via=mirror.name)).values_list(
        *("handover__namespace", "handover", "group", "status"),
        *("allocation__binding", "allocation__placement_json", "allocation__ended_at"),
    )
    return {
        (namespace, id, group): _Known(
            id, instances.nomad_id_of(key), status, None if ended else read_placement(text).uuids
        )
        for namespace, id, group, status, key, text, ended in rows
    }


def _in_need(
    lease: Lease,
    known: Mapping[GroupKey, _Known],
    listed: Mapping[str, replies.Allocation],
    *,
    everything: bool,
) -> list[str]:
    """The handovers that need a turn, longest due first. One that is held up waits until due."""
    its, now = OPEN.filter(via=lease.mirror.name), ledger_time.now()
    rows = list(
        its.order_by(F("due_at").asc(nulls_first=True)).values_list("pk", "due_at", "error")
    )
    if not rows:
        return []
    changed = _changed(known, listed).union(_dying().values_list("pk", flat=True))
    if healed := [id for id, due_at, error in rows if error and not due_at]:
        with lease.write_transaction():
            for some in bulk.chunks(healed):
                OPEN.filter(pk__in=some).update(error="")
    return [
        id
        for id, due_at, error in rows
        if (everything or not error or due_at <= now if due_at else id in changed)
    ]


def _changed(
    known: Mapping[GroupKey, _Known], listed: Mapping[str, replies.Allocation]
) -> set[str]:
    """The handovers with a live instance that Nomad does not show as it last did."""
    changed = set()
    for each in known.values():
        theirs = listed.get(each.nomad_id)
        is_same = theirs and not theirs.is_stopping and theirs.client_status == each.status
        cards = offers.uuids_of(theirs) if theirs else None
        if each.uuids is not None and not (is_same and cards == set(each.uuids)):
            changed.add(each.handover)
    return changed


def _take(lease: Lease, turn: Turn) -> bool:
    """Returns whether Nomad answered. If it did not, it is not asked about other handovers."""
    error, has_answered = "", True
    try:
        turn.take()
    except (Superseded, DatabaseError):
        raise
    except (Refusal, MirrorError) as failure:
        error, has_answered = str(failure), isinstance(failure, Refusal)
    except Exception:  # one bad record must not stall the mirror
        logger.exception("The handover %s failed.", turn.handover)
        error = UNEXPECTED
    with lease.write_transaction():
        _store(turn, error, lease.mirror.actor)
    return has_answered


def _store(turn: Turn, error: str, actor: str) -> None:
    handover = turn.handover
    is_at_rest = not error and turn.is_at_rest()
    if error and handover.create_index and not turn.wanted:
        error = f"{error} `{stop_command(handover)}` stops it by hand."
    if error and not handover.error:
        job = handover.job
        trail.record(
            HandoverEvent.DELAYED,
            f"The handover of {job.name} to Nomad is held up",
            actor=actor,
            job=job.id,
            team=job.team,
            reason="" if job.private else error,
        )
    due_at = None if is_at_rest or not handover.is_open else trail.now() + RETRY_AFTER
    Handover.objects.filter(pk=handover.id).update(error=error, due_at=due_at)

"""Turns committed events into alerts. Events are read before the write lock is taken."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from math import inf

import msgspec
from django.db.models import Max, Value
from django.db.models.functions import Greatest

from audit import trail
from audit.models import Event, Head
from gpuledger.integrations.alerts import timing
from gpuledger.integrations.alerts.models import BOOKING, MIRROR, Alert, Route, is_worse
from gpuledger.integrations.mirrors.events import MirrorEvent
from gpuledger_common import bulk, ledger_time
from inventory.events import NodeEvent
from inventory.models import Node
from scheduling.bookings.events import BookingEvent
from scheduling.events import FindingEvent
from scheduling.models import Finding, Holding
from scheduling.verification.rules.types import Kind, Severity

OPENINGS = (FindingEvent.OPENED, FindingEvent.UPDATED, MirrorEvent.FAILED, BookingEvent.AT_RISK)
CLOSINGS = (
    *(FindingEvent.CLOSED, MirrorEvent.RECOVERED, MirrorEvent.REMOVED),
    *(BookingEvent.RESTORED, BookingEvent.FINISHED, BookingEvent.CANCELLED, BookingEvent.LAPSED),
)
MAINTENANCE_ENDED = NodeEvent.MAINTENANCE_ENDED
BATCH = 200
SKIPPED_AT_MOST = 1000  # A route's position is saved after this many events that do not matter.
BY_WORKLOAD = (Kind.UNMANAGED, Kind.LEFTOVER)
CHANGING = ("finding", "severity", "note", "is_open", "is_over", "changed_at", "flaps", "ready_at")


@dataclass(frozen=True)
class Change:
    key: str
    kind: str
    severity: str
    is_open: bool
    at: datetime
    note: str
    since: datetime  # when the problem began, or last got worse
    node: str = ""
    finding: int | None = None
    teams: frozenset[str] = frozenset()
    is_muted: bool = False  # The finding was acknowledged, or its node was in maintenance.


def collect(route: Route) -> bool:
    """Processes one batch of events, and returns whether there may be more."""
    head = Head.objects.get().number
    unread = Event.objects.filter(number__gt=route.read_to, number__lte=head).order_by("number")
    events = list(unread.filter(kind__in=(*OPENINGS, *CLOSINGS, MAINTENANCE_ENDED))[:BATCH])
    if not events and head - route.read_to < SKIPPED_AT_MOST:
        return False
    has_more = len(events) == BATCH
    read_to = events[-1].number if has_more else head
    changes = list(_changes(events))
    with trail.write_transaction():
        # Another worker may have taken this batch, or the route may be gone.
        if not Route.objects.filter(pk=route.pk, read_to=route.read_to).update(read_to=read_to):
            return False
        _apply(route, changes)
        _hold_after_maintenance(route, [each for each in events if each.kind == MAINTENANCE_ENDED])
    route.read_to = read_to
    return has_more


def _changes(events: Sequence[Event]) -> Iterator[Change]:
    told = {e.number: msgspec.json.decode(e.after) for e in events if e.kind.startswith("finding.")}
    findings = Finding.objects.in_bulk({int(each["finding"]) for each in told.values()})
    holders = _teams_holding({uuid for each in events for uuid in each.gpus.split()})
    muted = _muted([each for each in findings.values() if each.closed_at])
    now = ledger_time.now()
    for event in events:
        event.at = min(event.at, now)  # the clock may have been put back since
        if after := told.get(event.number):
            finding = findings[int(after["finding"])]
            change = _of_finding(event, finding, after["severity"], holders)
            yield replace(change, is_muted=finding.pk in muted)
        elif event.kind.startswith("booking."):
            yield _of_booking(event)
        elif event.kind != MAINTENANCE_ENDED:
            name = event.summary.split()[2]  # "The mirror NAME ..."
            note, is_open = event.reason or f"{event.summary}.", event.kind in OPENINGS
            yield Change(
                f"mirror:{name}", MIRROR, Severity.WARNING, is_open, event.at, note, event.at
            )


def _of_finding(
    event: Event, finding: Finding, severity: str, holders: dict[str, set[str]]
) -> Change:
    was = msgspec.json.decode(event.before or "{}").get("severity", severity)
    is_new_or_worse = event.kind == FindingEvent.OPENED or is_worse(severity, than=was)
    return Change(
        key=finding.key,
        kind=finding.kind,
        severity=severity,
        is_open=event.kind in OPENINGS,
        at=event.at,
        note=event.reason,
        since=event.at if is_new_or_worse else finding.opened_at,
        node=event.node,
        finding=finding.pk,
        teams=frozenset({event.team}).union(*(holders[each] for each in event.gpus.split())),
    )


def _of_booking(event: Event) -> Change:
    return Change(
        key=f"{BOOKING}:{msgspec.json.decode(event.after)['booking']}",
        kind=BOOKING,
        severity=Severity.WARNING,
        is_open=event.kind in OPENINGS,
        at=event.at,
        note=f"{event.summary}. {event.reason}".strip(),
        since=event.at,
        teams=frozenset({event.team}),
    )


def _muted(findings: Sequence[Finding]) -> set[int]:
    if not findings:
        return set()
    nodes, since = {each.node_id for each in findings}, min(each.opened_at for each in findings)
    in_maintenance = Node.objects.filter(name__in=nodes, maintenance_until__isnull=False)
    ended = Event.objects.filter(kind=MAINTENANCE_ENDED, node__in=nodes, at__gte=since)
    # The queries run in this order so that the second sees maintenance that ends between them.
    until = dict.fromkeys(in_maintenance.values_list("name", flat=True), inf)
    until = dict(ended.values_list("node").annotate(Max("number"))) | until
    return {
        each.pk
        for each in findings
        if each.acknowledged_at or each.opening < until.get(each.node_id, 0)
    }


def _teams_holding(uuids: set[str]) -> dict[str, set[str]]:
    """The teams that hold each GPU.

    A stale node or unmanaged use concerns those teams, though its finding names no allocation.
    """
    teams: dict[str, set[str]] = defaultdict(set)
    live = Holding.objects.filter(live=True).values_list("gpu", "allocation__job__team")
    for uuid, team in bulk.filter_in(live, "gpu", uuids):
        teams[uuid].add(team)
    return teams


def _apply(route: Route, changes: Sequence[Change]) -> None:
    known = route.alerts.filter(key__in={each.key for each in changes})
    alerts = {each.key: each for each in known}
    loops = _recently_closed(route, {each.node for each in changes if each.kind in BY_WORKLOAD})
    for change in changes:
        alert = alerts.get(change.key)
        is_wanted = route.wants(change.kind, change.severity, change.teams)
        if not change.is_open:
            if alert and alert.is_open:
                _close(alert, change)
        elif (alert and (alert.is_open or alert.told)) or (
            is_wanted and change.since >= route.created_at
        ):
            alert = alerts[change.key] = alert or Alert(
                route=route, key=change.key, kind=change.kind, node=change.node
            )
            repeats = loops[change.kind, change.node, change.severity]
            _open(alert, change, is_wanted=is_wanted, is_looping=repeats >= timing.LOOP_AFTER)
    for alert in (each for each in alerts.values() if each.pk):
        alert.save(update_fields=CHANGING)
    Alert.objects.bulk_create([each for each in alerts.values() if not each.pk])


def _recently_closed(route: Route, nodes: set[str]) -> Counter[tuple[str, str, str]]:
    closed = route.alerts.filter(is_open=False, changed_at__gt=trail.now() - timing.LOOP_WINDOW)
    alike = closed.filter(kind__in=BY_WORKLOAD, node__in=nodes)
    return Counter(alike.values_list("kind", "node", "severity"))


def _open(alert: Alert, change: Change, *, is_wanted: bool, is_looping: bool) -> None:
    if not alert.is_open:
        is_back = bool(alert.severity) and (
            change.at - alert.changed_at < timing.FLAPS_FORGOTTEN_AFTER
        )
        alert.flaps = alert.flaps + 1 if is_back else 0
        alert.is_open, alert.changed_at, alert.ready_at = True, change.at, None
    alert.finding_id, alert.severity, alert.note = change.finding, change.severity, change.note
    alert.is_over = False
    if is_wanted and (is_worse(alert.severity, than=alert.told) or not alert.incident):
        ready_at = change.at + (timing.LOOP_HOLD if is_looping else timing.before_opening(alert))
        alert.ready_at = min(ready_at, alert.ready_at or ready_at)
    else:
        alert.ready_at = None


def _close(alert: Alert, change: Change) -> None:
    alert.note = change.note
    if _outlives_its_cause(alert, change):
        alert.is_over = True
    else:
        alert.is_open, alert.changed_at = False, change.at
        alert.ready_at = change.at + timing.before_closing(alert) if alert.told else None


def _outlives_its_cause(alert: Alert, closing: Change) -> bool:
    """Whether to send an alert whose finding has already closed.

    A job that gets the wrong GPUs often exits at once, while its alert is still waiting to be
    grouped.
    """
    was_due = alert.ready_at is not None and alert.ready_at <= closing.at
    harmed_a_job = alert.severity == Severity.CRITICAL and alert.kind != Kind.HARDWARE
    return was_due and harmed_a_job and not closing.is_muted


def _hold_after_maintenance(route: Route, events: Sequence[Event]) -> None:
    """Delays a node's alerts after maintenance, since the next polls may show the problem fixed."""
    if events:
        held_back = route.alerts.filter(node__in={each.node for each in events}, is_open=True)
        until = events[-1].at + timing.hold_off()
        held_back.exclude(ready_at=None).update(ready_at=Greatest("ready_at", Value(until)))

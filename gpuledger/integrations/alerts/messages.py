"""Writes alerts as messages. Outside text is kept to one line, so that it cannot pose as ours."""

import secrets
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from django.conf import settings
from django.db.models import F, Q, QuerySet
from django.urls import reverse

from audit import trail
from gpuledger.integrations.alerts import timing
from gpuledger.integrations.alerts.models import BOOKING, MIRROR, SEVERITIES, Alert, Message, Route
from gpuledger.integrations.alerts.transport import PAGERDUTY
from gpuledger_common import ledger_time
from inventory.readers.reply import printable

DETAILED, NAMED = 5, 40
MAX_TITLE, MAX_LINE = 150, 600
# What is wrong, and the next step, for the kinds of alert that have no finding.
_TROUBLES = {MIRROR: "cannot be synced", BOOKING: "cannot be kept"}
_NEXT_STEPS = {
    MIRROR: "Check the cluster, and the mirror's URL and token. Its jobs go unchecked meanwhile.",
    BOOKING: "Mend or free its GPUs, or have its owner book others.",
}


class Content(NamedTuple):
    title: str
    body: str
    link: str


def opening(route: Route, alerts: Sequence[Alert]) -> Content:
    ordered = sorted(alerts, key=lambda each: (SEVERITIES.index(each.severity), each.key))
    link = _link(route, ordered)
    parts, last_step = [], ""
    for alert in ordered[:DETAILED]:
        lines = [f"{_status_text(alert)}: {_summary(alert)}"]
        step = alert.finding.next_step if alert.finding else _NEXT_STEPS[alert.kind]
        if step != last_step:
            lines.append(f"Next step: {_line(last_step := step)}")
        parts.append("\n".join(lines))
    return _content(ordered[0].severity, ordered, parts, link)


def closing(route: Route, alerts: Sequence[Alert]) -> Content:
    ordered = sorted(alerts, key=lambda each: each.key)
    parts = [
        f"Was: {_summary(each)}\nClosed: {_line(each.note) or 'Its cause is gone.'}"
        for each in ordered[:DETAILED]
    ]
    return _content("closed", ordered, parts, _link(route, ordered))


def test_message(route: Route, actor: str) -> Content:
    link = site_of(route) + reverse("findings")
    body = f"{_line(actor)} sent this to test the route {route}. Nothing is wrong.\n\n{link}"
    return Content("[gpuledger] test", body, link)


def _content(state: str, alerts: Sequence[Alert], parts: Sequence[str], link: str) -> Content:
    title = printable(f"[gpuledger] {state}: {_subject(alerts)}", MAX_TITLE)
    rest = [_more(alerts[DETAILED:])] if alerts[DETAILED:] else []
    # The link is first, since some services cut a long message short.
    return Content(title, "\n\n".join([link, *parts, *rest]), link)


def _subject(alerts: Sequence[Alert]) -> str:
    places = {_place(each) for each in alerts}
    where = min(places) if len(places) == 1 else f"{len(places):,} nodes"
    if len(alerts) == 1:
        kind = alerts[0].kind
        return f"{kind} on {where}" if alerts[0].node else f"{where} {_TROUBLES[kind]}"
    kinds = Counter(each.kind for each in alerts).most_common()
    counted = ", ".join(f"{count:,} {kind}" for kind, count in kinds)
    return f"{counted} findings" + (f" on {where}" if all(each.node for each in alerts) else "")


def _more(alerts: Sequence[Alert]) -> str:
    places = sorted({_place(each) for each in alerts})
    unnamed = f" and {len(places) - NAMED:,} others" if len(places) > NAMED else ""
    return f"And {len(alerts):,} more, on {_line(', '.join(places[:NAMED]))}{unnamed}."


def _place(alert: Alert) -> str:
    return alert.node or alert.key.replace(":", " ", 1)


def _status_text(alert: Alert) -> str:
    if alert.is_over:
        return f"{alert.severity.capitalize()}, and over already"
    if alert.told and alert.told != alert.severity:
        return f"Now {alert.severity}, was {alert.told}"
    return alert.severity.capitalize() + (", and back again" if alert.flaps else "")


def _summary(alert: Alert) -> str:
    if alert.finding:
        return _line(alert.finding.summary)
    why = alert.note if alert.is_open else ""
    is_whole = why and alert.kind == BOOKING
    return _line(why if is_whole else f"The {_place(alert)} {_TROUBLES[alert.kind]}. {why}")


def _line(text: str) -> str:
    return printable(text, MAX_LINE).strip() + ("…" if len(text) > MAX_LINE else "")


def _link(route: Route, alerts: Sequence[Alert]) -> str:
    if len(alerts) == 1 and alerts[0].finding_id:
        return site_of(route) + reverse("finding", args=[alerts[0].finding_id])
    return site_of(route) + reverse("findings" if any(each.node for each in alerts) else "home")


def site_of(route: Route) -> str:
    return (settings.PUBLIC_URL or route.site).rstrip("/")


def new_incident() -> str:
    return f"gpuledger-{secrets.token_hex(12)}"


def routes_with_due_alerts() -> set[str]:
    due = _pending_alerts().filter(ready_at__lte=ledger_time.now() - timing.group_wait())
    return set(due.values_list("route", flat=True).distinct())


def _pending_alerts() -> QuerySet[Alert]:
    """The alerts that have something to send.

    An acknowledged finding, or one on a node in maintenance, is held back and sent later if it is
    still open.
    """
    is_open_and_unmuted = Q(
        finding__closed_at=None,
        finding__acknowledged_at=None,
        finding__node__maintenance_until=None,
    )
    wanted = Q(is_open=False) | Q(is_over=True) | is_open_and_unmuted
    return Alert.objects.filter(wanted, ready_at__isnull=False)


def compose(route: Route) -> None:
    for is_open in (True, False):
        ready = _pending_alerts().filter(
            route=route, is_open=is_open, ready_at__lte=ledger_time.now()
        )
        # Openings and closings wait separately, or a closing could split a group of openings.
        if ready.filter(ready_at__lte=ledger_time.now() - timing.group_wait()).exists():
            _compose(route, ready, is_open)


def _compose(route: Route, ready: QuerySet[Alert], is_open: bool) -> None:
    """Writes the messages without the lock, and stores them if no alert has changed since."""
    place = Route.objects.filter(pk=route.pk, read_to=route.read_to)
    rows = ready.select_related("finding").defer("finding__evidence", "finding__gpus")
    if not (alerts := list(rows)):
        return
    content = (opening if is_open else closing)(route, alerts)
    incident = new_incident() if is_open else ""
    with trail.write_transaction():
        if not place.exists() or ready.count() != len(alerts):
            return
        ready.update(told=F("severity") if is_open else "", incident=incident, ready_at=None)
        Message.objects.bulk_create(_messages(route, alerts, content, incident))
        route.alerts.filter(is_over=True, ready_at=None).update(
            is_open=False,
            is_over=False,
            changed_at=trail.now(),
            ready_at=trail.now() + timing.hold_off(),
        )


def _messages(
    route: Route, alerts: Sequence[Alert], content: Content, incident: str
) -> Iterator[Message]:
    common = {"route": route, "created_at": trail.now(), "next_try_at": trail.now()}
    if incident:
        worst = min((each.severity for each in alerts), key=SEVERITIES.index)
        yield Message(**common, **content._asdict(), severity=worst, incident=incident)
    if route.service == PAGERDUTY:
        # An incident ends when each of its findings has closed or moved to a worse incident.
        standing = route.alerts.exclude(incident="").values_list("incident", flat=True).distinct()
        for over in sorted({each.incident for each in alerts} - {"", *standing}):
            yield Message(**common, title=f"Resolve {over}", body=content.body, incident=over)
    elif not incident:
        yield Message(**common, **content._asdict())

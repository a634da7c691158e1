"""From alerts whose wait is over to messages: one for all that opened, one for all that closed."""

import secrets
from collections.abc import Iterator, Sequence

from django.db.models import F, Q, QuerySet
from django.utils import timezone

from audit import trail
from gpuledger.integrations.alerts import timing, wording
from gpuledger.integrations.alerts.models import SEVERITIES, Alert, Message, Route
from gpuledger.integrations.alerts.transport import PAGERDUTY
from gpuledger_common import bulk


def new_incident() -> str:
    return f"gpuledger-{secrets.token_hex(12)}"


def routes_with_news() -> set[str]:
    due = _news().filter(ready_at__lte=timezone.now() - timing.gathering())
    return set(due.values_list("route", flat=True).distinct())


def _news() -> QuerySet[Alert]:
    """An opening that is held back here is sent later, if it still stands then."""
    stands_unseen = Q(
        finding__closed_at=None,
        finding__acknowledged_at=None,
        finding__node__maintenance_until=None,
    )
    wanted = Q(is_open=False) | Q(is_over=True) | stands_unseen
    return Alert.objects.filter(wanted, ready_at__isnull=False)


def compose(route: Route) -> None:
    for is_open in (True, False):
        ready = _news().filter(route=route, is_open=is_open, ready_at__lte=timezone.now())
        # Each side has its own wait, or a closing would cut a rack's openings in two.
        if ready.filter(ready_at__lte=timezone.now() - timing.gathering()).exists():
            _compose(route, ready, is_open)


def _compose(route: Route, ready: QuerySet[Alert], is_open: bool) -> None:
    """A fleet's worth is read and worded with no lock, and stored if nothing has moved since."""
    place = Route.objects.filter(pk=route.pk, read_to=route.read_to)
    rows = ready.select_related("finding").defer("finding__evidence", "finding__gpus")
    if not (alerts := list(rows)):
        return
    words = (wording.opening if is_open else wording.closing)(route, alerts)
    incident = new_incident() if is_open else ""
    with trail.writing():
        if not place.exists() or ready.count() != len(alerts):
            return
        ready.update(told=F("severity") if is_open else "", incident=incident, ready_at=None)
        bulk.insert(list(_messages(route, alerts, words, incident)))
        route.alerts.filter(is_over=True, ready_at=None).update(
            is_open=False,
            is_over=False,
            changed_at=trail.now(),
            ready_at=trail.now() + timing.hold_off(),
        )


def _messages(
    route: Route, alerts: Sequence[Alert], words: wording.Words, incident: str
) -> Iterator[Message]:
    common = {"route": route, "created_at": trail.now(), "next_try_at": trail.now()}
    if incident:
        worst = min((each.severity for each in alerts), key=SEVERITIES.index)
        yield Message(**common, **words._asdict(), severity=worst, incident=incident)
    if route.service == PAGERDUTY:
        # An incident is over when each of its findings has closed, or gone on to a worse one.
        standing = route.alerts.exclude(incident="").values_list("incident", flat=True).distinct()
        for over in sorted({each.incident for each in alerts} - {"", *standing}):
            yield Message(**common, title=f"Resolve {over}", body=words.body, incident=over)
    elif not incident:
        yield Message(**common, **words._asdict())

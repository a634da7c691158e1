"""Emptying the outbox. A message is delivered at least once, with no lock held meanwhile."""

from datetime import timedelta

from cryptography.fernet import InvalidToken
from django.db.models import Count, F, Min
from django.utils import timezone

from audit import trail
from audit.refusals import Invalid
from gpuledger.integrations.alerts import timing, transport
from gpuledger.integrations.alerts.events import RouteEvent
from gpuledger.integrations.alerts.models import Alert, Message, Route
from gpuledger.integrations.alerts.selectors import waiting_messages
from gpuledger.integrations.nomad.sealing import unseal

# How long a sender that was killed holds up its route.
CLAIM = timedelta(seconds=2 * transport.SEND_SECONDS)


def due_messages() -> list[int]:
    """The first of each route, if its time has come. So a closing never overtakes its opening."""
    firsts = waiting_messages().values("route").annotate(first=Min("id")).values("first")
    due = Message.objects.filter(id__in=firsts, next_try_at__lte=timezone.now())
    return list(due.values_list("id", flat=True))


def send_message(id: int) -> None:
    if not (message := _claim(id)):
        return
    error = deliver(message.route, message)
    with trail.writing():
        claimed = waiting_messages().filter(id=id, tries=message.tries)
        if error:
            claimed.update(
                error=error, next_try_at=trail.now() + timing.before_retry(message.tries)
            )
        else:
            claimed.update(state=Message.State.SENT)
        note_outcome(message.route, error)


@trail.writing()
def _claim(id: int) -> Message | None:
    free = waiting_messages().filter(id=id, next_try_at__lte=trail.now())
    if not free.update(next_try_at=trail.now() + CLAIM, tries=F("tries") + 1, error=""):
        return None
    return Message.objects.select_related("route").get(id=id)


def deliver(route: Route, message: Message) -> str:
    """Why it failed, or nothing."""
    try:
        return transport.send(unseal(route.sealed_url), message)
    except InvalidToken:
        return "The server's secret key has changed, so the URL cannot be read. Give it again."
    except Invalid as refusal:
        return str(refusal)


def note_outcome(route: Route, error: str) -> None:
    """The trail has when a route starts and stops failing, not every try."""
    same = Route.objects.filter(pk=route.pk, sealed_url=route.sealed_url)
    if error and same.filter(error="").update(failing_since=trail.now()):
        summary = f"The alert route {route} cannot deliver"
        trail.record(RouteEvent.FAILED, summary, actor=trail.SYSTEM, reason=error)
    elif not error and same.exclude(error="").update(failing_since=None):
        trail.record(RouteEvent.RECOVERED, f"The alert route {route} delivers", actor=trail.SYSTEM)
    same.update(error=error, sent_at=F("sent_at") if error else trail.now())


@trail.writing()
def prune() -> None:
    now = trail.now()
    overdue = waiting_messages().filter(created_at__lte=now - timing.GIVE_UP_AFTER)
    for route, count in list(overdue.values_list("route").annotate(Count("id"))):
        summary = f"The alert route {route} gave up on {count:,} of its messages after a day"
        trail.record(RouteEvent.DROPPED, summary, actor=trail.SYSTEM)
    # What still stands was never heard of, so it is news again.
    unheard = overdue.exclude(severity="").values("incident")
    Alert.objects.filter(is_open=True, incident__in=unheard).update(
        told="", incident="", ready_at=now
    )
    overdue.update(state=Message.State.DROPPED)
    Message.objects.filter(created_at__lte=now - timing.KEPT_FOR).delete()
    settled = Alert.objects.filter(is_open=False, told="")
    settled.filter(changed_at__lte=now - timing.FLAPS_FORGOTTEN_AFTER).delete()

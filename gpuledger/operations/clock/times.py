"""What a step of the clock does to each stored time. A test checks that none is left out.

Timers move with the clock, so each has as long to run as it had. History keeps its dates, with two
exceptions: nothing live may start in the future, and times that a wrong clock recorded are
corrected when that clock is corrected.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import Any, NamedTuple, TypedDict

from axes.models import AccessAttempt
from django.contrib.sessions.models import Session
from django.db.models import F, Max, Model, OuterRef, Q, QuerySet, Subquery
from django.db.models.functions import Coalesce, Greatest

from accounts.models import SentForm, SignInLink, Token
from audit import trail
from audit.kinds import Touches
from gpuledger.integrations.alerts.models import Alert, Message, Route
from gpuledger.integrations.mail.models import Notice, Subscription
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.operations.models import ClockStep
from gpuledger.usage.models import Census, FormerCard, FormerShare, Level, Price, Progress, Watch
from gpuledger_common import bulk, ledger_time
from inventory.models import Agent, Gpu, Node, Telemetry
from inventory.models.telemetry import FINE
from scheduling.bookings import review as bookings
from scheduling.models import (
    Allocation,
    EarlySighting,
    Evidence,
    Finding,
    Job,
    Occupation,
    StopWarning,
    Tenure,
)
from scheduling.models.acting import Removal, SchedulerAction
from scheduling.models.bookings import Booking
from scheduling.models.handover import Handover
from scheduling.models.policy import Policy

Rows = QuerySet[Any, Any]
_OF_A_TIMED_JOB = Q(job__in=Job.objects.filter(ended_at=None, time_limit__isnull=False))


class Timers(NamedTuple):
    model: type[Model]
    columns: tuple[str, ...]
    running: Q = Q()


class History(NamedTuple):
    model: type[Model]
    columns: tuple[str, ...]
    is_open: Q = Q(ended_at=None)
    order: str = "pk"  # grows with each new row
    timers: tuple[str, ...] = ()  # they move while the row is open, and are history once it closes

    @property
    def rows(self) -> Rows:
        return self.model._default_manager.all()


TIMERS = (
    Timers(Node, ("fresh_until", "observed_at", "maintenance_until")),
    Timers(Agent, ("read_at", "renewed_at", "readmitted_until", "hurried_at", "missed_at")),
    Timers(Agent, ("next_poll_at",), Q(revoked_at=None)),
    Timers(Gpu, ("xid_recorded_at", "contested_at")),
    Timers(Telemetry, ("taken_at",)),
    Timers(Job, ("start_by", "renew_by", "ends_by"), Q(ended_at=None)),
    Timers(StopWarning, ("issued_at", "stop_at")),
    # A booking's own period is an appointment, so it keeps its dates.
    Timers(Booking, ("warn_at", "lapses_at"), Q(ended_at=None)),
    Timers(Policy, ("scored_at",)),
    Timers(Allocation, ("review_at",)),
    Timers(Allocation, ("timed_from",), Q(ended_at=None) | _OF_A_TIMED_JOB),
    Timers(Evidence, ("taken_at",), Q(allocation__ended_at=None)),
    Timers(EarlySighting, ("at",)),
    Timers(Finding, ("quiet_since",), Q(closed_at=None)),
    Timers(Mirror, ("edited_at", "synced_at", "reread_at", "nodes_fresh_until")),
    Timers(SchedulerAction, ("next_try_at", "claimed_until")),
    Timers(Removal, ("held_since", "look_at")),
    Timers(Handover, ("sent_at", "place_by", "due_at"), Q(is_open=True)),
    Timers(Alert, ("changed_at", "ready_at")),
    Timers(Route, ("head_due_at",)),
    Timers(Message, ("created_at", "next_try_at"), Q(state=Message.State.WAITING)),
    Timers(Census, ("taken_at",)),
    Timers(Price, ("entered_at",)),
    Timers(Token, ("expires_at",), Q(revoked_at=None)),
    Timers(SignInLink, ("expires_at",)),
    Timers(Subscription, ("next_try_at", "sent_at")),
    Timers(Notice, ("created_at",)),
    Timers(SentForm, ("sent_at",)),
    Timers(Session, ("expire_date",)),
    Timers(AccessAttempt, ("attempt_time",)),
    Timers(ClockStep, ("noticed_at",)),
)
HISTORY = (
    History(
        Allocation,
        ("started_at", "noticed_at", "seen_at", "ended_at"),
        order="number",
        timers=("gone_since", "stopping_since", "verdict_since", "verified_until"),
    ),
    History(Tenure, ("since", "until"), Q(allocation__ended_at=None)),
    History(Job, ("submitted_at", "requeued_at", "ended_at"), order="number"),
    History(Finding, ("opened_at", "acknowledged_at", "closed_at"), Q(closed_at=None)),
    History(SchedulerAction, ("created_at", "finished_at"), Q(finished_at=None)),
    History(Occupation, ("started_at", "ended_at")),
    History(Watch, ("started_at", "lapsed_at", "ended_at")),
    History(Level, ("queued_since", "started_at", "ended_at")),
    History(FormerShare, ("until",), Q(pk__in=[])),
    History(FormerCard, ("until",), Q(pk__in=[])),
    History(Route, ("created_at",), Q(), order=""),  # a route ignores older findings
    History(Node, ("created_at",), Q(), order=""),  # a report on capacity starts at the first
)


class _Noted(TypedDict):
    """The state of one table at a step."""

    last: int  # the highest value in the table's `order` column
    open: list[Any]  # the keys of open rows
    unset: dict[str, list[Any]]  # by column, the keys of open rows where it is null
    ahead: dict[str, list[tuple[Any, str]]]  # by column, keys and values that lay in the future


class Notes(TypedDict):
    tables: dict[str, _Noted]
    settled: int | None


def take_notes(step: ClockStep) -> Notes:
    """Records what `undo` needs. Call it before `move`."""
    _split_timers_from_history(step.left_at)
    tables = {each.model._meta.label: _note(each, step.landed_at) for each in HISTORY}
    return Notes(tables=tables, settled=Progress.objects.values_list("settled", flat=True).first())


def move(step: ClockStep) -> None:
    now = step.landed_at
    for model, columns, running in TIMERS:
        _shift(model._default_manager.filter(running), columns, step.length)
    for table in HISTORY:
        _shift(table.rows.filter(table.is_open), table.timers, step.length)
        for column in table.columns:
            table.rows.filter(table.is_open, **{f"{column}__gt": now}).update(**{column: now})
    timed = Job.objects.filter(Q(in_queue=True) | Q(ended_at=None, ends_by__isnull=False))
    trail.touch(Touches.JOB, timed.values_list("pk", flat=True))
    stopping = Allocation.objects.filter(ended_at=None, stopping_since__isnull=False)
    trail.touch(Touches.ALLOCATION, stopping.values_list("pk", flat=True))
    _shift_idle_times(step.seconds)
    _restart_work_under_way(now)
    Progress.objects.filter(as_of__gt=now).update(as_of=now)
    Progress.objects.filter(settled__gt=now.timestamp()).update(settled=FINE.span_of(now))
    bookings.after_clock_step(now, step.length)


def undo(wrong: ClockStep, step: ClockStep) -> None:
    """Redates what happened between the two steps, and nothing earlier. Call it before `move`."""
    _split_timers_from_history(step.left_at)
    notes: Any = wrong.notes
    for table in HISTORY:
        if noted := notes["tables"].get(table.model._meta.label):
            _undo_in(table, noted, wrong, step)
    _rejoin_tenures(after=notes["tables"][Tenure._meta.label]["last"])
    settled = notes["settled"] or FINE.span_of(wrong.left_at)
    Progress.objects.update(settled=settled, event=0)  # the running totals are worked out again


def _note(table: History, now: datetime) -> _Noted:
    rows = list(table.rows.filter(table.is_open).values("pk", *table.columns))
    return _Noted(
        last=(table.order and table.rows.aggregate(last=Max(table.order))["last"]) or 0,
        open=[row["pk"] for row in rows],
        unset={name: [row["pk"] for row in rows if not row[name]] for name in table.columns},
        ahead={
            name: [(row["pk"], row[name].isoformat()) for row in rows if (row[name] or now) > now]
            for name in table.columns
        },
    )


def _undo_in(table: History, noted: _Noted, wrong: ClockStep, step: ClockStep) -> None:
    def new_or_among(keys: list[Any]) -> Iterator[Rows]:
        if table.order:
            yield table.rows.filter(**{f"{table.order}__gt": noted["last"]})
        yield from (table.rows.filter(pk__in=chunk) for chunk in bulk.chunks(keys))

    # The steps may differ a little, and yet nothing may land before the first or after the second.
    earliest = min(wrong.left_at, step.landed_at) - step.length
    for column in table.columns:
        for rows in new_or_among(noted["unset"].get(column, [])):
            # A time before the wrong clock's range came from another scheduler's clock.
            misdated = rows.filter(**{f"{column}__gte": min(wrong.landed_at, earliest)})
            misdated.filter(**{f"{column}__lt": earliest}).update(**{column: earliest})
            misdated.filter(**{f"{column}__gt": step.left_at}).update(**{column: step.left_at})
            _shift(misdated, (column,), step.length)
        ahead = noted["ahead"].get(column, [])
        restored = [table.model(pk=pk, **{column: datetime.fromisoformat(at)}) for pk, at in ahead]
        bulk.update(restored, [column])
    for rows in new_or_among(noted["open"]):
        _shift(rows.exclude(table.is_open), table.timers, step.length)


def _rejoin_tenures(after: int) -> None:
    """A tenure starts at a copy of an earlier time, which may have been redated differently."""
    earlier = Tenure.objects.filter(allocation=OuterRef("allocation"), pk__lt=OuterRef("pk"))
    start = Allocation.objects.filter(pk=OuterRef("allocation")).values("started_at")
    since = Coalesce(Subquery(earlier.order_by("-pk").values("until")[:1]), Subquery(start))
    Tenure.objects.filter(pk__gt=after).update(since=since)


def _shift(rows: Rows, columns: tuple[str, ...], by: timedelta) -> None:
    for column in columns:
        rows.filter(**{f"{column}__isnull": False}).update(**{column: F(column) + by})


def _split_timers_from_history(now: datetime) -> None:
    """Copies times that serve as both a timer and history, because a step moves only timers."""
    # A job's time limit counts from its first allocation, even if that has ended.
    timed = Allocation.objects.filter(Q(ended_at=None) | _OF_A_TIMED_JOB, timed_from=None)
    timed.update(timed_from=Coalesce("noticed_at", "started_at"))
    # A gap in usage starts from its node's last poll.
    lifetime = ledger_time.evidence_lifetime()
    lapse = Node.objects.filter(pk=OuterRef("node")).values(at=F("observed_at") + lifetime)
    dark = Watch.objects.filter(ended_at=None, node__observed_at__lte=now - lifetime)
    dark.filter(lapsed_at=None).update(lapsed_at=Greatest(Subquery(lapse), "started_at"))


def _shift_idle_times(seconds: float) -> None:
    rows = list(Telemetry.objects.all())
    for row in rows:
        for gpu in row.gpus.values():
            gpu.idle_since = gpu.idle_since and gpu.idle_since + seconds
            gpu.listed_since = gpu.listed_since and gpu.listed_since + seconds
        row.pack()
    bulk.update(rows, ["packed"])


def _restart_work_under_way(now: datetime) -> None:
    """Polls and syncs that began before the step would store times by the old clock."""
    unanswered = Agent.objects.filter(polls_sent__gt=F("poll_applied"))
    unanswered.filter(revoked_at=None).update(next_poll_at=now)
    unanswered.update(poll_applied=F("polls_sent"))
    Mirror.objects.update(lease="", lease_until=None, next_turn_at=now)

"""Keeping hourly sums of readings, which outlive them, and daily reports for charts."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime, time, timedelta

from django.db.models import Min, Q, QuerySet
from django.utils import timezone

from audit import bulk, chain, trail
from audit.models import Event
from audit.snapshots import snapshot
from gpuledger.usage import measuring, report, shares
from gpuledger.usage.measuring import Measure
from gpuledger.usage.models import MeasuredHour, Progress, UsageDay, Watch
from gpuledger.usage.scope import Scope
from gpuledger.usage.shares import Shares
from gpuledger.usage.tally import SPLITS
from inventory.models.telemetry import COARSE, FINE
from scheduling.events import JobEvent
from scheduling.models import Allocation

HOUR = FINE.span
# A step's mean is stored by the first poll after it.
SETTLES_IN = timedelta(minutes=15)


def roll_up() -> None:
    """It reads without the lock, and takes that only to store its few rows."""
    now, before = timezone.now(), _progress()
    first, last = max(before.settled, COARSE.oldest_span(now)), FINE.step_of(now)
    _follow_teams(before)
    sizes = shares.load()
    for start in range(first, last, COARSE.span):
        end = min(start + COARSE.span, last)
        scope = Scope(_moment(start), _moment(end))
        with snapshot():
            rows = _hourly(measuring.from_readings(scope, sizes), until=last)
        with trail.writing():
            MeasuredHour.objects.filter(start__gte=start, start__lt=end).delete()
            bulk.insert(rows)
    _store_days(before, now)


def _progress() -> Progress:
    if found := Progress.objects.first():
        return found
    first_poll = Watch.objects.aggregate(at=Min("started_at"))["at"] or timezone.now()
    return Progress(pk=1, settled=FINE.span_of(first_poll))


def _hourly(measures: Iterable[Measure], *, until: int) -> list[MeasuredHour]:
    """Each measure lies within one hour."""
    sums: dict[tuple[int, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for each in measures:
        both = sums[int(each.start) // HOUR * HOUR, each.team, each.model]
        both[0] += each.measured
        both[1] += each.used
    return [
        MeasuredHour(None, start, min(start + HOUR, until), team, model, measured, used)
        for (start, team, model), (measured, used) in sums.items()
    ]


def _follow_teams(before: Progress) -> None:
    """A job that changes team takes its settled hours along, as far as its readings are kept."""
    with snapshot():
        head = chain.head().number
        changes = _team_changes(before.moved_through).order_by("-number")
        former = {job: json.loads(was)["team"] for job, was in changes.values_list("job", "before")}
        rows = _hourly(_moves(former, before.settled), until=before.settled)
    with trail.writing():
        current = _progress()
        if current.moved_through == before.moved_through:  # or else another run has done it
            bulk.insert(rows)
            current.moved_through = head
            current.save()


def _team_changes(after: int) -> QuerySet[Event]:
    return Event.objects.filter(number__gt=after, kind=JobEvent.TEAM_CHANGED)


def _moves(former: Mapping[str, str], until: int) -> Iterator[Measure]:
    """Takes each job's former team, and gives pairs that cancel there and count in its new one."""
    sizes, last = shares.load() if former else Shares(), _moment(until)
    for held in bulk.among(Allocation.objects.select_related("job"), "job", former):
        end, gpus = min(held.ended_at or last, last), frozenset(held.uuids)
        scope, was = Scope(held.started_at, end, held.node_id, gpus), former[held.job_id]
        for each in measuring.from_readings(scope, sizes) if gpus else ():
            if each.team == held.job.team:
                yield each
                yield each._replace(team=was, measured=-each.measured, used=-each.used)


def _store_days(before: Progress, now: datetime) -> None:
    with snapshot():
        head = chain.head().number
        # Past days change too: another scheduler's allocation may have begun long before we
        # heard of it, and a job may have changed team.
        changed = Q(number__gt=before.event) | Q(job__in=_team_changes(before.event).values("job"))
        since = Allocation.objects.filter(changed).aggregate(at=Min("started_at"))["at"]
        day = min(_moment(before.settled), since or now).date()
        rows = report.usage(Scope(datetime.combine(day, time(), UTC), now), by=SPLITS)
    with trail.writing():
        current = _progress()
        if current.as_of == before.as_of:  # or else another run has overtaken this one
            UsageDay.objects.filter(day__gte=day).delete()
            bulk.insert([UsageDay(**row._asdict()) for row in rows])
            current.settled = max(before.settled, FINE.span_of(now - SETTLES_IN))
            current.event, current.as_of = head, now
            current.save()


def _moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)

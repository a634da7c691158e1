"""The roll-up: hourly sums that are kept after the readings are gone, and daily reports."""

from collections import defaultdict
from collections.abc import Iterable, Set
from datetime import UTC, datetime, time, timedelta
from math import ceil

from django.db.models import Min, Q

from audit import chain, trail
from gpuledger.usage import card_fractions, measuring, report
from gpuledger.usage.measuring import Measure
from gpuledger.usage.models import FormerShare, MeasuredHour, Progress, Recount, UsageDay, Watch
from gpuledger.usage.scope import Scope
from gpuledger.usage.tally import SPLITS
from gpuledger_common import ledger_time
from gpuledger_common.transactions import consistent_read
from inventory.models.telemetry import COARSE, FINE
from scheduling.models import Allocation, Tenure

HOUR = FINE.span
# A step's mean is stored by the first poll after it.
SETTLES_IN = timedelta(minutes=15)


def roll_up() -> None:
    """Reads without the write lock, and takes the lock only to store the results."""
    now, before = ledger_time.now(), _progress()
    first, last = max(before.settled, COARSE.oldest_span(now)), FINE.step_of(now)
    _recount(range(COARSE.oldest_span(now), before.settled))
    for start in range(first, last, COARSE.span):
        end = min(start + COARSE.span, last)
        rows = _measure(start, end)
        with trail.write_transaction():
            MeasuredHour.objects.filter(start__gte=start, start__lt=end).delete()
            MeasuredHour.objects.bulk_create(rows)
    _store_days(before, now)


@consistent_read()
def _measure(start: int, end: int) -> list[MeasuredHour]:
    scope = Scope(_moment(start), _moment(end))
    measures = measuring.from_readings(scope, card_fractions.load(scope.start))
    return _hourly(measures, _cuts(scope), until=end)


def _recount(with_readings: range) -> None:
    """Works out the requested hours again, only for the teams that were named.

    Other teams keep their sums, which may have come from finer readings than are still stored.
    """
    for start in set(Recount.objects.values_list("start", flat=True)):
        asked = Recount.objects.filter(start=start)
        rows = _measure(start, start + HOUR) if start in with_readings else None
        with trail.write_transaction():
            teams = set(asked.values_list("team", flat=True))
            if rows is not None:
                hour = MeasuredHour.objects.filter(start__gte=start, start__lt=start + HOUR)
                hour.filter(team__in=teams).delete()
                MeasuredHour.objects.bulk_create([row for row in rows if row.team in teams])
            asked.delete()


def _progress() -> Progress:
    if found := Progress.objects.first():
        return found
    first_poll = Watch.objects.aggregate(at=Min("started_at"))["at"] or ledger_time.now()
    return Progress(pk=1, settled=FINE.span_of(first_poll))


def _cuts(scope: Scope) -> set[float]:
    """The times at which an allocation's team or a GPU's fraction changed."""
    within = Q(until__range=(scope.start, scope.end))
    ends = (model.objects.filter(within) for model in (Tenure, FormerShare))
    return {at.timestamp() for rows in ends for at in rows.values_list("until", flat=True)}


def _hourly(measures: Iterable[Measure], cuts: Set[float], *, until: int) -> list[MeasuredHour]:
    """Sums the measures by hour. A sum is split at any cut that one of its measures touches."""
    sums: dict[tuple[int, int, str, str], list[float]] = defaultdict(lambda: [0.0, 0.0])
    for each in measures:
        hour = int(each.start) // HOUR * HOUR
        start = int(each.start) if each.start in cuts else hour
        end = ceil(each.end) if each.end in cuts else min(hour + HOUR, until)
        both = sums[start, end, each.team, each.model]
        both[0] += each.measured
        both[1] += each.used
    return [
        MeasuredHour(None, start, end, team, model, measured, used)
        for (start, end, team, model), (measured, used) in sums.items()
    ]


def _store_days(before: Progress, now: datetime) -> None:
    with consistent_read():
        head = chain.head().number
        # Past days change too: another scheduler's allocation may have begun long before we
        # heard of it.
        new = Allocation.objects.filter(number__gt=before.event)
        since = new.aggregate(at=Min("started_at"))["at"]
        day = min(_moment(before.settled), since or now).date()
        rows = report.usage(Scope(datetime.combine(day, time(), UTC), now), by=SPLITS)
    with trail.write_transaction():
        current = _progress()
        if current.as_of == before.as_of:  # or else another run has overtaken this one
            UsageDay.objects.filter(day__gte=day).delete()
            UsageDay.objects.bulk_create([UsageDay(**row._asdict()) for row in rows])
            current.settled = max(before.settled, FINE.span_of(now - SETTLES_IN))
            current.event, current.as_of = head, now
            current.save()


def _moment(unix_time: float) -> datetime:
    return datetime.fromtimestamp(unix_time, UTC)

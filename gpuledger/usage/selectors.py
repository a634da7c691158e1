"""Usage for charts."""

from datetime import UTC, date, datetime, time, timedelta
from typing import NamedTuple

from gpuledger.usage import report
from gpuledger.usage.models import Progress, UsageDay
from gpuledger.usage.scope import Scope
from gpuledger.usage.tally import SPLITS, Usage
from gpuledger_common import ledger_time
from gpuledger_common.transactions import consistent_read

MAX_AGE = timedelta(minutes=15)


class Daily(NamedTuple):
    rows: list[Usage]
    as_of: datetime


@consistent_read()
def daily_usage(first: date, until: date) -> Daily:
    """A row for each team, model and day in UTC, from `first` to the day before `until`.

    It reads the roll-up, and works out from allocations whatever that is behind on.
    """
    now = ledger_time.now()
    as_of = Progress.objects.values_list("as_of", flat=True).first()
    if as_of and now - as_of < MAX_AGE:
        return Daily(_stored(first, until), as_of)
    behind = min(until, max(first, as_of.date())) if as_of else first
    start, end = (datetime.combine(day, time(), UTC) for day in (behind, until))
    rows = [*_stored(first, behind), *report.usage(Scope(start, min(end, now)), by=SPLITS)]
    return Daily(sorted(rows), now)


def _stored(first: date, until: date) -> list[Usage]:
    rows = UsageDay.objects.filter(day__gte=first, day__lt=until).values_list(*Usage._fields)
    return sorted(map(Usage._make, rows))

"""Adding GPU time up by team, and by model and day if asked."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from enum import IntEnum
from typing import NamedTuple

from gpuledger.usage.scope import Scope

SPLITS = ("model", "day")
NO_TEAM = ""
_QUARTER = 900  # Seconds. Midnight in every time zone falls on a quarter of an hour.


class Figure(IntEnum):
    HELD = 0
    USED = 1
    MEASURED = 2
    UNOBSERVED = 3
    UNMANAGED = 4


class Usage(NamedTuple):
    """A row of the report. `model` and `day` are None unless the report is split by them."""

    team: str
    model: str | None
    day: date | None
    gpu_hours: float
    used_gpu_hours: float | None  # None means that nothing was measured, which differs from 0.
    measured_gpu_hours: float
    unobserved_gpu_hours: float
    unmanaged_gpu_hours: float


class Tally:
    def __init__(self, scope: Scope, by: Collection[str], zone: tzinfo) -> None:
        self._first, self._last = scope.start.timestamp(), scope.end.timestamp()
        self._by_model, self._by_day, self._zone = "model" in by, "day" in by, zone
        self._days: dict[float, tuple[date, float]] = {}
        self._seconds: dict[tuple[str, str | None, date | None], list[float]]
        self._seconds = defaultdict(lambda: [0.0] * len(Figure))

    def add(
        self, figure: Figure, team: str, model: str, start: float, end: float, gpus: float
    ) -> None:
        """Counts this many GPUs for the part of the period that is in the scope's range."""
        start, end = max(start, self._first), min(end, self._last)
        while start < end:
            day, until = self._day(start) if self._by_day else (None, end)
            key = (team, model if self._by_model else None, day)
            self._seconds[key][figure] += (min(until, end) - start) * gpus
            start = until

    def _day(self, at: float) -> tuple[date, float]:
        """The local day that contains this Unix time, and the time at which that day ends."""
        if (quarter := at // _QUARTER) not in self._days:
            day = datetime.fromtimestamp(at, self._zone).date()
            midnight = datetime.combine(day + timedelta(days=1), time(), self._zone).timestamp()
            self._days[quarter] = day, max(midnight, (quarter + 1) * _QUARTER)
        return self._days[quarter]

    def rows(self) -> Iterator[Usage]:
        for key, seconds in sorted(self._seconds.items()):
            held, used, measured, *rest = (max(0.0, round(each / 3600, 9)) for each in seconds)
            if held or any(rest):
                yield Usage(*key, held, used if measured else None, measured, *rest)

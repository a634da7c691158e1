"""GPU-hours added up by team, model or day."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpuledger.usage.tally import Usage


class Total(NamedTuple):
    key: Any
    held: float
    used: float
    measured: float  # the held hours that have readings
    unmanaged: float

    @property
    def percent_used(self) -> int | None:
        """A share of the measured hours only, since an hour with no readings may not be idle."""
        return round(100 * self.used / self.measured) if self.measured else None

    @property
    def idle(self) -> float:
        return max(0.0, self.measured - self.used)

    @property
    def unmeasured(self) -> float:
        return max(0.0, self.held - self.measured)


def total(rows: Sequence[Usage], key: Any = None) -> Total:
    return Total(
        key,
        held=sum(row.gpu_hours for row in rows),
        used=sum(row.used_gpu_hours or 0 for row in rows),
        measured=sum(row.measured_gpu_hours for row in rows),
        unmanaged=sum(row.unmanaged_gpu_hours for row in rows),
    )


def totals_by(column: str, rows: Iterable[Usage]) -> list[Total]:
    """The total with the most held hours comes first."""
    groups = defaultdict(list)
    for row in rows:
        groups[getattr(row, column)].append(row)
    totals = (total(members, key) for key, members in groups.items())
    return sorted((each for each in totals if each.held), key=lambda each: -each.held)

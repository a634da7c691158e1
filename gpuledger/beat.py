import time
from datetime import UTC, datetime

from celery import beat

_ZERO = time.time() - time.monotonic()


def _steady_now() -> datetime:
    return datetime.fromtimestamp(_ZERO + time.monotonic(), UTC)


class Scheduler(beat.Scheduler):
    """Keeps no file: nothing depends on past ticks."""

    def setup_schedule(self) -> None:
        """By a clock that is never stepped, or a step back would hold up every tick."""
        super().setup_schedule()
        for entry in self.schedule.values():
            if entry.schedule is not None:
                entry.schedule.nowfun = _steady_now  # type: ignore[attr-defined]
                entry.last_run_at = _steady_now()

    def adjust(self, n: float, drift: float = 0) -> float:
        """Celery's own wakes 10 ms early and spins until the time, for each task in turn."""
        return n

import time
from datetime import UTC, datetime

from celery import beat

_ZERO = time.time() - time.monotonic()


def _steady_now() -> datetime:
    return datetime.fromtimestamp(_ZERO + time.monotonic(), UTC)


class Scheduler(beat.Scheduler):
    """A beat scheduler that keeps no file, since nothing depends on past ticks."""

    def setup_schedule(self) -> None:
        """Uses a monotonic clock, since putting the real clock back would hold up every tick."""
        super().setup_schedule()
        for entry in self.schedule.values():
            if entry.schedule is not None:
                entry.schedule.nowfun = _steady_now  # type: ignore[attr-defined]
                entry.last_run_at = _steady_now()

    def adjust(self, n: float, drift: float = 0) -> float:
        """Removes Celery's drift, which wakes 10 ms early and then spins, for every task."""
        return n

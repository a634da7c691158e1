"""The base class of every task. It drops outdated work, so that a late worker catches up."""

import threading
from collections import defaultdict
from datetime import UTC, datetime
from typing import Any

import celery

_running: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)


class Task(celery.Task):  # type: ignore[type-arg]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Drops an expired message, since a newer message for the same work always follows."""
        if not (expires := self.request.expires):
            return self.run(*args, **kwargs)
        # Celery checks only on receipt, before the wait for a thread.
        if datetime.fromisoformat(str(expires)) <= datetime.now(UTC):
            return None
        # Runs of one periodic task must not overlap, or a slow one could take every thread.
        is_tick = any(each["task"] == self.name for each in self.app.conf.beat_schedule.values())
        lock = _running[self.name] if is_tick else threading.Lock()
        if lock.acquire(blocking=False):
            try:
                self._run_through_outages(*args, **kwargs)
            finally:
                lock.release()
        return None

    def _run_through_outages(self, *args: Any, **kwargs: Any) -> None:
        from audit.trail import OUTAGES  # Celery loads this class before Django is set up
        from gpuledger.outages import log_outage

        try:
            self.run(*args, **kwargs)
        except OUTAGES as error:
            log_outage(error)

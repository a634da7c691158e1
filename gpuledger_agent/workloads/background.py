"""Runs work that may block forever in a hung daemon, file system or driver."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable

log = logging.getLogger(__name__)


class Background:
    """Runs at most one thread. Unlike an executor's, it is a daemon and cannot delay an exit."""

    def __init__(self) -> None:
        self._busy = threading.Lock()

    def run(self, work: Callable[[], object], seconds: float, queue_seconds: float = 0) -> None:
        """Starts the work, and waits up to `seconds` for it. The work carries on after that.

        If earlier work is still running after `queue_seconds`, the new work is dropped.
        """
        if self._busy.acquire(timeout=queue_seconds):
            thread = threading.Thread(target=self._run, args=(work,), daemon=True)
            thread.start()
            thread.join(seconds)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            work()
        except Exception:
            log.exception("The node's containers and processes could not be read.")
        finally:
            self._busy.release()

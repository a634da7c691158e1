"""A limit on the processor time of the engine's work in one thread.

The limit never changes an answer. Work that runs out of time raises OutOfTime, and the caller does
the work again where nobody is waiting for it. Whatever was cached by then is kept.
"""

import gc
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, thread_time


class OutOfTime(Exception):
    pass


class _Clock(threading.local):
    ends_at = math.inf  # a reading of `spent`
    # When to read `spent` next, by the wall clock, which is cheaper to read and never runs slower.
    check_at = math.inf
    exempt = 0.0
    collecting_since = 0.0


_clock = _Clock()


def spent() -> float:
    """This thread's processor time in seconds, less the time that was exempted."""
    return thread_time() - _clock.exempt


@contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    _clock.ends_at, _clock.check_at = spent() + seconds, perf_counter() + seconds
    try:
        yield
    finally:
        _clock.check_at = math.inf


def check() -> None:
    """Raises OutOfTime if the limit has passed.

    Every loop that a job can make long calls this, at a point where no cache is half updated.
    """
    if perf_counter() > _clock.check_at:
        if (left := _clock.ends_at - spent()) <= 0:
            raise OutOfTime
        _clock.check_at = perf_counter() + left


def exempt(since: float) -> None:
    """Charges no job for the time since an earlier reading of `spent`, as all jobs gain by it."""
    _clock.exempt += spent() - since


def _exempt_garbage_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "start":
        _clock.collecting_since = spent()
    else:
        exempt(_clock.collecting_since)


gc.callbacks.append(_exempt_garbage_collection)

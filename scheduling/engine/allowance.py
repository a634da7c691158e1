"""A limit on the processor time of the engine's work in one thread.

It never changes an answer. Work that runs out is abandoned, and its caller does it again where
nobody waits for it. What it had cached by then is kept.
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
    ends_at = math.inf  # by `spent`
    check_at = math.inf  # by the wall clock, which is cheaper to read and never runs slower
    exempt = 0.0
    collecting_since = 0.0


_clock = _Clock()


def spent() -> float:
    """This thread's processor time in seconds, less what no job is to blame for."""
    return thread_time() - _clock.exempt


@contextmanager
def limited_to(seconds: float) -> Iterator[None]:
    _clock.ends_at, _clock.check_at = spent() + seconds, perf_counter() + seconds
    try:
        yield
    finally:
        _clock.check_at = math.inf


def check() -> None:
    """Each loop that a job can make long calls this, at a point where no cache is half changed."""
    if perf_counter() > _clock.check_at:
        if (left := _clock.ends_at - spent()) <= 0:
            raise OutOfTime
        _clock.check_at = perf_counter() + left


def exempt(since: float) -> None:
    """The time since that reading of `spent` went on work that serves every job."""
    _clock.exempt += spent() - since


def _exempt_garbage_collection(phase: str, details: dict[str, int]) -> None:
    if phase == "start":
        _clock.collecting_since = spent()
    else:
        exempt(_clock.collecting_since)


gc.callbacks.append(_exempt_garbage_collection)

"""The time by which the ledger dates and expires things. Call `now()` in place of Django's.

It is the real time, except while the demo replays a past week through the real services.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from django.conf import settings
from django.utils import timezone


@dataclass
class Replay:
    """A simulated time. It stands still until its owner changes `now`."""

    now: datetime
    evidence_lifetime: timedelta


_replay: Replay | None = None


def now() -> datetime:
    return _replay.now if _replay else timezone.now()


def evidence_lifetime() -> timedelta:
    """How long what a poll showed counts as true."""
    return _replay.evidence_lifetime if _replay else timedelta(seconds=settings.EVIDENCE_SECONDS)


def is_replaying() -> bool:
    return _replay is not None


@contextmanager
def replaying(replay: Replay) -> Iterator[None]:
    """Makes every thread of this process use the simulated time."""
    global _replay
    before, _replay = _replay, replay
    try:
        yield
    finally:
        _replay = before

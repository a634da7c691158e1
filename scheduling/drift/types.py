from datetime import datetime
from enum import StrEnum

from msgspec import Struct


class Verdict(StrEnum):
    VERIFIED = "verified"
    DRIFT = "drift"
    UNVERIFIED = "unverified"


class Severity(StrEnum):
    """Worst first."""

    CRITICAL = "critical"
    WARNING = "warning"


class Reading(Struct, frozen=True):
    """What one source saw of a task or, with no task, of the whole allocation."""

    source: str
    task: str
    seen: frozenset[str]
    taken_at: datetime
    error: str = ""  # then `seen` may be short of the truth


class Judgement(Struct, frozen=True):
    verdict: Verdict
    basis: str = ""
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    verified_until: datetime | None = None


class Problem(Struct, frozen=True):
    """What an open finding should say."""

    key: str
    kind: str
    severity: Severity
    node: str
    summary: str
    next_step: str
    allocation: str | None = None
    gpus: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()

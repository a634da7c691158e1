"""Storing an allocation's evidence and verdict."""

from collections.abc import Sequence
from datetime import datetime

from audit import trail
from gpuledger_common import bulk
from scheduling.drift.types import Judgement, Reading, Verdict
from scheduling.events import AllocationEvent
from scheduling.models import Allocation, Evidence

VERDICT_FIELDS = (
    *("verdict", "basis", "verified_until", "rests_on_polls", "ever_verified", "ever_drifted"),
    *("verdict_since", "seconds_verified", "seconds_drifting"),
)


def keep(allocation: Allocation, rows: Sequence[Evidence], readings: Sequence[Reading]) -> None:
    """Makes its stored evidence, which is `rows` now, these readings."""
    stored = {row.reading: row.pk for row in rows}
    if dropped := [pk for reading, pk in stored.items() if reading not in readings]:
        Evidence.objects.filter(pk__in=dropped).delete()
    bulk.insert([Evidence.of(allocation, each) for each in readings if each not in stored])


def note_expiry(allocation: Allocation) -> None:
    """Puts the gap in the trail, if its evidence ran out before anyone came to look."""
    if allocation.current_verdict[0] != allocation.verdict:
        set_verdict(allocation, Judgement(Verdict.UNVERIFIED), trail.SYSTEM)
        bulk.update([allocation], VERDICT_FIELDS)


def set_verdict(allocation: Allocation, judgement: Judgement, actor: str) -> None:
    """The caller saves VERDICT_FIELDS."""
    before = {"verdict": allocation.verdict, "basis": allocation.basis}
    after = {"verdict": judgement.verdict.value, "basis": judgement.basis}
    if before != after:
        # Evidence runs out at its own time, which may be before we came to look.
        since = min(allocation.evidence_runs_out_at or trail.now(), trail.now())
        since = max(since, allocation.verdict_since or since)
        trail.record(
            AllocationEvent.VERDICT,
            f"The verdict on {allocation.job.name} is {judgement.verdict}",
            actor=actor,
            gpus=allocation.uuids,
            before=before,
            after={**after, "since": since},
            **allocation.subjects,
        )
        _close_span(allocation, since)
    allocation.verdict, allocation.basis = judgement.verdict.value, judgement.basis
    allocation.verified_until = judgement.verified_until
    allocation.rests_on_polls = judgement.rests_on_polls
    allocation.ever_verified |= judgement.verdict == Verdict.VERIFIED
    allocation.ever_drifted |= judgement.verdict == Verdict.DRIFT


def _close_span(allocation: Allocation, at: datetime) -> None:
    seconds = allocation.seconds_by_verdict(at)
    allocation.seconds_verified = seconds[Verdict.VERIFIED]
    allocation.seconds_drifting = seconds[Verdict.DRIFT]
    allocation.verdict_since = at

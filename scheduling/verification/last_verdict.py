"""The verdict with which an allocation ends.

One that was verified until its work left ends as verified. Otherwise its last verdict would depend
on whether a poll came just as the work exited.
"""

import json
from collections.abc import Sequence
from datetime import datetime, timedelta

from django.conf import settings

from audit import trail
from audit.models import Event
from scheduling.events import AllocationEvent
from scheduling.models import Allocation
from scheduling.verification import verdicts
from scheduling.verification.rules import sightings
from scheduling.verification.rules.types import USE, Judgement, Reading, Verdict


@trail.requires_write
def restore(allocation: Allocation) -> None:
    lapsed_at = allocation.verdict_since
    if not (lapsed_at and allocation.ever_verified and allocation.verdict == Verdict.UNVERIFIED):
        return
    readings = [row.reading for row in allocation.evidence.order_by("pk")]
    left_by = lapsed_at + 2 * timedelta(seconds=settings.POLL_SECONDS)
    by_access = sightings.before_leaving(allocation.allocated, readings, left_by)
    if last := by_access or _by_use(allocation, readings, left_by):
        verdicts.set_verdict(allocation, last, trail.SYSTEM)
        allocation.save(update_fields=verdicts.VERDICT_FIELDS)


def _by_use(
    allocation: Allocation, readings: Sequence[Reading], left_by: datetime
) -> Judgement | None:
    """The verdict, if the only doubt is that a host process stopped computing as it ended."""
    left_at = allocation.gone_since or allocation.stopping_since or trail.now()
    has_stopped = any(each.source == USE and not each.seen for each in readings)
    if left_at > left_by or not has_stopped or any(each.error for each in readings):
        return None
    # A reading of use replaces the one before it, so only the trail knows what that one proved.
    changes = Event.objects.filter(allocation=allocation.id, kind=AllocationEvent.VERDICT)
    before = changes.order_by("number").values_list("before", flat=True).last()
    was_verified = before and json.loads(before) == {"verdict": Verdict.VERIFIED, "basis": USE}
    return Judgement(Verdict.VERIFIED, USE) if was_verified else None

"""Counting another scheduler's allocation from its own start, when we hear of it later.

That only adds to the past: it stops short of any time in which someone else held its GPUs.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import Q

from audit import trail
from audit.kinds import EventKind
from gpuledger_common import bulk
from scheduling.models import Allocation, Holding

LONGEST = timedelta(days=5 * 365)  # any older, and its scheduler's clock was not set
SHORTEST = timedelta(seconds=1)


class LateEvent(EventKind):
    BACKDATED = "allocation.backdated"


class Claim(NamedTuple):
    """When its scheduler says that it ran, in Unix time by that scheduler's clock."""

    start: float
    end: float | None = None
    not_before: datetime | None = None  # when we last saw, by our clock, that it had not begun


def backdate(claims: Sequence[tuple[Allocation, Claim]], *, actor: str) -> None:
    """Takes allocations that are yet to be inserted."""
    believed = [(each, claim, at) for each, claim in claims if (at := _believed(each, claim))]
    if not believed:
        return
    others = _others([each for each, _, _ in believed], since=min(at for _, _, at in believed))
    for each, claim, start in believed:
        end = _end(claim, start, each.started_at)
        spans = (span for key in (*each.uuids, each.binding) for span in others[key])
        start = max([start, *(until or end for since, until in spans if since < end)])
        if end - start >= SHORTEST:
            trail.record(
                LateEvent.BACKDATED,
                f"Job {each.job.name} has held its GPUs since {start:%Y-%m-%d %H:%M:%S} UTC, "
                f"says {each.job.scheduler}",
                actor=actor,
                gpus=each.uuids,
                before={"started_at": each.started_at},
                after={"started_at": start, **({"ended_at": end} if claim.end else {})},
                **each.subjects,
            )
            each.started_at, each.noticed_at = start, each.started_at


def end_as_claimed(claims: Sequence[tuple[Allocation, Claim]]) -> None:
    """For those that were over before we heard of them, and have just been ended."""
    for each, claim in claims:
        if each.noticed_at:
            each.ended_at = _end(claim, each.started_at, each.noticed_at)
    bulk.update([each for each, _ in claims if each.noticed_at], ["ended_at"])


def _believed(allocation: Allocation, claim: Claim) -> datetime | None:
    seen = allocation.started_at
    if not (seen - LONGEST).timestamp() < claim.start < seen.timestamp():
        return None
    start = datetime.fromtimestamp(claim.start, UTC)
    start = max(start, claim.not_before or start)
    return start if seen - start >= SHORTEST else None


def _end(claim: Claim, start: datetime, seen: datetime) -> datetime:
    if claim.end is None or claim.end >= seen.timestamp():
        return seen
    return datetime.fromtimestamp(claim.end, UTC) if claim.end > start.timestamp() else start


def _others(
    allocations: Sequence[Allocation], *, since: datetime
) -> dict[str, list[tuple[datetime, datetime | None]]]:
    """When their GPUs were held, and when they were on record themselves: by UUID and binding."""
    held = Holding.objects.filter(
        Q(allocation__ended_at=None) | Q(allocation__ended_at__gt=since)
    ).values_list("gpu", "allocation__started_at", "allocation__ended_at")
    # A GPU that is not in the inventory has no holdings.
    same = Allocation.objects.exclude(binding="").filter(
        node__in={each.node_id for each in allocations}, ended_at__gt=since
    )
    found = defaultdict(list)
    for key, started_at, ended_at in (
        *bulk.among(held, "gpu", {uuid for each in allocations for uuid in each.uuids}),
        *same.values_list("binding", "started_at", "ended_at"),
    ):
        found[key].append((started_at, ended_at))
    return found

"""Past readings: by five minutes for a day, then by the hour for four weeks."""

import json
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from django.db.models import QuerySet
from django.utils import timezone

from audit import trail
from audit.events import ClockEvent
from audit.models import Event
from gpuledger_common import bulk
from inventory.models import ReadingSpan
from inventory.models.telemetry import COARSE, FINE, Grain, Means

SPANS_AT_ONCE = 200  # so that thinning never holds the lock for long


class Point(NamedTuple):
    node: str
    at: datetime
    means: dict[str, Means]


def store(grain: Grain, points: Iterable[Point]) -> None:
    """Inside writing(). Each point sets the step that its time falls in."""
    by_span: dict[tuple[str, int], list[Point]] = defaultdict(list)
    for point in points:
        if point.means:
            by_span[point.node, grain.span_of(point.at)].append(point)
    near = ReadingSpan.objects.filter(step=grain.step, start__in={start for _, start in by_span})
    found = bulk.among(near, "node", {node for node, _ in by_span})
    stored = {(span.node_id, span.start): span for span in found}
    spans = []
    for (node, start), its_points in by_span.items():
        span = stored.get((node, start)) or ReadingSpan(node_id=node, step=grain.step, start=start)
        span.put((grain.step_of(each.at), each.means) for each in its_points)
        spans.append(span)
    bulk.insert([span for span in spans if span.pk is None])
    bulk.update([span for span in spans if span.pk is not None], ["packed"])


def thin_history() -> None:
    now = timezone.now()
    if not (_aged(FINE, now).exists() or _aged(COARSE, now).exists()):
        return
    with trail.writing():  # which records a step, if there has just been one
        now = trail.now()
    now -= _skipped_lately(now)
    while (aged := _aged(FINE, now)).exists():
        with trail.writing():
            spans = list(aged[:SPANS_AT_ONCE])
            store(COARSE, (Point(each.node_id, each.started_at, each.means()) for each in spans))
            ReadingSpan.objects.filter(pk__in=[each.pk for each in spans]).delete()
    while (aged := _aged(COARSE, now)).exists():
        with trail.writing():
            ReadingSpan.objects.filter(pk__in=aged.values("pk")[:SPANS_AT_ONCE]).delete()


def _skipped_lately(now: datetime) -> timedelta:
    """A step forward may be a mistake, so for a day no readings are dropped on its account."""
    steps = Event.objects.filter(at__gt=now - timedelta(days=1), kind=ClockEvent.STEPPED)
    lengths = (json.loads(after)["seconds"] for after in steps.values_list("after", flat=True))
    return timedelta(seconds=sum(max(0, each) for each in lengths))


def _aged(grain: Grain, now: datetime) -> QuerySet[ReadingSpan]:
    return ReadingSpan.objects.filter(step=grain.step, start__lt=grain.oldest_span(now))

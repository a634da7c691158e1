"""One GPU's readings, now and in the past."""

from datetime import UTC, datetime
from typing import NamedTuple

from django.utils import timezone

from gpuledger_agent import wire
from inventory.models import Gpu, Node, ReadingSpan, Telemetry
from inventory.models.telemetry import COARSE, FINE, Means
from inventory.selectors import homes_of


class Mean(NamedTuple):
    """Of the polls in `seconds` from `at`."""

    at: datetime
    seconds: int
    utilisation: int | None
    memory_used_mib: int | None
    temperature_c: int | None
    power_w: int | None


def latest_reading(gpu: Gpu) -> tuple[datetime, wire.Reading] | None:
    """With its time. None unless the GPU's node is being polled."""
    is_live = gpu.present and gpu.node.current_state == Node.State.READY
    telemetry = Telemetry.objects.filter(node=gpu.node_id).first() if is_live else None
    if telemetry and (reading := telemetry.readings.get(gpu.uuid)):
        return telemetry.taken_at, reading
    return None


def gpu_series(gpu: Gpu, *, since: datetime, until: datetime | None = None) -> list[Mean]:
    """Oldest first, on whichever nodes it was. Times with no poll are left out."""
    first, last = since.timestamp(), (until or timezone.now()).timestamp()
    homes = homes_of(gpu)
    spans = ReadingSpan.objects.filter(
        node__in=homes, start__gt=first - COARSE.span, start__lt=last
    )
    steps: dict[tuple[int, int], Means] = {}
    for span in spans:
        steps |= {(start, span.step): means for start, means in span.series(gpu.uuid).items()}
    for telemetry in Telemetry.objects.filter(node__in=homes):
        if under_way := telemetry.means.get(gpu.uuid):
            steps[FINE.step_of(telemetry.taken_at), FINE.step] = under_way
    return [
        Mean(datetime.fromtimestamp(start, UTC), seconds, *means)
        for (start, seconds), means in sorted(steps.items())
        if first < start + seconds and start < last
    ]

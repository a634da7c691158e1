"""The latest readings of each node, and since when its GPUs have been idle."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from operator import attrgetter
from typing import NamedTuple

from django.conf import settings

from gpuledger_agent import wire
from gpuledger_common import bulk
from inventory.models import Telemetry
from inventory.models.telemetry import FINE, GAUGES, UTILISATION, Gauges, add_to
from inventory.services import history

_gauges = attrgetter(*GAUGES)


class Sample(NamedTuple):
    node: str
    at: datetime
    readings: Sequence[wire.Reading]
    in_use: Mapping[str, bool | None] | None  # None if it is as before


def take_samples(samples: Sequence[Sample], *, max_gap: timedelta) -> set[str]:
    """Inside writing(). Returns the nodes where a GPU that had long been idle no longer is."""
    rows = Telemetry.objects.in_bulk([each.node for each in samples])
    points: list[history.Point] = []
    woke = set()
    for sample in samples:
        row = rows.get(sample.node) or Telemetry(node_id=sample.node, taken_at=sample.at)
        rows[sample.node] = row
        if FINE.step_of(row.taken_at) != FINE.step_of(sample.at):
            points.append(history.Point(row.node_id, row.taken_at, row.means))
            _begin_step(row)
        idle_before = row.idle_since
        _take(row, sample, is_unbroken=sample.at - row.taken_at <= max_gap)
        if _has_woken(idle_before, row.idle_since, sample.at):
            woke.add(sample.node)
    bulk.put(list(rows.values()))
    history.store(FINE, points)
    return woke


def _begin_step(row: Telemetry) -> None:
    row.gpus = {uuid: each for uuid, each in row.gpus.items() if each.is_present}
    for each in row.gpus.values():
        each.sums = []


def _take(row: Telemetry, sample: Sample, *, is_unbroken: bool) -> None:
    if sample.in_use is not None:
        row.gpus = {uuid: Gauges() for uuid in sample.in_use} | row.gpus
        for uuid, each in row.gpus.items():
            each.is_present, each.in_use = uuid in sample.in_use, sample.in_use.get(uuid)
    readings, now = {each.uuid: _gauges(each) for each in sample.readings}, sample.at.timestamp()
    for uuid, each in row.gpus.items():
        each.reading = readings.get(uuid) if each.is_present else None
        if each.reading:
            add_to(each.sums, each.reading)
        is_idle = each.in_use is False or (each.reading and each.reading[UTILISATION] == 0)
        since = each.idle_since if is_unbroken else None
        each.idle_since = since or now if is_idle else None
    row.taken_at = sample.at
    row.pack()


def _has_woken(before: Mapping[str, float], after: Mapping[str, float], at: datetime) -> bool:
    ended = (since for uuid, since in before.items() if after.get(uuid) != since)
    return any(at.timestamp() - since >= settings.IDLE_SECONDS for since in ended)

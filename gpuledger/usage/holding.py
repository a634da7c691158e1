"""Who held each GPU when, with a GPU that had several holders divided among them."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from django.db.models import Q

from gpuledger.usage.scope import Scope
from scheduling.models import Allocation, Holding
from scheduling.models.allocations import read_placement


class Stretch(NamedTuple):
    """In Unix time. `part` is 1 unless others held the GPU as well."""

    uuid: str
    node: str
    team: str
    start: float
    end: float
    part: float = 1.0


def stretches(scope: Scope) -> Iterator[Stretch]:
    return divided(_holds(scope))


def _holds(scope: Scope) -> Iterator[Stretch]:
    """Clipped to the range, in the order that they started."""
    rows = Allocation.objects.filter(Q(ended_at=None) | Q(ended_at__gt=scope.start))
    rows = rows.filter(started_at__lt=scope.end, **({"node": scope.node} if scope.node else {}))
    if scope.gpus:
        rows = rows.filter(id__in=Holding.objects.filter(gpu__in=scope.gpus).values("allocation"))
    columns = ("node", "job__team", "started_at", "ended_at", "placement_json")
    first, last = scope.start.timestamp(), scope.end.timestamp()
    found = rows.order_by("started_at").values_list(*columns).iterator()
    for node, team, started_at, ended_at, placement in found:
        start = max(first, started_at.timestamp())
        end = min(last, ended_at.timestamp()) if ended_at else last
        for uuid in dict.fromkeys(read_placement(placement).uuids):
            if start < end and scope.has(uuid):
                yield Stretch(uuid, node, team, start, end)


def divided(holds: Iterable[Stretch]) -> Iterator[Stretch]:
    """Takes them in order of start, and keeps only each GPU's current holders in memory."""
    current: dict[str, list[Stretch]] = {}
    for hold in holds:
        holders = current.setdefault(hold.uuid, [])
        yield from _advance(holders, hold.start)
        holders.append(hold)
    for holders in current.values():
        yield from _advance(holders, float("inf"))


def _advance(holders: list[Stretch], until: float) -> Iterator[Stretch]:
    """Takes the time before `until` off the holders, which all have the same start."""
    if len(holders) == 1 and holders[0].end <= until:
        yield holders.pop()
    while holders and holders[0].start < until:
        end = min(until, *(each.end for each in holders))
        yield from (each._replace(end=end, part=1 / len(holders)) for each in holders)
        holders[:] = [each._replace(start=end) for each in holders if each.end > end]

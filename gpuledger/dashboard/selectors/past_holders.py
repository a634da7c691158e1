"""Who had a GPU at some time."""

from datetime import datetime
from typing import NamedTuple

from audit.models import Event
from gpuledger.usage import cards
from inventory.events import GpuEvent
from inventory.models import Gpu
from scheduling.lifecycle.tenures import During, Held
from scheduling.models import Allocation, Holding, Occupation
from scheduling.selectors import allocations_to_show, verdicts_at


class Holder(NamedTuple):
    """`held` and `verdict` are as they were at the time asked about."""

    uuid: str
    allocation: Allocation
    held: Held
    verdict: tuple[str, str]


class Occupied(NamedTuple):
    at: datetime
    summary: str


class Answer(NamedTuple):
    gpu: Gpu
    at: datetime
    holders: list[Holder]
    occupations: list[Occupied]


def who_had(gpu: Gpu, at: datetime) -> Answer:
    # Whoever has a slice has a part of its card, and whoever has a card has all of its slices.
    then = During.instant(at)
    family = [gpu.pk, cards.card_at(gpu, at), *cards.slices_of(gpu.pk, then.start, then.end)]
    live = allocations_to_show().filter(then.allocations(), holdings__gpu__in=family).in_bulk()
    held, verdicts = then.held(list(live.values())), verdicts_at(list(live.values()), at)
    pairs = Holding.objects.filter(allocation__in=live, gpu__in=family).order_by("gpu", "pk")
    holders = [
        Holder(uuid, live[id], held[id], verdicts[id])
        for uuid, id in pairs.values_list("gpu", "allocation")
    ]
    occupied = Occupation.objects.filter(gpu__in=family, started_at__lte=at)
    occupations = [_as_it_was(each, at) for each in occupied.exclude(ended_at__lte=at)]
    return Answer(gpu, at, holders, occupations)


def _as_it_was(row: Occupation, at: datetime) -> Occupied:
    """The occupants at that time, from the trail. The row itself names only the last ones."""
    noted = Event.objects.filter(at__range=(row.started_at, at))
    its = noted.filter(kind=GpuEvent.OCCUPIED, node=row.node_id, gpus=row.gpu_id)
    if row.in_trail and (event := its.order_by("number").last()):
        return Occupied(event.at, event.summary)
    return Occupied(row.started_at, row.summary)

"""Who had a GPU at some time."""

from datetime import datetime
from typing import NamedTuple

from django.db.models import Q

from audit.models import Event
from inventory.events import GpuEvent
from inventory.models import Gpu
from scheduling.models import Allocation, Holding, Occupation
from scheduling.selectors import allocations_to_show, verdicts_at
from scheduling.tenures import During, Held


class Holder(NamedTuple):
    """`held` and `verdict` are as they were at that time."""

    uuid: str
    allocation: Allocation
    held: Held
    verdict: tuple[str, str]


class Answer(NamedTuple):
    gpu: Gpu
    at: datetime
    holders: list[Holder]
    occupations: list[Event]


def who_had(gpu: Gpu, at: datetime) -> Answer:
    # Whoever has a slice has a part of its card, and whoever has a card has all of its slices.
    family = Gpu.objects.filter(Q(pk__in=[gpu.pk, gpu.parent]) | Q(parent=gpu.pk))
    then = During.instant(at)
    live = allocations_to_show().filter(then.allocations(), holdings__gpu__in=family).in_bulk()
    held, verdicts = then.held(list(live.values())), verdicts_at(list(live.values()), at)
    pairs = Holding.objects.filter(allocation__in=live, gpu__in=family).order_by("gpu", "pk")
    holders = [
        Holder(uuid, live[id], held[id], verdicts[id])
        for uuid, id in pairs.values_list("gpu", "allocation")
    ]
    occupied = Occupation.objects.filter(gpu__in=family, started_at__lte=at)
    # An occupation's row names only its last occupant.
    noted = Event.objects.filter(kind=GpuEvent.OCCUPIED, at__lte=at).order_by("number")
    events = (
        noted.filter(node=node, gpus=uuid).last()
        for uuid, node in occupied.exclude(ended_at__lte=at).values_list("gpu", "node")
    )
    return Answer(gpu, at, holders, [each for each in events if each])

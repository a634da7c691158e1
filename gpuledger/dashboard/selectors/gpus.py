"""One word for how each GPU stands, worked out by the database so that lists can filter on it."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

from django.db.models import Case, Exists, OuterRef, Q, QuerySet, Value, When

from inventory.models import Gpu, Node
from inventory.selectors import in_state
from scheduling.drift.types import Verdict
from scheduling.models import Holding
from scheduling.selectors import Holder, holders_of


class Status(StrEnum):
    """A GPU has the first of these that applies."""

    ABSENT = "absent"
    SPLIT = "split"  # only its slices are capacity
    DRIFT = "drift"
    FAULTY = "faulty"
    UNKNOWN = "unknown"  # its node is stale
    HELD = "held"
    CORDONED = "cordoned"
    FREE = "free"


class GpuRow(NamedTuple):
    gpu: Gpu
    holder: Holder | None


def is_held() -> Exists:
    return Exists(Holding.objects.filter(gpu=OuterRef("pk"), live=True))


def status() -> Case:
    drifting = Holding.objects.filter(
        live=True, allocation__verdict=Verdict.DRIFT, allocation__ended_at=None
    )
    held_slices = Gpu.objects.filter(is_held(), parent__isnull=False)
    conditions = {
        Status.ABSENT: Q(present=False),
        Status.SPLIT: Q(mig_enabled=True),
        Status.DRIFT: Q(pk__in=drifting.values("gpu")),
        Status.FAULTY: _itself_or_its_card(~Q(fault="")),
        Status.UNKNOWN: _on_nodes(in_state(Node.State.STALE)),
        # A card can be split or made whole while it is held.
        Status.HELD: _itself_or_its_card(Q(is_held())) | Q(pk__in=held_slices.values("parent")),
        Status.CORDONED: _itself_or_its_card(Q(cordoned=True)) | _on_nodes(Q(cordoned=True)),
    }
    cases = (When(condition, then=Value(each.value)) for each, condition in conditions.items())
    return Case(*cases, default=Value(Status.FREE.value))


def _itself_or_its_card(condition: Q) -> Q:
    card = Gpu.objects.filter(condition, pk=OuterRef("parent"))
    return condition | (Q(parent__isnull=False) & Q(Exists(card)))


def _on_nodes(condition: Q) -> Q:
    return Q(node__in=Node.objects.filter(condition))


def with_status(gpus: QuerySet[Gpu], only: str = "") -> QuerySet[Gpu]:
    annotated = gpus.annotate(status=status())
    return annotated.filter(status=only) if only else annotated


def gpu_rows(gpus: Iterable[Gpu]) -> list[GpuRow]:
    listed = list(gpus)
    holders = holders_of(gpu.uuid for gpu in listed)
    return [GpuRow(gpu, holders.get(gpu.uuid)) for gpu in listed]


def slices_under_cards(gpus: Iterable[Gpu]) -> list[Gpu]:
    by_uuid = {gpu.uuid: gpu for gpu in gpus}

    def place(gpu: Gpu) -> tuple[object, ...]:
        card = by_uuid.get(gpu.parent or "", gpu)
        return not card.present, card.index or 0, card.uuid, gpu is not card, gpu.index or 0

    return sorted(by_uuid.values(), key=place)

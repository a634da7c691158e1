"""Which card each slice was a part of."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from django.db.models import Q

from audit import trail
from gpuledger.usage.models import FormerCard
from inventory.models import Gpu

_FIRST, _LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


def on_gpus_changing(*, stored: Mapping[str, Gpu], rows: Sequence[Gpu], **signal: Any) -> None:
    """Saves the old card of each slice that changes card.

    A slice whose card was unknown counts as having always been part of the first card named for it.
    """
    FormerCard.objects.bulk_create(
        [
            FormerCard(uuid=row.uuid, card=old.parent, until=trail.now())
            for row in rows
            if (old := stored.get(row.uuid)) and old.parent and old.parent != row.parent
        ]
    )


def card_at(gpu: Gpu, at: datetime) -> str | None:
    former = FormerCard.objects.filter(uuid=gpu.uuid, until__gt=at).order_by("until", "pk").first()
    return former.card if former else gpu.parent


def slices_of(card: str, start: datetime | None, end: datetime | None) -> set[str]:
    """The UUIDs of the slices that were part of this card at any time in the range."""
    start, end = start or _FIRST, end or _LAST
    present = set(Gpu.objects.filter(parent=card).values_list("uuid", flat=True))
    gone = FormerCard.objects.filter(card=card).values("uuid")
    changes = FormerCard.objects.filter(Q(uuid__in=present) | Q(uuid__in=gone), until__gt=start)
    found, past_the_end = set(), set()
    for each in changes.order_by("until", "pk"):
        if each.card == card and each.uuid not in past_the_end:
            found.add(each.uuid)
        if each.until >= end:
            past_the_end.add(each.uuid)
    return found | (present - past_the_end)

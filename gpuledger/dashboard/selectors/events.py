from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from django.db.models import QuerySet

from audit.models import Event
from gpuledger_agent.uuids import normalise_uuid
from inventory.selectors import containing, with_slices
from scheduling.models import Allocation
from scheduling.selectors import allocations_to_show, live_at, verdicts_at

RECENT = 10
BATCH = 1000
LOOKUPS = {
    "actor": "actor__icontains",
    "node": "node",
    "job": "job",
    "team": "team",
    "allocation": "allocation",
    "subject": "kind__startswith",
}


def matching(filters: Mapping[str, Any]) -> QuerySet[Event]:
    """Newest first. The keys are those of LOOKUPS, `gpu`, `since`, `until`, and `q` for words."""
    wanted = {lookup: filters[name] for name, lookup in LOOKUPS.items() if filters.get(name)}
    events = Event.objects.between(filters.get("since"), filters.get("until"), whole=False)
    events = events.filter(**wanted).order_by("-number")
    if uuid := normalise_uuid(typed := filters.get("gpu") or ""):
        events = events.naming(with_slices(uuid))
    elif typed:
        events = events.filter(gpus__icontains=typed)
    text = filters.get("q")
    return events.filter(containing(text, "summary", "reason", "kind")) if text else events


def recent(**filters: str) -> QuerySet[Event]:
    return matching(filters)[:RECENT]


def in_batches(newest_first: QuerySet[Event]) -> Iterator[list[Event]]:
    """A query for each, so that no cursor stays open while a slow client reads."""
    batch = list(newest_first[:BATCH])
    while batch:
        yield batch
        batch = list(newest_first.filter(number__lt=batch[-1].number)[:BATCH])


def holders_at(uuid: str, at: datetime) -> list[tuple[Allocation, tuple[str, str]]]:
    """Each with its verdict and basis at that time."""
    held = list(live_at(allocations_to_show().filter(holdings__gpu=uuid), at))
    verdicts = verdicts_at(held, at)
    return [(each, verdicts[each.id]) for each in held]

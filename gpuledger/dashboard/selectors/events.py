import re
from collections.abc import Iterator, Mapping
from typing import Any

from django.db.models import QuerySet

from accounts.roles import COMMAND_LINE
from audit.models import Event, Events
from audit.trail import SYSTEM
from gpuledger_agent.uuids import normalise_uuid
from inventory.models import Gpu
from inventory.selectors import containing, with_slices

RECENT = 10
BATCH = 1000
# A whole name finds that actor alone, so that user:al does not take in user:alice.
_WHOLE_ACTOR = re.compile(f"(user|token|agent|mirror):.+|{SYSTEM}|{COMMAND_LINE.name}")
LOOKUPS = {
    "node": "node",
    "job": "job",
    "team": "team",
    "allocation": "allocation",
    "subject": "kind__startswith",
    "kind": "kind",
}


def matching(filters: Mapping[str, Any]) -> QuerySet[Event]:
    """Newest first. The keys are those of `filtered`, `since` and `until`."""
    events = Event.objects.between(filters.get("since"), filters.get("until"), whole=False)
    return filtered(events, filters).order_by("-number")


def filtered(events: Events, filters: Mapping[str, Any]) -> Events:
    """For the page and the API. The keys are those of LOOKUPS, `actor`, `gpu`, and `q`."""
    wanted = {lookup: filters[name] for name, lookup in LOOKUPS.items() if filters.get(name)}
    if actor := filters.get("actor"):
        wanted["actor" if _WHOLE_ACTOR.fullmatch(actor) else "actor__icontains"] = actor
    events = events.filter(**wanted)
    if gpu := (filters.get("gpu") or "").strip():
        events = _about_gpu(events, gpu)
    text = filters.get("q")
    return events.filter(containing(text, "summary", "reason", "kind")) if text else events


def _about_gpu(events: Events, typed: str) -> Events:
    uuid = normalise_uuid(typed)
    if uuid or Gpu.objects.filter(uuid=typed).exists():
        return events.naming(with_slices(uuid or typed))
    return events.filter(gpus__icontains=typed)


def recent(**filters: str) -> QuerySet[Event]:
    return matching(filters)[:RECENT]


def in_batches(newest_first: QuerySet[Event]) -> Iterator[list[Event]]:
    """Each batch is its own query, so that no cursor stays open while a slow client reads."""
    batch = list(newest_first[:BATCH])
    while batch:
        yield batch
        batch = list(newest_first.filter(number__lt=batch[-1].number)[:BATCH])

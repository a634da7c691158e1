from collections.abc import Mapping
from typing import Any

from django.db.models import Q, QuerySet

from audit.models import Event

RECENT = 15
LOOKUPS = {
    "actor": "actor__icontains",
    "node": "node",
    "gpu": "gpus__icontains",
    "job": "job",
    "team": "team",
    "allocation": "allocation",
    "subject": "kind__startswith",
    "since": "at__gte",
    "until": "at__lt",
    "before": "number__lt",
}


def matching(filters: Mapping[str, Any]) -> QuerySet[Event]:
    """Newest first. The keys are those of LOOKUPS, and `q` for any of an event's words."""
    wanted = {lookup: filters[name] for name, lookup in LOOKUPS.items() if filters.get(name)}
    events = Event.objects.filter(**wanted).order_by("-number")
    if text := filters.get("q"):
        return events.filter(
            Q(summary__icontains=text) | Q(reason__icontains=text) | Q(kind__icontains=text)
        )
    return events


def recent(**filters: str) -> QuerySet[Event]:
    return matching(filters)[:RECENT]

"""The audit trail: its events a page at a time, and its head."""

from collections.abc import Sequence
from datetime import UTC, datetime, tzinfo
from typing import Any

from django.db.models import QuerySet
from msgspec import Struct
from ninja import Router

from audit import models
from audit.hashing import HASHED_FIELDS
from gpuledger.api import selection
from gpuledger.api.annotations import about
from gpuledger.api.http import Error, Page, Reply, Request, page, reply
from gpuledger.dashboard.forms import EventFilter
from gpuledger.dashboard.listing import fields_of
from gpuledger.dashboard.selectors.events import filtered
from gpuledger.parameters import TEXT, check_value
from gpuledger_common import bulk
from gpuledger_common.errors import Invalid, NotFound

router = Router(tags=["Audit"])
# The filters of the dashboard's audit page, with the time range that exports take.
FILTERS = {**fields_of(EventFilter), "kind": TEXT, "from": TEXT, "to": TEXT, "tz": TEXT}


class Event(Struct):
    number: int
    at: datetime
    actor: str
    kind: str
    summary: str
    node: str
    # These are the texts that the hash covers: `gpus` is UUIDs separated by spaces, and
    # `before` and `after` are JSON.
    gpus: str
    job: str
    allocation: str
    team: str
    before: str
    after: str
    reason: str
    previous_hash: str
    hash: str


class Head(Struct):
    number: int
    at: datetime
    hash: str


@router.get("/events")
@about(query=(selection.filters_of(FILTERS),))
def list_events(request: Request) -> Reply[Page[Event]]:
    """List the audit trail's events, oldest first."""
    check_value("subject", request.GET.get("subject", ""), FILTERS["subject"])
    given = {name: value for name, value in request.GET.dict().items() if value}
    for ours, pages in (("from", "since"), ("to", "until")):
        if pages in given and given.setdefault(ours, given[pages]) != given[pages]:
            raise Invalid(f"{pages} is another name for {ours}. Give only one of them.")
    wanted = selection.selected(selection.Filters.model_validate(given | {"gpu": ""}))
    rows = filtered(models.Event.objects.between(wanted.start, wanted.end, whole=True), given)
    return page(request, plain(rows), "number", lambda found: present(found, wanted.zone))


@router.get("/audit/head")
@about(errors={404: Error})
def show_head(request: Request) -> Reply[Head]:
    """Show the end of the hash chain.

    Keep its hash elsewhere, for `gpuledger audit verify --head`.
    """
    if last := models.Event.objects.order_by("number").last():
        return reply(Head(last.number, last.at, last.hash))
    raise NotFound("The trail has no events yet, and so no head.")


def plain(rows: QuerySet[models.Event]) -> QuerySet[models.Event, Any]:
    return rows.values_list(*HASHED_FIELDS, "hash", named=True)


def present(rows: Sequence[Any], zone: tzinfo = UTC) -> list[Event]:
    hashes = {row.number: row.hash for row in rows}
    elsewhere = [row.number - 1 for row in rows if row.number - 1 not in hashes]
    hashes.update(
        bulk.filter_in(models.Event.objects.values_list("number", "hash"), "pk", elsewhere)
    )
    return [
        Event(number, at.astimezone(zone), *text, hashes.get(number - 1, ""), hash)  # type: ignore[call-arg]
        for number, at, *text, hash in rows
    ]

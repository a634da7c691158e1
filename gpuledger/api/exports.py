"""Whole tables as CSV or JSON Lines, streamed a batch at a time."""

from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime, tzinfo
from typing import Any, Literal, NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from django.db.models import Q, QuerySet
from django.http import StreamingHttpResponse
from ninja import Router

from accounts.roles import Actor, Role
from audit.chain import HASHED_FIELDS
from audit.models import Event
from audit.refusals import Invalid
from gpuledger.api import formats, shapes
from gpuledger.api.http import Request, parse_time
from inventory.models import Gpu
from scheduling.models import Finding
from scheduling.selectors import allocations_with_jobs

BATCH = 1000
# Exports never hold a job's environment, whoever asks.
AUDITOR = Actor("export", Role.VIEWER)

router = Router()


class Table(NamedTuple):
    rows: Callable[[], QuerySet[Any, Any]]
    key: str
    columns: Sequence[str]
    present: Callable[[list[Any]], Sequence[Any]]  # to objects that have those columns
    starts: str
    since: Callable[[datetime], Q]  # the rows that are not over before that time


_EVENT_COLUMNS = (*HASHED_FIELDS, "hash")
TABLES = {
    "events": Table(
        lambda: Event.objects.values_list(*_EVENT_COLUMNS, named=True),
        "number",
        _EVENT_COLUMNS,
        list,
        "at",
        lambda start: Q(at__gte=start),
    ),
    "gpus": Table(
        lambda: shapes.gpu_rows(Gpu.objects.all()),
        "uuid",
        shapes.Gpu.__struct_fields__,
        shapes.gpus,
        "first_seen_at",
        lambda start: Q(),  # a GPU is never deleted
    ),
    "allocations": Table(
        allocations_with_jobs,
        "number",
        [
            "id",
            *(name for name in shapes.Allocation.__struct_fields__ if name not in ("id", "env")),
        ],
        lambda rows: [shapes.allocation(row, row.job, AUDITOR) for row in rows],
        "started_at",
        lambda start: Q(ended_at__gt=start) | Q(ended_at=None),
    ),
    "findings": Table(
        Finding.objects.all,
        "id",
        shapes.Finding.__struct_fields__,
        shapes.findings,
        "opened_at",
        lambda start: Q(closed_at__gt=start) | Q(closed_at=None),
    ),
}


@router.get("/export/{name}.{format}")
def export(
    request: Request,
    name: Literal["gpus", "allocations", "findings", "events"],
    format: Literal["csv", "jsonl"],
    tz: str = "",
) -> StreamingHttpResponse:
    table, zone = TABLES[name], _zone(tz)
    start, end = (
        parse_time(bound, request.GET[bound], zone) if request.GET.get(bound) else None
        for bound in ("from", "to")
    )
    if start and end and end < start:
        raise Invalid("`to` is before `from`.")
    write, content_type = formats.WRITERS[format]
    batches = _batches(table, table.rows().filter(_within(table, start, end)))
    return StreamingHttpResponse(
        write(table.columns, batches, zone),
        content_type=content_type,
        headers={"Content-Disposition": f'attachment; filename="{name}.{format}"'},
    )


def _zone(name: str) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise Invalid("tz must name a time zone, such as Europe/Berlin.") from error


def _within(table: Table, start: datetime | None, end: datetime | None) -> Q:
    condition = Q(**{f"{table.starts}__lt": end}) if end else Q()
    return condition & table.since(start) if start else condition


def _batches(table: Table, rows: QuerySet[Any, Any]) -> Iterator[Sequence[Any]]:
    """A query for each batch, so that no cursor stays open while a slow client reads."""
    ordered = rows.order_by(table.key)
    batch = list(ordered[:BATCH])
    while batch:
        yield table.present(batch)
        if len(batch) < BATCH:
            return
        batch = list(ordered.filter(**{f"{table.key}__gt": getattr(batch[-1], table.key)})[:BATCH])

"""Bodies, replies and pages of lists."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime, tzinfo
from typing import Any, TypeVar

import msgspec
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse

from accounts.roles import Actor
from audit.refusals import Invalid
from inventory.readers.text import decode

T = TypeVar("T")
M = TypeVar("M", bound=Model)
DEFAULT_LIMIT = 100
MAX_LIMIT = 1000
MAX_SMALL_BODY = 2**20


class Request(HttpRequest):
    auth: Actor


def reply(content: object, status: int = 200) -> HttpResponse:
    return HttpResponse(msgspec.json.encode(content), "application/json", status)


def read_text(request: HttpRequest, max_bytes: int) -> str:
    """The raw body, whatever its Content-Type."""
    # Django sees no body without a Content-Length, but the server has put the chunks together.
    is_chunked = "HTTP_TRANSFER_ENCODING" in request.META
    body = (request.META["wsgi.input"] if is_chunked else request).read(max_bytes + 1)
    if len(body) > max_bytes:
        raise Invalid(f"The body is over the limit of {max_bytes:,} bytes.")
    return decode(body, "The body")


def read_json(request: HttpRequest, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(request, MAX_SMALL_BODY).strip() or "{}", type=shape)
    except (msgspec.MsgspecError, RecursionError) as error:
        raise Invalid(f"The body is not the JSON that this request takes: {error}.") from error


def parse_time(name: str, text: str, zone: tzinfo = UTC) -> datetime:
    """An ISO 8601 date or time. Without an offset, it is in `zone`."""
    # An unescaped + in a query arrives as a space.
    head, space, tail = text.strip().rpartition(" ")
    try:
        moment = datetime.fromisoformat(f"{head}+{tail}" if space and ":" in head else text.strip())
        return moment.replace(tzinfo=moment.tzinfo or zone).astimezone(UTC)
    except (ValueError, OverflowError) as error:
        raise Invalid(f"{name} must be a date or time such as 2027-01-31T09:30:00Z.") from error


def page(
    request: HttpRequest,
    rows: QuerySet[M, Any],
    key: str,
    present: Callable[[list[Any]], Sequence[object]],
) -> HttpResponse:
    """One page, in the order of a unique column, so that no row is missed while others write."""
    limit = request.GET.get("limit") or str(DEFAULT_LIMIT)
    if not (limit.isdecimal() and len(limit) < 9 and 1 <= int(limit) <= MAX_LIMIT):
        raise Invalid(f"limit must be a whole number from 1 to {MAX_LIMIT:,}.")
    if after := request.GET.get("after"):
        try:
            rows = rows.filter(**{f"{key}__gt": after})
        except ValueError as error:
            raise Invalid("after is not a position in this list. Follow `next`.") from error
    found = list(rows.order_by(key)[: int(limit) + 1])
    following = None
    if len(found) > int(limit):
        del found[-1]
        query = request.GET.copy()
        query["after"] = str(getattr(found[-1], key))
        following = request.build_absolute_uri(f"?{query.urlencode()}")
    return reply({"items": present(found), "next": following})

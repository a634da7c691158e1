from typing import Annotated

from django.db.models import Q
from msgspec import Struct, field
from ninja import Router

from accounts.roles import Role
from gpuledger.api.annotations import Time, about, one_of, says
from gpuledger.api.http import Page, Posted, Reply, Request, page, parse_time, read_json, reply
from scheduling.bookings import services
from scheduling.bookings.refusals import NoRoom
from scheduling.bookings.selectors import bookings_to_show, get_booking
from scheduling.bookings.wanted import Wanted
from scheduling.models import bookings as models

router = Router(tags=["Bookings"])


class NewBooking(Struct, forbid_unknown_fields=True):
    to: Annotated[str, says("A time in ISO 8601, which is UTC unless it has an offset")]
    start: Annotated[str | None, says("Like `to`. The default is now.")] = field(
        name="from", default=None
    )
    gpus: Annotated[int | None, says("The default is the number of `uuids`, or else 1")] = None
    model: str | None = None
    min_memory: str | int | float | None = None
    uuids: list[str] | None = None
    via: Annotated[str | None, says("Book GPUs of this mirror, for jobs that it runs")] = None
    team: Annotated[str | None, says("Anyone in this team may use it")] = None
    note: str | None = None


class Booking(Struct, kw_only=True):
    id: str
    state: Annotated[str, one_of(models.Booking.State)]
    owner: Annotated[str | None, says("The person who made it; null for a service")]
    submitter: str
    team: Annotated[str | None, says("The team whose quota it counts against")]
    for_team: Annotated[bool, says("Anyone in that team may use it")]
    note: str
    start: Time = field(name="from")
    to: Time
    count: int
    gpus: Annotated[list[str], says("UUIDs. They change if a card is replaced by a like one.")]
    nodes: Annotated[dict[str, list[str]], says("Those UUIDs by node")]
    model: str | None
    min_memory: str | None
    uuids: Annotated[list[str], says("The GPUs that it asked for by name")]
    via: Annotated[str | None, says("The mirror to which its jobs must be handed over")]
    problem: Annotated[str | None, says("Why it cannot be kept as things stand")]
    lapses_at: Annotated[Time | None, says("When it lapses, unless a job runs on it first")]
    ended_at: Time | None
    warnings: list[str]


class NotBooked(Struct):
    detail: str
    earliest: Annotated[Time | None, says("The earliest `from` that would do, for the same length")]


def shape(booking: models.Booking) -> Booking:
    return Booking(
        id=booking.id,
        state=booking.state,
        owner=booking.owner or None,
        submitter=booking.submitter,
        team=booking.team or None,
        for_team=booking.for_team,
        note=booking.note,
        start=booking.starts_at,
        to=booking.ends_at,
        count=booking.count,
        gpus=booking.gpus,
        nodes=booking.gpus_by_node,
        model=booking.model or None,
        min_memory=booking.min_memory or None,
        uuids=booking.uuids,
        via=booking.via or None,
        problem=booking.problem or None,
        lapses_at=booking.lapses_at,
        ended_at=booking.ended_at,
        warnings=services.warnings_of(booking),
    )


@router.post("/bookings")
@about(needs=Role.SUBMITTER, errors={409: NotBooked})
def book(request: Posted[NewBooking]) -> Reply[Booking]:
    """Book GPUs for a period.

    If they cannot be promised, the answer is a 409 with the cause and the earliest start that
    would do. Each request makes a new booking.
    """
    asked = read_json(request, NewBooking)
    memory = "" if asked.min_memory is None else str(asked.min_memory)
    try:
        booking = services.book(
            wanted=Wanted(
                asked.gpus, asked.model or "", memory, tuple(asked.uuids or ()), asked.via or ""
            ),
            starts_at=None if asked.start is None else parse_time("from", asked.start),
            ends_at=parse_time("to", asked.to),
            team=(asked.team or "").strip(),
            note=asked.note or "",
            actor=request.auth,
        )
    except NoRoom as refusal:
        return reply(NotBooked(str(refusal), refusal.earliest), refusal.status)  # type: ignore[arg-type]
    return reply(shape(booking))


@router.get("/bookings")
def list_bookings(
    request: Request, live: bool = True, mine: bool | None = None, team: str = ""
) -> Reply[Page[Booking]]:
    """List bookings.

    These are the live ones. `live=false` gives those that have ended.
    """
    rows = bookings_to_show().filter(ended_at__isnull=live)
    if mine is not None:
        own = Q(submitter=request.auth.submitter) | Q(for_team=True, team=request.auth.team)
        rows = rows.filter(own if mine else ~own)
    if team:
        rows = rows.filter(team=team)
    return page(request, rows, "number", lambda found: list(map(shape, found)))


@router.get("/bookings/{id}")
def show_booking(request: Request, id: str) -> Reply[Booking]:
    """Show a booking."""
    return reply(shape(get_booking(id)))


@router.delete("/bookings/{id}")
@about(needs=Role.SUBMITTER)
def cancel(request: Request, id: str, reason: str = "") -> Reply[Booking]:
    """Cancel a booking.

    The jobs that wait for it fail. Those that run keep their ends.
    """
    return reply(shape(services.cancel_booking(id=id, reason=reason, actor=request.auth)))

"""Making and cancelling bookings."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from accounts.roles import Actor, Role
from accounts.services import ensure_team, team_meant
from audit import trail
from gpuledger_common import bulk, ledger_time
from gpuledger_common.errors import Conflict, Forbidden, Invalid
from scheduling.bookings import events, keeping, refusals, review
from scheduling.bookings.availability import Availability, Period
from scheduling.bookings.events import BookingEvent
from scheduling.bookings.quotas import Quota, quotas_of
from scheduling.bookings.selectors import LIVE, get_booking
from scheduling.bookings.wanted import Wanted, check_text
from scheduling.engine.admission import check_against
from scheduling.models import new_id
from scheduling.models.bookings import BookedGpu, Booking
from scheduling.placement import queue
from scheduling.placement import snapshot as snapshots
from scheduling.turns.wording import gpus, moment

DAYS_AHEAD = 14
DAYS_AHEAD_FOR_OPERATORS = 3650
MAX_LIVE = 200  # for each submitter
# A start that is this recent means now, since clocks differ and forms have no seconds.
JUST_NOW = timedelta(minutes=1)


def book(
    *,
    wanted: Wanted,
    starts_at: datetime | None,
    ends_at: datetime,
    team: str = "",
    note: str = "",
    actor: Actor,
) -> Booking:
    """Promises cards for the period, or raises `NoRoom`. With no start, the period starts now."""
    actor.require(Role.SUBMITTER)
    wanted.check()
    check_text("note", note := note.strip())
    named_team = team and (team if team == actor.team else team_meant(team))
    if named_team not in ("", actor.team) and not actor.can(Role.OPERATOR):
        raise Forbidden(f"{actor.name} is not in the team {team}. Only operators act for any team.")
    team = named_team or actor.team
    booking = Booking(
        id=new_id("book"),
        number=0,
        owner=actor.person,
        submitter=actor.submitter,
        team=team,
        for_team=bool(named_team or (team and not actor.person)),
        within_quota=not actor.can(Role.OPERATOR),
        note=note,
        count=wanted.count,
        model=wanted.model,
        min_memory=wanted.min_memory,
        uuids=list(wanted.as_job().named_uuids),
    )
    # A refusal reads every card, so it is looked for first without the lock.
    reader, now = snapshots.for_slow_work, ledger_time.now()
    reader.catch_up()
    with reader.held():
        period = _period(starts_at, ends_at, now, actor)
        cards = keeping.availability(reader, now)
        booking.via = _via_for(cards, wanted)
        _choose(cards.for_jobs(booking.via), wanted, period, team, actor)
    with trail.write_transaction():
        booking.starts_at, booking.ends_at = period = _period(
            starts_at, ends_at, trail.now(), actor
        )
        cards = keeping.availability(snapshots.current(), trail.now()).for_jobs(booking.via)
        _store(booking, _choose(cards, wanted, period, team, actor), actor)
        review.review([booking.id])
    return get_booking(booking.id)


def _period(starts_at: datetime | None, ends_at: datetime, now: datetime, actor: Actor) -> Period:
    if starts_at and ends_at <= starts_at:
        raise Invalid(f"to must be after from, which is {moment(starts_at)}.")
    for name, at, slack in ("from", starts_at, JUST_NOW), ("to", ends_at, timedelta()):
        if at and at <= now - slack:
            raise Invalid(f"{name} is in the past: it is {moment(at)}, and now is {moment(now)}.")
    if ends_at > (horizon := _horizon(now, actor)):
        raise Invalid(
            f"to is too far ahead. You may book up to {(horizon - now).days} days ahead, which is "
            f"until {moment(horizon)}.{'' if actor.can(Role.OPERATOR) else ' Ask an operator.'}"
        )
    return Period(max(starts_at or now, now), ends_at)


def _horizon(now: datetime, actor: Actor) -> datetime:
    return now + timedelta(DAYS_AHEAD_FOR_OPERATORS if actor.can(Role.OPERATOR) else DAYS_AHEAD)


def _via_for(cards: Availability, wanted: Wanted) -> str:
    """A mirror's cards are booked if it is named, or if no other node has enough of the kind."""
    mirrors, card = cards.fleet.roster.mirrors, wanted.any_card()
    if wanted.via and wanted.via not in mirrors:
        raise Invalid(f"via must name a mirror that may place and has nodes, not {wanted.via}.")
    if wanted.via or not mirrors:
        return wanted.via
    counts = {
        via: sum(each.size for each in cards.for_jobs(via).installed(card))
        for via in ("", *mirrors)
    }
    return max(counts, key=lambda via: min(counts[via], wanted.count))


def _choose(
    cards: Availability, wanted: Wanted, period: Period, team: str, actor: Actor
) -> list[str]:
    check_against(cards.fleet, wanted.as_job())
    card, count, quotas = wanted.any_card(), wanted.count, _limits(team, actor)
    cause = next(filter(None, (each.refusal(count, period) for each in quotas)), "")
    if not cause and (chosen := cards.choose(cards.in_service(card), count, period)):
        return chosen
    cause = cause or refusals.too_few(cards, card, count, period)
    raise refusals.no_room(cause, cards, card, count, period, quotas, _horizon(cards.now, actor))


def _limits(team: str, actor: Actor) -> list[Quota]:
    if actor.can(Role.OPERATOR):
        return []
    if LIVE.filter(submitter=actor.submitter).count() >= MAX_LIVE:
        raise Conflict(f"{actor.name} has {MAX_LIVE} bookings, which is the limit. Cancel some.")
    return list(quotas_of(team=team, person=actor.person))


def _store(booking: Booking, uuids: Sequence[str], actor: Actor) -> None:
    booking.team = booking.team and ensure_team(name=booking.team, actor=actor)
    events.record(
        BookingEvent.MADE,
        booking,
        f"has {gpus(len(uuids))} from {moment(booking.starts_at)} to {moment(booking.ends_at)}",
        actor=actor.name,
        gpus=sorted(uuids),
        after={"from": booking.starts_at, "to": booking.ends_at},
        reason=booking.note,
    )
    bulk.insert([BookedGpu(booking=booking, gpu_id=uuid) for uuid in uuids])


@trail.write_transaction()
def cancel_booking(*, id: str, reason: str = "", actor: Actor) -> Booking:
    """Cancelling a booking that has ended changes nothing. Jobs that run keep their ends."""
    actor.require(Role.SUBMITTER)
    booking = get_booking(id)
    if not actor.may_change(booking):
        whose = booking.owner or booking.whose
        raise Forbidden(f"Booking {id} belongs to {whose}. Ask them, or an operator.")
    if not booking.ended_at:
        review.end(booking, Booking.State.CANCELLED, trail.checked_reason(reason), actor.name)
        queue.serve_queue()
    return booking


@trail.requires_write
def move_bookings(*, old: str, new: str, actor: Actor) -> None:
    """Follows a team that was renamed or merged. Its bookings are kept, whatever the new quota."""
    for booking in LIVE.filter(team=old).prefetch_related("cards"):
        booking.team = new
        events.record(
            BookingEvent.TEAM_CHANGED,
            booking,
            f"is now of the team {new}",
            actor=actor.name,
            before={"team": old},
            after={"team": new},
        )


def warnings_of(booking: Booking) -> list[str]:
    if booking.ended_at:
        return []
    warnings, sizes = [], sorted(map(len, booking.gpus_by_node.values()))
    if len(sizes) > 1:
        warnings.append(
            f"Its GPUs are on {len(sizes)} nodes. One instance of a job stays on one node, so it "
            f"can have at most {sizes[-1]} of them."
        )
    if booking.via:
        warnings.append(
            f"Its GPUs are Nomad's, so submit its jobs via {booking.via}. Nomad does not know of "
            "the booking. If it gives one of them to a job of its own, a like one is looked for."
        )
    return warnings

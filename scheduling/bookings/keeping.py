"""Checking that bookings can still be kept, and replacing the cards that cannot."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from django.db.models import Q

from accounts.models import User
from audit import trail
from gpuledger_common import bulk
from inventory.models import Gpu, Node
from inventory.models.nodes import WATCHED
from scheduling.bookings import events
from scheduling.bookings.availability import Availability, Period
from scheduling.bookings.events import BookingEvent
from scheduling.bookings.refusals import held_by
from scheduling.bookings.selectors import LIVE
from scheduling.bookings.substitutes import Booked, substitutes
from scheduling.bookings.wanted import Wanted
from scheduling.engine.types import Hold
from scheduling.lifecycle import timing
from scheduling.models import Holding, Occupation
from scheduling.models.bookings import BookedGpu, Booking
from scheduling.placement.snapshot import Snapshot
from scheduling.starting.workplaces import starting_nodes

CAUSES_NAMED = 4
SERVED_BEFORE_A_PASS = 20
# Work that has to be killed leaves a little late, which is no threat to a later booking.
TIME_TO_LEAVE = timedelta(seconds=30)
_ANY_AT_RISK = "SELECT 1 FROM scheduling_booking WHERE ended_at IS NULL AND problem <> '' LIMIT 1"


def availability(snapshot: Snapshot, now: datetime) -> Availability:
    places = (each for kept in snapshot.guards.reservations.values() for each in kept.placements)
    guarded = {uuid for each in places for uuid in each.uuids}
    times = now, timing.overrun(), timing.WARNING
    return Availability(snapshot.fleet, *times, guarded, preferred=set(starting_nodes()))


@trail.requires_write
def take_free_cards(snapshot: Snapshot) -> None:
    """Runs before a pass over the queue, so that a booking that lacks a card gets a freed one."""
    if not (snapshot.is_due and snapshot.fleet.bookings.values()):
        return
    view = snapshot.fleet.now()
    if not ((nodes := view.gpus.at_least(view.open, 1)) and bulk.fetch(_ANY_AT_RISK)):
        return
    at_risk = LIVE.exclude(problem="").filter(ends_at__gt=trail.now()).prefetch_related("cards")
    bookings = list(at_risk.order_by("starts_at", "number")[:SERVED_BEFORE_A_PASS])
    cards = replace(availability(snapshot, trail.now()), nodes=nodes)
    seen = Inspection(cards, bookings)
    for booking in bookings:
        keep(booking, cards, seen, tries_again=True)
        snapshot.advance(trail.revision())


class Inspection:
    """What stands in the way of some bookings. It reads the database once for all of them."""

    def __init__(self, cards: Availability, bookings: Sequence[Booking]) -> None:
        self._cards = cards
        booked = BookedGpu.objects.filter(booking__in=bookings)
        held = Holding.objects.filter(live=True, gpu__in=booked.values("gpu"))
        self._booking_of = dict(held.values_list("allocation", "allocation__job__booking"))
        occupied = Occupation.objects.filter(ended_at=None, gpu__in=booked.values("gpu"))
        self._users = {e.gpu_id: set(e.people.values()) for e in occupied.only("gpu", "people")}
        people = User.objects.filter(username__in=set().union(*self._users.values()))
        self._team_of = dict(people.values_list("username", "team"))
        # After an outage of the server, a node is stale only until it is next polled.
        unasked = Q(state=Node.State.STALE, agent__error="", agent__revoked_at=None)
        away = Node.objects.filter(unasked | Q(maintenance_until__isnull=False), cordoned=False)
        away = away.exclude(WATCHED).filter(name__in=booked.values("gpu__node"))
        self._back_at = dict(away.values_list("name", "maintenance_until"))

    def causes(self, booking: Booking) -> dict[str, str]:
        """For each card that cannot be kept, words that complete "It is ..."."""
        back = {name for name, at in self._back_at.items() if not at or at <= booking.starts_at}
        found = {}
        for uuid in booking.gpus:
            outage = self._cards.outage(uuid, back) or self._in_other_hands(booking, uuid)
            is_own_use = outage.startswith("in use by") and self.is_used_by_hand(booking, uuid)
            late = (_still_held(e) for e in self._holds(uuid) if self._is_in_the_way(e, booking))
            if cause := ("" if is_own_use else outage) or next(late, ""):
                found[uuid] = cause
        return found

    def is_used_by_hand(self, booking: Booking, uuid: str) -> bool:
        """Whether only those whom the booking is for compute on the card without a job."""
        people = self._users.get(uuid) or {""}
        team = booking.team if booking.for_team else ""
        return all(e and (e == booking.owner or self._team_of.get(e) == team) for e in people)

    def in_use(self, booking: Booking) -> set[str]:
        return {
            uuid
            for uuid in booking.gpus
            if self.is_used_by_hand(booking, uuid)
            or any(self._booking_of.get(e.allocation) == booking.id for e in self._holds(uuid))
        }

    def is_being_cleared(self, uuid: str) -> bool:
        return not self._cards.outage(uuid) and all(e.preemptible for e in self._holds(uuid))

    def _in_other_hands(self, booking: Booking, uuid: str) -> str:
        found = self._cards.card(uuid)
        if not found or (via := found[0].node.via) == booking.via:
            return ""
        return f"only for jobs via {via}" if via else f"no longer in the mirror {booking.via}"

    def _holds(self, uuid: str) -> Sequence[Hold]:
        found = self._cards.card(uuid)
        return self._cards.holds_on(found[1]) if found else ()

    def _is_in_the_way(self, hold: Hold, booking: Booking) -> bool:
        now = self._cards.now
        if self._booking_of.get(hold.allocation) == booking.id:
            return False
        if booking.starts_at <= now or (hold.ends_at and hold.ends_at < now - TIME_TO_LEAVE):
            return True
        is_due = hold.ends_at and hold.ends_at - self._cards.overrun <= booking.starts_at
        return not (is_due or hold.preemptible)


@trail.requires_write
def keep(booking: Booking, cards: Availability, seen: Inspection, *, tries_again: bool) -> bool:
    """Replaces what it can, and tells the owner of the rest. Returns whether cards were replaced.

    A problem of which the owner has been told is searched for again only with `tries_again`.
    """
    causes = seen.causes(booking)
    if _in_words(causes) == booking.problem and not (causes and tries_again):
        return False
    if moves := _find(booking, cards, seen, causes) if causes else {}:
        _move(booking, moves, _in_words({e: causes[e] for e in causes if e in moves}))
    left = seen.causes(booking) if moves else causes  # a new card may have a holder yet to leave
    if (problem := _in_words(left)) != booking.problem:
        booking.problem = problem
        if problem:
            advice = "No like card is free for the period. The search for one goes on."
            lacks = f"lacks {len(left)} of its {booking.count} GPUs as things stand"
            reason = f"{problem} {advice}"
            events.record(BookingEvent.AT_RISK, booking, lacks, gpus=left, reason=reason)
        else:
            events.record(BookingEvent.RESTORED, booking, "has all its GPUs again")
    return bool(moves)


def _still_held(hold: Hold) -> str:
    return held_by(hold) + (", which is being preempted" if hold.preemptible else "")


def _find(
    booking: Booking, cards: Availability, seen: Inspection, lost: Collection[str]
) -> dict[str, str]:
    card = Wanted(1, booking.model, booking.min_memory, tuple(booking.uuids)).any_card()
    rows = Gpu.objects.filter(bookings__booking=booking)
    booked = {
        uuid: Booked(node, "", 0) if booking.uuids else Booked(node, model, memory or 0)
        for uuid, node, model, memory in rows.values_list("uuid", "node", "model", "memory_mib")
    }
    cards, in_use = cards.for_jobs(booking.via), seen.in_use(booking)
    period = Period(max(booking.starts_at, cards.now), booking.ends_at)
    found = substitutes(cards, card, period, booked, lost, in_use)
    # A card that comes late, once its holder has been preempted, is better than none.
    cleared_at = cards.now + cards.warning + cards.overrun
    hopeless = [uuid for uuid in lost if not seen.is_being_cleared(uuid)]
    if not found and hopeless and period.starts < cleared_at < period.ends:
        return substitutes(cards, card, period, booked, hopeless, booked, clear_by=cleared_at)
    return found


def _move(booking: Booking, moves: dict[str, str], reason: str) -> None:
    before = booking.gpus
    for chunk in bulk.chunks(list(moves)):
        BookedGpu.objects.filter(booking=booking, gpu__in=chunk).delete()
    bulk.insert([BookedGpu(booking=booking, gpu_id=uuid) for uuid in moves.values()])
    booking.refresh_from_db(fields=["cards"])
    events.record(
        BookingEvent.MOVED,
        booking,
        f"has {len(moves)} of its GPUs replaced by like ones",
        gpus=[*moves, *moves.values()],
        before={"gpus": before},
        after={"gpus": booking.gpus},
        reason=reason,
    )


def _in_words(causes: dict[str, str]) -> str:
    by_cause = defaultdict(list)
    for uuid, cause in sorted(causes.items()):
        by_cause[cause].append(uuid)
    said = [
        f"{uuids[0]} is {cause}." if len(uuids) == 1 else f"{len(uuids)} of its GPUs are {cause}."
        for cause, uuids in by_cause.items()
    ]
    return " ".join(said[:CAUSES_NAMED] + ["There is more."] * (len(said) > CAUSES_NAMED))

"""Which cards can be promised for a period. It reads the engine's fleet, and changes nothing."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from itertools import chain, islice
from typing import NamedTuple

from gpuledger_agent.wire import Gpu
from scheduling.engine.bitsets import bitset, members, union
from scheduling.engine.card_choice import BlockOffer, Choice, Offer, Want, choose
from scheduling.engine.card_fit import offer_of
from scheduling.engine.device_blocks import gpu_need_of
from scheduling.engine.fleet import Fleet
from scheduling.engine.machine import Machine
from scheduling.engine.types import NEVER, Booking, Hold
from scheduling.spec.types import DeviceRequest

NODES_COMPARED = 64
# What counts against a card that could be booked. Each outweighs the next on any number of cards.
_DEGRADED, _EVICTS, _GUARDED, _HELD = (1 << 11 * step for step in (3, 2, 1, 0))


class Period(NamedTuple):
    starts: datetime
    ends: datetime

    @property
    def length(self) -> timedelta:
        return self.ends - self.starts


class Cards(NamedTuple):
    """Some of one node's cards."""

    machine: Machine
    positions: int

    @property
    def gpus(self) -> list[Gpu]:
        return [self.machine.gpus[at] for at in members(self.positions)]

    @property
    def size(self) -> int:
        return self.positions.bit_count()

    def only(self, uuids: Collection[str]) -> "Cards":
        return Cards(self.machine, self.positions & self.machine.positions(uuids))


@dataclass(frozen=True)
class Availability:
    fleet: Fleet
    now: datetime
    overrun: timedelta  # from a job's stop until its cards are clear
    warning: timedelta  # how long a preemptible job is warned before its stop
    guarded: Collection[str] = ()  # the cards that are kept for a job that has waited long
    preferred: Collection[str] = ()  # the names of the nodes that start jobs
    nodes: int = -1  # the slots of the nodes to look at

    def for_jobs(self, via: str) -> "Availability":
        """Looks only at the nodes for jobs that are handed over to this mirror, or to none."""
        return replace(self, nodes=self.nodes & self.fleet.roster.nodes_for(via))

    def installed(self, card: DeviceRequest) -> Iterator[Cards]:
        """The cards that meet a request for one card, in service or not. Preferred nodes lead."""
        roster, need = self.fleet.roster, gpu_need_of([card])
        nodes = roster.all_nodes & self.nodes
        for allowed in need.allow_lists:
            nodes &= bitset(roster.listing(allowed))
        first = nodes & bitset(roster.slots[e] for e in self.preferred if e in roster.slots)
        for slot in chain(roster.by_name.walk(first), roster.by_name.walk(nodes ^ first)):
            machine = roster.machines[slot]
            if positions := union(offer_of(need, machine).blocks[0].want.pools):
                yield Cards(machine, positions & roster.at_home(machine))

    def in_service(self, card: DeviceRequest) -> Iterator[Cards]:
        for machine, positions in self.installed(card):
            if not machine.node.unavailable and positions & machine.in_service:
                yield Cards(machine, positions & machine.in_service)

    def choose(self, among: Iterable[Cards], count: int, period: Period) -> list[str]:
        """That many cards that are clear for the period, on as few nodes as will do, or none."""
        clear = (found for each in among if (found := self.clear_of(each, period)).size)
        parts: list[Cards] = []
        if chosen := self.on_one_node(_noting(clear, parts), count):
            return chosen
        if sum(each.size for each in parts) < count:
            return []
        parts.sort(key=self.by_worth)
        while count - len(chosen) > parts[0].size:
            chosen += [gpu.uuid for gpu in parts.pop(0).gpus]
        return chosen + self.on_one_node(parts, count - len(chosen))

    def on_one_node(self, clear: Iterable[Cards], count: int) -> list[str]:
        """The best of the first nodes that have enough. The engine judges the links."""
        ranked = []
        for cards in islice((each for each in clear if each.size >= count), NODES_COMPARED):
            machine = cards.machine
            block = BlockOffer(Want(count, (cards.positions,)), self._penalties(machine))
            choice = choose(Offer(machine.layout.topology, (block,)), cards.positions, 0)
            if isinstance(choice, Choice):
                rank = (
                    machine.name not in self.preferred,
                    choice.penalty,
                    choice.topology,
                    choice.fit,
                )
                ranked.append((rank, machine.uuids(choice.taken)))
        return list(min(ranked, key=lambda each: each[0])[1]) if ranked else []

    def by_worth(self, cards: Cards) -> tuple[bool, int]:
        return cards.machine.name not in self.preferred, -cards.size

    def clear_of(self, cards: Cards, period: Period, by: datetime | None = None) -> Cards:
        gpus = cards.machine.gpus
        clear = (at for at in members(cards.positions) if not self.obstacle(gpus[at], period, by))
        return Cards(cards.machine, bitset(clear))

    def obstacle(
        self, gpu: Gpu, period: Period, by: datetime | None = None
    ) -> Hold | Booking | None:
        """Holders must have left by the period's start, unless `by` gives them longer."""
        for booking in self.bookings_on(gpu):
            if booking.starts < period.ends and period.starts < booking.ends:
                return booking
        for hold in self.holds_on(gpu):
            if self.clear_at(hold, gpu) > (by or period.starts):
                return hold
        return None

    def holds_on(self, gpu: Gpu) -> Sequence[Hold]:
        return self.fleet.holdings.on(gpu.uuid, gpu.parent)

    def bookings_on(self, gpu: Gpu) -> Sequence[Booking]:
        return self.fleet.bookings.on(gpu.uuid)

    def clear_at(self, hold: Hold, gpu: Gpu) -> datetime:
        """When the holder is certain to have left. One that is overdue gives no such time."""
        ends_at = hold.ends_at or NEVER
        if ends_at < self.now:
            return NEVER
        if hold.preemptible:
            return min(ends_at, self.now + self.warning + self.overrun)
        # A booking's jobs are stopped early if another booking follows it at once.
        due = ends_at - self.overrun
        under_way = (each for each in self.bookings_on(gpu) if each.starts <= self.now)
        return min([ends_at, *(each.ends for each in under_way if due <= each.ends)])

    def later_starts(
        self, among: Iterable[Cards], count: int, period: Period, also: Iterable[datetime] = ()
    ) -> Iterator[datetime]:
        """Times from which enough cards are clear for as long, earliest first.

        The times tried are those at which a card comes clear, and those in `also`.
        """
        windows = [e for cards in among for gpu in cards.gpus for e in self._windows(gpu, period)]
        firsts, lasts = sorted(each[0] for each in windows), sorted(each[1] for each in windows)
        others = (_whole_second(each) for each in also if each > period.starts)
        for start in sorted({*firsts, *others}):
            if bisect_right(firsts, start) - bisect_left(lasts, start) >= count:
                yield start

    def _windows(self, gpu: Gpu, period: Period) -> Iterator[tuple[datetime, datetime]]:
        """The first and last start of each stretch in which the card is clear for long enough."""
        first = max([period.starts, *(self.clear_at(each, gpu) for each in self.holds_on(gpu))])
        if first == NEVER:
            return
        first = _whole_second(first)
        for booking in sorted(self.bookings_on(gpu), key=lambda each: each.starts):
            if first <= (last := booking.starts - period.length):
                yield first, last
            first = max(first, _whole_second(booking.ends))
        yield first, NEVER

    def _penalties(self, machine: Machine) -> tuple[int, ...]:
        return tuple(
            _DEGRADED * (machine.layout.degraded >> at & 1)
            + _EVICTS * any(each.preemptible for each in holds)
            + _GUARDED * (gpu.uuid in self.guarded)
            + _HELD * bool(holds)
            for at, (gpu, holds) in enumerate((e, self.holds_on(e)) for e in machine.gpus)
        )

    def card(self, uuid: str) -> tuple[Machine, Gpu] | None:
        """The card, if some node offers it or would if it were in service."""
        machine = self.fleet.roster.home_of(uuid)
        found = [each for each in machine.gpus if each.uuid == uuid] if machine else []
        return (machine, found[0]) if machine and found else None

    def outage(self, uuid: str, back_in_time: Collection[str] = ()) -> str:
        """Why the card is out of service, in words that complete "It is ...", if it is."""
        if not (found := self.card(uuid)):
            why = self.fleet.roster.departed.get(uuid)
            is_split = self.fleet.roster.home_of(uuid) is not None
            return why or ("split into MIG slices" if is_split else "no longer in the fleet")
        machine, gpu = found
        if machine.node.unavailable and machine.name not in back_in_time:
            return f"on {machine.name}, which is {machine.node.unavailable}"
        if machine.positions((uuid,)) & machine.in_service:
            return ""
        return _why_withheld(machine.node.withheld, gpu)


def _why_withheld(withheld: Mapping[str, str], gpu: Gpu) -> str:
    faulty = f"faulty ({gpu.fault})" if gpu.fault else "a slice of a faulty card"
    return withheld.get(gpu.uuid) or withheld.get(gpu.parent or "") or faulty


def _noting(items: Iterable[Cards], seen: list[Cards]) -> Iterator[Cards]:
    for each in items:
        seen.append(each)
        yield each


def _whole_second(moment: datetime) -> datetime:
    return moment + timedelta(microseconds=-moment.microsecond % 1_000_000)

"""Plans a job's pending instances, and checks that plan later. Neither changes the fleet."""

from collections.abc import Hashable, Mapping, Sequence
from itertools import filterfalse

from msgspec import Struct, msgpack
from msgspec.structs import replace

from gpuledger_agent.wire import NodeDescription
from scheduling.engine.bitsets import bitset, without
from scheduling.engine.capacity import Room, View, claim_of
from scheduling.engine.device_blocks import confined_to
from scheduling.engine.draft import Draft
from scheduling.engine.feasibility import candidates, eligible
from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need, needs_of
from scheduling.engine.promises import promised_against
from scheduling.engine.quotas import least_count
from scheduling.engine.search import GroupRequest, attempt, count_places, fill, is_large
from scheduling.engine.types import GpuCount, Placement, Plan, Request

NO_ROOM = Plan((), fits=False)


class PendingWork(Struct, frozen=True):
    """A job's request, with the instances that are live or finished and so need no place."""

    request: Request
    needs: tuple[Need, ...]
    live: list[Placement]
    done: dict[str, list[Placement]]  # the live and finished instances of each group

    @property
    def key(self) -> Hashable:
        """Everything that affects the job's placement, apart from the fleet and the quota."""
        request = self.request
        booked = request.booking and tuple(need.gpus for need in self.needs)
        return (
            request.demand,
            request.only_node,
            request.via,
            booked,
            msgpack.encode((self.live, request.finished)),
        )

    @property
    def count(self) -> int:
        """The number of instances in the whole job, pending or not."""
        return sum(need.group.count for need in self.needs)

    def instances(self, need: Need) -> list[int] | range:
        """The numbers of a group's pending instances. System jobs use `nodes_done` instead."""
        numbers = range(need.group.count)
        if need.group.name not in self.done:
            return numbers
        done = {each.instance for each in self.done[need.group.name]}
        return list(filterfalse(done.__contains__, numbers))

    def nodes_done(self, need: Need) -> set[str]:
        return {each.node for each in self.done.get(need.group.name, ())}


class Proposal(Struct, frozen=True):
    """A plan, with the state that it was based on."""

    plan: Plan
    nodes: Mapping[str, NodeDescription]  # the nodes of the plan's placements, as they were
    placed: int  # how many of the job's instances were live or finished

    def after(self, count: int) -> "Proposal":
        """The proposal that is left once the first `count` placements have been applied."""
        rest = Plan(self.plan.placements[count:], self.plan.fits)
        return Proposal(rest, self.nodes, self.placed + count)


def plan(fleet: Fleet, request: Request) -> Plan:
    """Places a job's pending instances, keeping the promises that were made to others."""
    return plan_on(fleet, view_for(fleet, request), pending_work_of(fleet, request))


def plan_on(fleet: Fleet, view: View, pending: PendingWork) -> Plan:
    request, quota_left = pending.request, pending.request.quota_left
    group_requests = group_requests_of(fleet, view, pending)
    if group_requests and not fleet.bookings.admits(request):
        return NO_ROOM
    if group_requests and is_ruled_out(fleet, view, pending, group_requests, quota_left):
        return NO_ROOM
    result = attempt(fleet, view, group_requests, pending.live, quota_left)
    if result.short and request.demand.all_at_once:
        return NO_ROOM
    return Plan(placements_of(result.draft, pending), fits=not result.short)


def view_for(fleet: Fleet, request: Request) -> View:
    return fleet.beside(promised_against(fleet.bookings, request))


def pending_work_of(fleet: Fleet, request: Request) -> PendingWork:
    live = [hold.placement for hold in fleet.holdings.of_job(request.job)]
    done: dict[str, list[Placement]] = {}
    for placement in (*live, *request.finished):
        done.setdefault(placement.group, []).append(placement)
    needs = needs_of(request.demand)
    if request.booking and (booking := fleet.bookings.get(request.booking)):
        needs = tuple(replace(need, gpus=confined_to(need.gpus, booking.uuids)) for need in needs)
    return PendingWork(request, needs, live, done)


def group_requests_of(fleet: Fleet, view: View, pending: PendingWork) -> list[GroupRequest]:
    nodes = eligible(fleet, pending.request)
    if pending.request.demand.system:
        group_requests = [
            _system_request(fleet, view, pending, need, nodes) for need in pending.needs
        ]
        return [each for each in group_requests if each.instances]
    return [
        GroupRequest(need, instances, *candidates(fleet, view, need, nodes))
        for need in pending.needs
        if (instances := pending.instances(need))
    ]


def _system_request(
    fleet: Fleet, view: View, pending: PendingWork, need: Need, nodes: int
) -> GroupRequest:
    slots, done = fleet.roster.slots, pending.nodes_done(need)
    nodes = without(nodes, bitset(slots[name] for name in done if name in slots))
    wanted = _nodes_suited(fleet, pending, need, nodes)
    # A group that runs nowhere waits for its first node.
    instances = [0] * (wanted if done else max(wanted, 1))
    return GroupRequest(need, instances, *candidates(fleet, view, need, nodes), one_each=True)


def _nodes_suited(fleet: Fleet, pending: PendingWork, need: Need, nodes: int) -> int:
    """How many of the nodes would take an instance if they were idle."""
    idle = fleet.idle()
    group_request = GroupRequest(need, (), *candidates(fleet, idle, need, nodes), one_each=True)
    ranking = fleet.rankings.rank(idle, need, group_request.nodes)
    suited = (ranking.served | ranking.undecided).bit_count() + group_request.truncated
    if not any(rule.attribute for rule in need.distinct):
        return suited
    draft = Draft(fleet, idle, pending.live)
    return fill(draft, replace(group_request, instances=[0] * suited), suited)


def is_ruled_out(
    fleet: Fleet,
    view: View,
    pending: PendingWork,
    group_requests: Sequence[GroupRequest],
    quota_left: GpuCount | None,
) -> bool:
    """Whether quick checks show, without a search, that nothing of the job can be placed."""
    if not pending.request.demand.all_at_once:
        return not any(
            each.nodes
            and (quota_left is None or least_count(fleet.roster, each.need) <= quota_left)
            for each in group_requests
        )
    if not all(each.nodes for each in group_requests):
        return True
    if not within_quota(fleet, group_requests, quota_left):
        return True
    if not is_large(group_requests):
        return False
    return bool(count_places(Draft(fleet, view, pending.live), group_requests).short)


def gpus_wanted(fleet: Fleet, group_requests: Sequence[GroupRequest]) -> GpuCount:
    """The least that the instances can count for in a quota."""
    return sum(len(e.instances) * least_count(fleet.roster, e.need) for e in group_requests)


def within_quota(
    fleet: Fleet, group_requests: Sequence[GroupRequest], quota_left: GpuCount | None
) -> bool:
    return quota_left is None or gpus_wanted(fleet, group_requests) <= quota_left


def without_spreads(group_requests: Sequence[GroupRequest]) -> list[GroupRequest]:
    """Drops spreads, which slow placing down and never decide whether a job fits."""
    return [replace(each, need=replace(each.need, spreads=())) for each in group_requests]


def placements_of(draft: Draft, pending: PendingWork) -> tuple[Placement, ...]:
    placements = [draft.placement(pick) for pick in draft.picks]
    if len(pending.needs) > 1:
        turns = {need.group.name: turn for turn, need in enumerate(pending.needs)}
        placements.sort(key=lambda placement: turns[placement.group])
    return tuple(placements)


def proposal_of(fleet: Fleet, request: Request, plan: Plan) -> Proposal:
    roster, names = fleet.roster, {each.node for each in plan.placements}
    nodes = {name: roster.machines[roster.slots[name]].description for name in names}
    return Proposal(plan, nodes, _placed(fleet, request))


def still_valid(
    fleet: Fleet, request: Request, proposal: Proposal, most: int
) -> list[Placement] | None:
    """The placements, among the proposal's first `most`, that can still be made.

    Returns None if the job's number of live and finished instances has changed since the proposal.
    """
    if proposal.placed != _placed(fleet, request):
        return None
    if not fleet.bookings.admits(request):
        return []
    rooms, left = _Rooms(fleet, view_for(fleet, request), proposal.nodes), request.quota_left
    booking = fleet.bookings.get(request.booking or "")
    valid = []
    for placement in proposal.plan.placements[:most]:
        is_allowed = left is None or placement.gpu_count <= left
        is_allowed &= booking is None or booking.uuids.issuperset(placement.uuids)
        if is_allowed and rooms.take(placement):
            left = None if left is None else left - placement.gpu_count
            valid.append(placement)
    return valid


def _placed(fleet: Fleet, request: Request) -> int:
    return len(fleet.holdings.of_job(request.job)) + len(request.finished)


class _Rooms:
    """The room left on the nodes whose description has not changed since a proposal was made."""

    def __init__(self, fleet: Fleet, view: View, assumed: Mapping[str, NodeDescription]) -> None:
        self._roster, self._view, self._assumed = fleet.roster, view, assumed
        self._left: dict[int, Room | None] = {}

    def take(self, placement: Placement) -> bool:
        if (slot := self._roster.slots.get(placement.node)) is None:
            return False
        machine = self._roster.machines[slot]
        if slot not in self._left:
            is_same = machine.description == self._assumed[machine.name]
            self._left[slot] = self._view.rooms.get(slot) if is_same else None
        room, claim = self._left[slot], claim_of(machine, placement)
        if room is None or not room.admits(claim):
            return False
        self._left[slot] = room.less(claim)
        return True

"""Plans that are applied later than they were made, or a part at a time."""

from collections.abc import Mapping, Sequence

from msgspec import Struct

from gpuledger_agent.wire import NodeDescription
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import view_for
from scheduling.engine.snapshot.view import Room, View
from scheduling.engine.types import Placement, Plan, Request, Reservation


class Proposal(Struct, frozen=True):
    """A plan, with what it took for granted."""

    plan: Plan
    nodes: Mapping[str, NodeDescription]  # of its placements
    placed: int  # the job's instances that were live or finished

    def after(self, count: int) -> "Proposal":
        """What is left once its first placements have been applied."""
        rest = Plan(self.plan.placements[count:], self.plan.fits)
        return Proposal(rest, self.nodes, self.placed + count)


def proposal_of(fleet: Fleet, request: Request, plan: Plan) -> Proposal:
    roster, names = fleet.roster, {each.node for each in plan.placements}
    nodes = {name: roster.machines[roster.slots[name]].description for name in names}
    return Proposal(plan, nodes, _placed(fleet, request))


def still_valid(
    fleet: Fleet, request: Request, reservation: Reservation | None, proposal: Proposal, most: int
) -> list[Placement] | None:
    """Those of its first `most` placements that can be made now. None if the job has moved on."""
    if proposal.placed != _placed(fleet, request):
        return None
    rooms = _Rooms(fleet, view_for(fleet, reservation), proposal.nodes)
    quota = request.quota.left if request.quota else float("inf")
    valid = []
    for placement in proposal.plan.placements[:most]:
        if len(uuids := placement.uuids) <= quota and rooms.take(placement, uuids):
            quota -= len(uuids)
            valid.append(placement)
    return valid


def _placed(fleet: Fleet, request: Request) -> int:
    return len(fleet.holdings.of_job(request.job)) + len(request.finished)


class _Rooms:
    """What is left on the nodes that are still as a proposal found them."""

    def __init__(self, fleet: Fleet, view: View, assumed: Mapping[str, NodeDescription]) -> None:
        self._roster, self._view, self._assumed = fleet.roster, view, assumed
        self._left: dict[int, Room | None] = {}

    def take(self, placement: Placement, uuids: Sequence[str]) -> bool:
        if (slot := self._roster.slots.get(placement.node)) is None:
            return False
        machine = self._roster.machines[slot]
        if slot not in self._left:
            is_same = machine.description == self._assumed[machine.name]
            self._left[slot] = self._view.rooms.get(slot) if is_same else None
        room, cards = self._left[slot], machine.positions(uuids)
        asked = placement.cpu_mhz, placement.memory_mib, placement.disk_mib
        if room is None or cards & ~room.cards.free or not room.has(*asked):
            return False
        self._left[slot] = room.less(cards, *asked)
        return True

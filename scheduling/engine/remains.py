"""What is left of a job to place."""

from collections.abc import Hashable
from itertools import filterfalse

from msgspec import Struct, msgpack

from scheduling.engine.fleet import Fleet
from scheduling.engine.needs import Need, needs_of
from scheduling.engine.types import Placement, Request


class Remains(Struct, frozen=True):
    request: Request
    needs: tuple[Need, ...]
    live: list[Placement]
    done: dict[str, list[Placement]]  # by group: live or finished

    @property
    def key(self) -> Hashable:
        """All that bears on placing it, apart from the fleet and the quota."""
        request = self.request
        return request.demand, request.only_node, msgpack.encode((self.live, request.finished))

    @property
    def count(self) -> int:
        """Of the whole job's instances."""
        return sum(need.group.count for need in self.needs)

    def instances(self, need: Need) -> list[int] | range:
        """Of a job that is not a system job."""
        numbers = range(need.group.count)
        if need.group.name not in self.done:
            return numbers
        done = {each.instance for each in self.done[need.group.name]}
        return list(filterfalse(done.__contains__, numbers))

    def nodes_done(self, need: Need) -> set[str]:
        return {each.node for each in self.done.get(need.group.name, ())}


def remains_of(fleet: Fleet, request: Request) -> Remains:
    live = [hold.placement for hold in fleet.holdings.of_job(request.job)]
    done: dict[str, list[Placement]] = {}
    for placement in (*live, *request.finished):
        done.setdefault(placement.group, []).append(placement)
    return Remains(request, needs_of(request.demand), live, done)

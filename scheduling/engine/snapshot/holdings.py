"""What is taken, by UUID and by node name, so that it outlives any change of the nodes."""

from collections import Counter
from collections.abc import Collection, Iterable

from gpuledger_agent.wire import Gpu
from scheduling.engine.types import Hold, Placement

Amounts = tuple[int, int, int]  # CPU, memory and disk
NOTHING: Amounts = (0, 0, 0)


class Usage:
    """The sum of some placements."""

    def __init__(self, placements: Iterable[Placement] = ()) -> None:
        self.uuids: Counter[str] = Counter()
        self.amounts: dict[str, Amounts] = {}
        for placement in placements:
            self.count(placement, +1)

    def count(self, placement: Placement, sign: int) -> None:
        for uuid in placement.uuids:
            self.uuids[uuid] = self.uuids.get(uuid, 0) + sign
            if not self.uuids[uuid]:
                del self.uuids[uuid]
        cpu, memory, disk = self.amounts.pop(placement.node, NOTHING)
        amounts = (
            cpu + sign * placement.cpu_mhz,
            memory + sign * placement.memory_mib,
            disk + sign * placement.disk_mib,
        )
        if amounts != NOTHING:
            self.amounts[placement.node] = amounts


class Holdings:
    def __init__(self) -> None:
        self.usage = Usage()
        self._holds: dict[str, Hold] = {}
        self._by_job: dict[str, dict[str, Hold]] = {}
        self._by_uuid: dict[str, tuple[Hold, ...]] = {}
        # Kept while a slice is held, because a slice that vanishes no longer names its card.
        self._parents: dict[str, str] = {}
        self._held_slices: dict[str, set[str]] = {}

    def add(self, hold: Hold) -> None:
        self._holds[hold.allocation] = hold
        self._by_job.setdefault(hold.job, {})[hold.allocation] = hold
        self.usage.count(hold.placement, +1)
        for uuid in hold.placement.uuids:
            self._by_uuid[uuid] = (*self._by_uuid.get(uuid, ()), hold)

    def pop(self, allocation: str) -> Hold:
        hold = self._holds.pop(allocation)
        del self._by_job[hold.job][allocation]
        if not self._by_job[hold.job]:
            del self._by_job[hold.job]
        self.usage.count(hold.placement, -1)
        for uuid in set(hold.placement.uuids):
            if others := tuple(other for other in self._by_uuid.pop(uuid) if other is not hold):
                self._by_uuid[uuid] = others
        return hold

    def of_job(self, job: str) -> Collection[Hold]:
        return self._by_job[job].values() if job in self._by_job else ()

    def note_slices(self, gpus: Iterable[Gpu]) -> None:
        for gpu in gpus:
            if gpu.parent and gpu.uuid in self._by_uuid and gpu.uuid not in self._parents:
                self._parents[gpu.uuid] = gpu.parent
                self._held_slices.setdefault(gpu.parent, set()).add(gpu.uuid)

    def forget_slices(self, uuids: Iterable[str]) -> list[str]:
        """Returns the cards of those that were slices and are no longer held."""
        cards = []
        for uuid in uuids:
            if uuid not in self._by_uuid and (card := self._parents.pop(uuid, None)):
                cards.append(card)
                self._held_slices[card].remove(uuid)
                if not self._held_slices[card]:
                    del self._held_slices[card]
        return cards

    def blocked(self, gpus: Iterable[Gpu]) -> int:
        """The positions that are held, themselves or through their card or one of their slices."""
        held, cards = self._by_uuid, 0
        for position, gpu in enumerate(gpus):
            if gpu.uuid in held or gpu.parent in held or gpu.uuid in self._held_slices:
                cards |= 1 << position
        return cards

    def blocking(self, uuid: str, parent: str | None = None) -> Hold | None:
        family = (uuid, parent or "", *self._held_slices.get(uuid, ()))
        holds = (hold for member in family for hold in self._by_uuid.get(member, ()))
        return min(holds, key=lambda hold: hold.allocation, default=None)

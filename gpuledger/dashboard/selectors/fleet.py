"""Every node and GPU as plain values, for the map and the totals."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress, count
from typing import NamedTuple

from gpuledger.dashboard.selectors.findings import NEEDS_ATTENTION
from gpuledger.dashboard.selectors.gpus import fresh_telemetry
from gpuledger.dashboard.selectors.status import (
    MAINTENANCE,
    Status,
    earlier,
    node_state,
    rare_statuses,
    status_of_its_gpus,
)
from gpuledger_common import bulk
from inventory.models import Gpu, Node
from inventory.models.gpus import CAPACITY
from inventory.models.telemetry import UTILISATION, readings_in
from scheduling.models import Allocation, Finding, Holding

_COUNTED_APART = (Status.FREE, Status.UNMANAGED, Status.WATCHED)
_COUNTS = ("held", "out", *_COUNTED_APART)
_WHEN_HELD = {each.value: earlier(each.value, Status.HELD.value) for each in Status}


class Tile(NamedTuple):
    name: str
    datacenter: str
    note: str  # stale, finding or maintenance
    gpus: slice  # of the census's lists

    @property
    def in_trouble(self) -> bool:
        return self.note not in ("", MAINTENANCE)


@dataclass
class Census:
    """The GPUs that are capacity. There may be 80,000, so they are lists in step, not objects."""

    tiles: list[Tile] = field(default_factory=list)  # by datacenter and name, with n2 before n10
    uuids: list[str] = field(default_factory=list)
    models: list[str] = field(default_factory=list)
    statuses: list[str] = field(default_factory=list)
    holders: list[str | None] = field(default_factory=list)  # an allocation's id


@dataclass
class Tally:
    model: str = ""
    free: int = 0
    held: int = 0
    unmanaged: int = 0
    watched: int = 0
    out: int = 0  # of service, and unheld

    @property
    def total(self) -> int:
        return self.free + self.held + self.unmanaged + self.watched + self.out


def take_census() -> Census:
    """Inside a snapshot. Statuses start as their nodes', which is much quicker than each GPU's."""
    troubled = set(Finding.objects.filter(NEEDS_ATTENTION).values_list("node", flat=True))
    live = Node.objects.exclude(state=Node.State.RETIRED)
    nodes = bulk.plain(live.values_list("name", "datacenter", node_state(), status_of_its_gpus()))
    alike = (
        Gpu.objects.filter(CAPACITY).values_list("node", "model").annotate(uuids=bulk.Words("uuid"))
    )
    groups = defaultdict(list)
    for node, model, text in bulk.plain(alike):
        groups[node].append((model, text.split(" ")))
    census = Census()
    for name, datacenter, state, status in sorted(nodes, key=_place):
        first = len(census.uuids)
        for model, uuids in groups.get(name, ()):
            census.uuids += uuids
            census.models += [model] * len(uuids)
            census.statuses += [status] * len(uuids)
        note = state if state != "ready" else "finding" if name in troubled else ""
        census.tiles.append(Tile(name, datacenter, note, slice(first, len(census.uuids))))
    _add_own_statuses(census)
    return census


def _place(node: tuple[str, ...]) -> tuple[str, str, int, str]:
    name, datacenter = node[:2]
    return datacenter, name.rstrip("0123456789"), len(name), name


def _add_own_statuses(census: Census) -> None:
    uuids, ids = bulk.word_lists(Holding.objects.filter(live=True), "gpu", "allocation")
    census.holders = list(map(dict(zip(uuids, ids, strict=True)).get, census.uuids))
    pairs, rare = zip(census.statuses, census.holders, strict=True), rare_statuses()
    census.statuses = [_WHEN_HELD[status] if holder else status for status, holder in pairs]
    for at in compress(count(), map(rare.__contains__, census.uuids)):
        census.statuses[at] = earlier(census.statuses[at], rare[census.uuids[at]])


def slots(nodes: Sequence[str]) -> dict[str, int | None]:
    """By UUID, the index of each GPU on these nodes."""
    return dict(bulk.filter_in(Gpu.objects.values_list("uuid", "index"), "node", nodes))


def teams() -> dict[str | None, str]:
    """By the id of each live allocation."""
    live = Allocation.objects.filter(ended_at=None).values_list("job__team")
    rows = bulk.plain(live.annotate(ids=bulk.Words("id")))
    return {id: team for team, ids in rows for id in ids.split(" ")}


def utilisations() -> dict[str, int | None]:
    nodes = map(readings_in, fresh_telemetry().values_list("packed", flat=True))
    return {uuid: values[UTILISATION] for each in nodes for uuid, values in each.items()}


def tally_by_model(census: Census) -> list[Tally]:
    """The most numerous model first."""
    counts: dict[str, Counter[str]] = defaultdict(Counter)
    alike = Counter(zip(census.models, census.statuses, map(bool, census.holders), strict=True))
    for (model, status, held), many in alike.items():
        counts[model]["held" if held else status if status in _COUNTED_APART else "out"] += many
    tallies = [Tally(model, **each) for model, each in counts.items()]
    return sorted(tallies, key=lambda tally: (-tally.total, tally.model))


def sum_of(tallies: Sequence[Tally]) -> Tally:
    return Tally("", **{name: sum(getattr(each, name) for each in tallies) for name in _COUNTS})

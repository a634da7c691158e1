"""Nodes with their GPUs as plain values, for the map, the node list and the totals."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db.models import Q, QuerySet

from gpuledger.dashboard.selectors.gpus import Status, is_held, status
from inventory.models import Gpu, Node
from inventory.selectors import in_state
from scheduling.models import Finding


class Cell(NamedTuple):
    uuid: str
    model: str
    status: str
    held: bool


@dataclass
class Tile:
    """A node, and its GPUs that are capacity."""

    name: str
    datacenter: str
    is_stale: bool
    has_finding: bool
    cells: list[Cell] = field(default_factory=list)

    @property
    def in_trouble(self) -> bool:
        return self.is_stale or self.has_finding

    @property
    def models(self) -> list[tuple[str, int]]:
        return Counter(cell.model for cell in self.cells).most_common()


@dataclass
class Tally:
    model: str = ""
    free: int = 0
    held: int = 0
    out: int = 0  # of service, and unheld

    @property
    def total(self) -> int:
        return self.free + self.held + self.out

    def add(self, *, is_free: bool, held: bool, count: int) -> None:
        if is_free:
            self.free += count
        elif held:
            self.held += count
        else:
            self.out += count


def tiles(nodes: QuerySet[Node]) -> dict[str, Tile]:
    troubled = set(Finding.objects.filter(closed_at=None).values_list("node", flat=True))
    rows = nodes.annotate(is_stale=Q(in_state(Node.State.STALE))).order_by("datacenter", "name")
    found = {
        name: Tile(name, datacenter, bool(is_stale), name in troubled)
        for name, datacenter, is_stale in rows.values_list("name", "datacenter", "is_stale")
    }
    capacity = Gpu.objects.filter(node__in=nodes, present=True, mig_enabled=False)
    cells = capacity.annotate(status=status(), held=is_held()).order_by("node", "index", "uuid")
    for node, *cell in cells.values_list("node", *Cell._fields):
        # A node may have joined between the two queries.
        if tile := found.get(node):
            tile.cells.append(Cell(*cell))
    return found


def tally_by_model(fleet: Iterable[Tile]) -> list[Tally]:
    """The most numerous model first."""
    tallies: dict[str, Tally] = defaultdict(Tally)
    alike = Counter(cell[1:] for tile in fleet for cell in tile.cells)
    for (model, word, held), count in alike.items():
        tallies[model].model = model
        tallies[model].add(is_free=word == Status.FREE, held=held, count=count)
    return sorted(tallies.values(), key=lambda tally: (-tally.total, tally.model))


def sum_of(tallies: Sequence[Tally]) -> Tally:
    return Tally(
        free=sum(each.free for each in tallies),
        held=sum(each.held for each in tallies),
        out=sum(each.out for each in tallies),
    )

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import CharField, Count, Func, OuterRef, Q, Subquery, Value
from django.db.models.functions import Coalesce, Length
from django.db.models.lookups import Exact

from gpuledger.dashboard.listing import (
    Column,
    Filter,
    Listing,
    Rows,
    equal,
    values_of,
)
from gpuledger.dashboard.selectors.gpus import Cell, cells_of
from gpuledger_common import bulk
from inventory.models import Gpu, Node
from inventory.models.gpus import CAPACITY
from inventory.models.nodes import MAINTENANCE, WATCHED, displayed_state, watcher_of
from inventory.selectors import containing
from scheduling.models import Finding
from scheduling.status import NEEDS_ATTENTION, Status

# A name without its trailing digits. Sorting by this and then by length puts n2 before n10.
_STEM = Func("name", Value("0123456789"), function="RTRIM", output_field=CharField())
_FLAGS = {"cordoned": Q(cordoned=True), "watched": WATCHED}


class NodeRow(NamedTuple):
    name: str
    state: str
    cordoned: bool
    watched_by: str
    datacenter: str
    pool: str
    source: str
    polled_at: datetime | None
    findings: int  # that need attention
    cells: list[Cell]

    @property
    def gpus(self) -> int:
        return len(self.cells)

    @property
    def free(self) -> int:
        return sum(cell.status == Status.FREE for cell in self.cells)

    @property
    def models(self) -> list[str]:
        counts = Counter(cell.model for cell in self.cells)
        return [f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in counts.most_common()]


def _rows(names: Sequence[str]) -> list[NodeRow]:
    columns = Node.objects.values_list(
        *("name", displayed_state(), "cordoned", "datacenter", "pool", "source", "agent__read_at"),
        *("watch_override", "mirror", "scheduler"),
    )
    rows = bulk.filter_in(columns, "pk", names)
    counts = Finding.objects.filter(NEEDS_ATTENTION).values_list("node").annotate(Count("pk"))
    cells, findings = cells_of(names), dict(bulk.filter_in(counts, "node", names))
    found = {}
    for name, state, cordoned, *others, override, mirror, scheduler in rows:
        first = name, state, cordoned, watcher_of(override, mirror, scheduler)
        found[name] = NodeRow._make((*first, *others, findings.get(name, 0), cells[name]))
    return [found[name] for name in names]


def _in_state(nodes: Rows, state: str) -> Rows:
    return nodes.filter(_FLAGS.get(state, Exact(displayed_state(), state)))


def _gpu_count() -> Coalesce:
    """A subquery, because a join would also slow the query that counts the list's rows."""
    its = Gpu.objects.filter(CAPACITY, node=OuterRef("pk"))
    return Coalesce(Subquery(its.values("node").annotate(count=Count("*")).values("count")), 0)


def search(nodes: Rows, text: str) -> Rows:
    return nodes.filter(containing(text, "name") | Q(datacenter=text) | Q(pool=text))


NODES = Listing(
    name="nodes",
    everything=lambda: Node.objects.order_by(_STEM, Length("name"), "name"),
    search=search,
    hint="Name, datacenter or pool",
    filters=(
        Filter("state", _in_state, [*Node.State.values, MAINTENANCE, *_FLAGS]),
        equal("datacenter", "datacenter", menu=values_of(Node.objects.all(), "datacenter")),
        equal("source", "source", choices=Node.Source.values),
        equal("pool", "pool"),
    ),
    columns=(
        Column("Name", "name"),
        Column("State", displayed_state),
        Column("GPUs", _gpu_count),
        Column("Free", "", "number optional"),
        Column("Models", "", "optional"),
        Column("Datacenter", "datacenter", "optional"),
        Column("Pool", "pool", "optional"),
        Column("Source", "source", "optional"),
        Column("Last good poll", "agent__read_at", "optional"),
    ),
    rows=_rows,
    exported=(*NodeRow._fields[:-1], "gpus", "free", "models"),
)

from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from django.db.models import Count, Exists, OuterRef, Q, Subquery
from django.db.models.functions import Coalesce
from django.db.models.lookups import Exact

from gpuledger.dashboard.listing import (
    Column,
    Filter,
    Listing,
    Rows,
    equal,
    if_gpus_are_named,
    values_of,
)
from gpuledger.dashboard.lists.gpus import all_models
from gpuledger.dashboard.selectors.gpus import Cell, cells_of
from gpuledger_common import bulk
from gpuledger_common.name_order import spelt
from inventory.models import Gpu, Node
from inventory.models.gpus import CAPACITY
from inventory.models.nodes import BY_NAME, MAINTENANCE, WATCHED, displayed_state, watcher_of
from inventory.selectors import containing, nodes_with
from scheduling.models import Finding
from scheduling.status import NEEDS_ATTENTION, Status

_FLAGS = {
    "cordoned": Q(cordoned=True),
    "watched": WATCHED,
    "not retired": ~Q(state=Node.State.RETIRED),
}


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
    def model_counts(self) -> list[tuple[str, int]]:
        return Counter(cell.model for cell in self.cells).most_common()

    @property
    def models(self) -> list[str]:
        return [f"{count} \N{MULTIPLICATION SIGN} {model}" for model, count in self.model_counts]


def _rows(names: Sequence[str]) -> list[NodeRow]:
    columns = Node.objects.values_list(
        *("name", displayed_state(), "cordoned", "datacenter", "pool", "source", "agent__read_at"),
        *("watch_override", "mirror_kind", "scheduler"),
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


def _with_model(nodes: Rows, model: str) -> Rows:
    return nodes.filter(pk__in=Gpu.objects.filter(model=model, present=True).values("node"))


def search(text: str) -> Q:
    return containing(text, "name") | Q(datacenter__iexact=text) | Q(pool__iexact=text)


def _search_models_too(text: str) -> Q:
    models = [model for model in all_models() if text.casefold() in model.casefold()]
    having = Gpu.objects.filter(CAPACITY, node=OuterRef("pk"), model__in=models)
    return search(text) | Q(Exists(having))


def _in_pool(nodes: Rows, pool: str) -> Rows:
    return nodes.filter(pool=spelt(pool, values_of(Node.objects.all(), "pool")()))


NODES = Listing(
    name="nodes",
    everything=lambda: Node.objects.order_by(*BY_NAME),
    search=_search_models_too,
    about_gpus=if_gpus_are_named(nodes_with),
    hint="Name, datacenter, pool or GPU",
    filters=(
        Filter("state", _in_state, [*Node.State.values, MAINTENANCE, *_FLAGS]),
        Filter("model", _with_model, menu=all_models),
        equal("datacenter", "datacenter", menu=values_of(Node.objects.all(), "datacenter")),
        equal("source", "source", choices=Node.Source.values),
        Filter("pool", _in_pool),
    ),
    columns=(
        Column("Name", BY_NAME),
        Column("State", displayed_state),
        Column("GPUs", _gpu_count),
        Column("Free", "", "number"),
        Column("Models"),
        Column("Datacenter", "datacenter", is_name=True),
        Column("Pool", "pool", is_name=True),
        Column("Source", "source"),
        Column("Last good poll", "agent__read_at"),
    ),
    rows=_rows,
    exported=(*NodeRow._fields[:-1], "gpus", "free", "models"),
)

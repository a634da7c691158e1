"""GPUs as their tables show them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from django.db.models import Exists, F, OuterRef, QuerySet

from audit import bulk
from gpuledger.dashboard.selectors.status import gpu_status
from gpuledger_agent.wire import Reading
from inventory.models import Gpu, Node, Telemetry
from inventory.models.gpus import CAPACITY
from inventory.selectors import in_state
from scheduling.models import Holding


class Holder(NamedTuple):
    allocation: str
    job: str
    name: str
    team: str
    submitter: str
    scheduler: str


class GpuRow(NamedTuple):
    uuid: str
    status: str
    node: str
    slot: int | None  # its index
    model: str
    memory_mib: int | None
    serial: str | None
    asset_tag: str
    parent: str | None
    present: bool
    cordoned: bool
    group: str
    holders: list[Holder]  # another scheduler may give it to several
    utilisation: int | None
    memory_used_mib: int | None

    @property
    def held_by(self) -> list[str]:
        return [holder.name for holder in self.holders]

    @property
    def team(self) -> list[str]:
        return sorted({holder.team for holder in self.holders if holder.team})


class Cell(NamedTuple):
    """A GPU that is capacity, as the list of nodes draws it."""

    model: str
    status: str


_COLUMNS = (
    *("uuid", "status", "node", "index", "model", "memory_mib", "serial", "asset_tag"),
    *("parent", "present", "cordoned", "group"),
)


def gpu_rows(gpus: QuerySet[Gpu]) -> list[GpuRow]:
    listed = list(gpus.annotate(status=gpu_status()).values_list(*_COLUMNS))
    holders = all_holders(uuid for uuid, *_ in listed)
    readings = _readings({node for _, _, node, *_ in listed})
    rows = []
    for row in listed:
        uuid, _, node, *_ = row
        now = readings.get(node, {}).get(uuid) or Reading(uuid)
        rows.append(GpuRow._make((*row, holders[uuid], now.utilisation, now.memory_used_mib)))
    return rows


def rows_for(uuids: Sequence[str]) -> list[GpuRow]:
    found = {row.uuid: row for row in gpu_rows(Gpu.objects.filter(pk__in=uuids))}
    return [found[uuid] for uuid in uuids if uuid in found]


def cells_of(nodes: Sequence[str]) -> dict[str, list[Cell]]:
    """In the order of their indexes."""
    gpus = Gpu.objects.filter(CAPACITY).order_by(F("index").asc(nulls_first=True), "uuid")
    found: dict[str, list[Cell]] = {name: [] for name in nodes}
    for node, *cell in bulk.among(gpus.values_list("node", "model", gpu_status()), "node", nodes):
        found[node].append(Cell(*cell))
    return found


def all_holders(uuids: Iterable[str]) -> dict[str, list[Holder]]:
    of_job = (f"allocation__job__{name}" for name in Holder._fields[2:])
    live = Holding.objects.filter(live=True).order_by("allocation")
    rows = live.values_list("gpu", "allocation", "allocation__job", *of_job)
    found: dict[str, list[Holder]] = defaultdict(list)
    for uuid, *holder in bulk.among(rows, "gpu", uuids):
        found[uuid].append(Holder(*holder))
    return found


def fresh_telemetry() -> QuerySet[Telemetry]:
    """A stale node's last readings say nothing of now."""
    ready = Node.objects.filter(in_state(Node.State.READY), pk=OuterRef("node"))
    return Telemetry.objects.filter(Exists(ready))


def _readings(nodes: Iterable[str]) -> dict[str, dict[str, Reading]]:
    rows = bulk.among(fresh_telemetry().only("packed"), "node", nodes)
    return {row.node_id: row.readings for row in rows}


def by_group(rows: Iterable[GpuRow]) -> list[list[GpuRow]]:
    """Cards in their groups, each followed by its slices."""
    by_uuid = {row.uuid: row for row in rows}

    def card(row: GpuRow) -> GpuRow:
        return by_uuid.get(row.parent or "", row)

    def place(row: GpuRow) -> tuple[object, ...]:
        its = card(row)
        of_card = its.model, its.group, not its.present, its.slot or 0, its.uuid
        return *of_card, row is not its, row.slot or 0, row.uuid

    ordered = sorted(by_uuid.values(), key=place)
    return [list(members) for _, members in groupby(ordered, lambda row: card(row).group)]

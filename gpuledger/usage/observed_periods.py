"""When each node was observed, and when it should have been but was not."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q

from audit import trail
from gpuledger.usage.models import Watch
from gpuledger.usage.scope import Scope
from gpuledger_common import bulk, ledger_time
from inventory.models import Gpu, Node
from inventory.selectors import groups_of
from scheduling.selectors import polls_run_out_before


class Span(NamedTuple):
    start: float
    end: float


class Gap(NamedTuple):
    start: float
    end: float
    gpus: list[str]


def on_nodes_observed(
    *, changed: Collection[str], lapsed: Mapping[str, datetime], **signal: Any
) -> None:
    """A node's first poll, and its first after a gap, are always among `changed`."""
    current = list(bulk.filter_in(Watch.objects.filter(ended_at=None), "node", changed))
    _end([(each, lapsed[each.node_id]) for each in current if each.node_id in lapsed])
    unbroken = {each.node_id for each in current if not each.ended_at}
    _begin({*changed} - unbroken)


def on_gpus_changing(*, stored: Mapping[str, Gpu], rows: Sequence[Gpu], **signal: Any) -> None:
    """Splits any gap that is under way, so that its past counts the GPUs that the node had then."""
    nodes = {each.node_id for row in rows for each in (row, stored.get(row.uuid, row))}
    silent = Watch.objects.filter(ended_at=None, node__observed_at__lt=polls_run_out_before())
    gaps = list(bulk.filter_in(silent.select_related("node"), "node", nodes))
    _end([(each, each.node.observed_at) for each in gaps])
    _begin(each.node_id for each in gaps)


def on_nodes_changed(*, names: Sequence[str], **signal: Any) -> None:
    of_retired = Watch.objects.filter(ended_at=None, node__state=Node.State.RETIRED)
    rows = bulk.filter_in(of_retired.select_related("node"), "node", names)
    _end([(each, each.node.observed_at) for each in rows])


def _begin(nodes: Iterable[str]) -> None:
    Watch.objects.bulk_create([Watch(node_id=name, started_at=trail.now()) for name in nodes])


def _end(ended: Sequence[tuple[Watch, datetime | None]]) -> None:
    """Ends these watches. Each comes with the time of its node's last poll."""
    gpus = _capacity(watch.node_id for watch, _ in ended)
    for watch, last in ended:
        watch.ended_at = trail.now()
        watch.lapsed_at = watch.lapsed_at or _lapse(watch.started_at, last, trail.now())
        watch.gpus = " ".join(gpus[watch.node_id])
        watch.save(update_fields=["lapsed_at", "ended_at", "gpus"])


def _lapse(started_at: datetime, last_poll: datetime | None, now: datetime) -> datetime:
    """When a watch's evidence expired. A watch that only continues a gap lapses as it starts."""
    runs_out = last_poll + ledger_time.evidence_lifetime() if last_poll else now
    return min(max(runs_out, started_at), now)


def _capacity(nodes: Iterable[str]) -> dict[str, list[str]]:
    return {
        node: [uuid for uuids in groups.values() for uuid in uuids]
        for node, groups in groups_of(list(nodes)).items()
    }


def coverage(scope: Scope) -> tuple[dict[str, list[Span]], dict[str, list[Gap]]]:
    """The periods in which each node was observed, and the gaps between them, oldest first."""
    rows = Watch.objects.filter(
        Q(ended_at=None) | Q(ended_at__gt=scope.start), started_at__lt=scope.end
    )
    columns = ("node", "started_at", "lapsed_at", "ended_at", "gpus", "node__observed_at")
    found = (rows.filter(node=scope.node) if scope.node else rows).values_list(*columns)
    observed: dict[str, list[Span]] = defaultdict(list)
    gaps: dict[str, list[Gap]] = defaultdict(list)
    silent: dict[str, float] = {}
    for node, started_at, lapsed_at, ended_at, gpus, last_poll in found.order_by("started_at"):
        lapsed = (lapsed_at or _lapse(started_at, last_poll, scope.end)).timestamp()
        observed[node].append(Span(started_at.timestamp(), lapsed))
        if ended_at:
            gaps[node].append(Gap(lapsed, ended_at.timestamp(), gpus.split()))
        elif lapsed < scope.end.timestamp():
            silent[node] = lapsed
    for node, uuids in _capacity(silent).items():
        gaps[node].append(Gap(silent[node], scope.end.timestamp(), uuids))
    return observed, gaps

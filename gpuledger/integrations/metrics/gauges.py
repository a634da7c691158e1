"""Every figure is read from the database at the scrape, so all web processes agree."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import product
from typing import Any, NamedTuple

from django.db.models import Case, Count, Min, OuterRef, Q, Subquery, Value, When
from django.db.models.functions import Coalesce, Greatest

from gpuledger.integrations.alerts.models import Route
from gpuledger.integrations.alerts.selectors import backlogs
from gpuledger.integrations.metrics import bookings, dcgm
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_common import ledger_time
from gpuledger_common.transactions import consistent_read
from inventory.models import Agent, Gpu, Node
from inventory.models.gpus import DEGRADED, MISSING
from inventory.models.nodes import displayed_state
from scheduling.models import Allocation, Finding, Holding, Job
from scheduling.models.allocations import FRACTION
from scheduling.models.bookings import Booking
from scheduling.selectors import owner_of_job, with_verdict
from scheduling.status import ON_NODE_IN_MAINTENANCE, OPEN, Status, fleet_verdicts, gpu_status
from scheduling.verification.rules.types import Kind, Severity, Verdict

FINDING_STATUSES = ("active", "acknowledged", "maintenance")


class Gauge(NamedTuple):
    name: str
    help: str
    labels: Sequence[str]
    samples: Iterable[tuple[Sequence[str], float]]


def gauges(*, each_gpu: bool) -> Iterator[Gauge]:
    yield from _gpus(each_gpu)
    yield from _nodes()
    yield _findings()
    yield _verdicts()
    yield from _queue()
    yield from _bookings()
    yield _preemptions()
    yield _mirrors()
    yield from _routes()


def _gpus(each_gpu: bool) -> Iterator[Gauge]:
    # Slices come and go by design, so absent slices are left out or they would pile up.
    listed = Gpu.objects.exclude(node__state=Node.State.RETIRED).filter(
        Q(present=True) | Q(MISSING, parent=None)
    )
    rows = list(listed.values_list("uuid", "node", "model", gpu_status()))
    counts = Counter(row[2:] for row in rows)
    keys = product(sorted({model for model, _ in counts}), Status)
    yield Gauge("gpus", "GPUs in each state.", ("model", "state"), ((k, counts[k]) for k in keys))
    degraded = Gpu.objects.filter(DEGRADED, present=True).values_list("uuid", "node", "model")
    about = "1 for each card that works worse than it should."
    yield Gauge("gpu_degraded", about, ("uuid", "node", "model"), ((row, 1) for row in degraded))
    shares = Holding.objects.filter(live=True, memory_mib__isnull=False)
    parts = list(shares.values_list("gpu", "allocation", "gpu__model", FRACTION))
    yield _unshared(parts)
    if each_gpu:
        labels = ("uuid", "node", "model", "state")
        yield Gauge("gpu_state", "1, with the GPU's state.", labels, ((row, 1) for row in rows))
        yield _holders()
        about = "The part of its card's memory that each share has."
        samples = ((row[:2], round(row[3], 6)) for row in parts)
        yield Gauge("gpu_share", about, ("uuid", "allocation"), samples)


def _unshared(shares: Sequence[tuple[str, str, str, float]]) -> Gauge:
    """A card with any share on it has the state `held`, though the rest of it is on offer."""
    left = Counter(model for _, model in {(row[0], row[2]) for row in shares})
    samples = {model: float(count) for model, count in left.items()}
    for _, _, model, part in shares:
        samples[model] -= part
    about = "Of the cards that have shares, the part that no share has, in whole cards."
    rounded = (((model,), abs(round(gpus, 6))) for model, gpus in sorted(samples.items()))
    return Gauge("gpus_unshared", about, ("model",), rounded)


def _holders() -> Gauge:
    # Prometheus keeps the label `job` for itself.
    labels = ("uuid", "allocation", "job_name", "team", "owner", "verdict", *dcgm.LABELS)
    slices = dcgm.labels_of_slices()
    rows = {(*row, *slices.get(row[0], (row[0], ""))): 1 for row in _live_holdings()}
    return Gauge("gpu_holder", "1 for each holder of a GPU.", labels, rows.items())


@consistent_read()
def _live_holdings() -> list[tuple[str, ...]]:
    """The GPU, allocation, job name, team, owner and verdict of every live holding.

    A join would look up an allocation and its job again for each of its GPUs.
    """
    lapsed = When(with_verdict(Verdict.UNVERIFIED), then=Value(Verdict.UNVERIFIED.value))
    live = Allocation.objects.filter(ended_at=None).values_list(
        "id", "job__name", "job__team", owner_of_job("job__"), Case(lapsed, default="verdict")
    )
    by_id = {row[0]: row for row in live}
    holdings = Holding.objects.filter(live=True).values_list("gpu", "allocation")
    return [(uuid, *by_id[id]) for uuid, id in holdings]


def _nodes() -> Iterator[Gauge]:
    live = Node.objects.exclude(state=Node.State.RETIRED)
    rows = live.values_list("name", "source", displayed_state())
    labels = ("node", "source", "state")
    yield Gauge("node_state", "1, with the node's state.", labels, ((row, 1) for row in rows))
    polls = Agent.objects.filter(node__in=live).values_list("node", "read_at")
    now = ledger_time.now()
    yield Gauge(
        "node_poll_age_seconds",
        "Time since the node's last good poll. +Inf if it has had none.",
        ("node",),
        (((node,), _age(now, read_at) if read_at else math.inf) for node, read_at in polls),
    )


def _findings() -> Gauge:
    standing = Case(
        When(ON_NODE_IN_MAINTENANCE, then=Value("maintenance")),
        When(acknowledged_at__isnull=False, then=Value("acknowledged")),
        default=Value("active"),
    )
    labels = ("kind", "severity", "status")
    rows = Finding.objects.filter(OPEN).annotate(status=standing).values_list(*labels)
    counts: dict[Any, int] = dict.fromkeys(product(Kind, Severity, FINDING_STATUSES), 0)
    counts |= {tuple(key): count for *key, count in rows.annotate(Count("id"))}
    return Gauge("open_findings", "Findings that are open.", labels, counts.items())


def _verdicts() -> Gauge:
    counts = fleet_verdicts()
    samples = (((verdict.value,), getattr(counts, verdict)) for verdict in Verdict)
    return Gauge("allocations", "Live allocations by verdict.", ("verdict",), samples)


def _queue() -> Iterator[Gauge]:
    # A job that awaits its booking is not waiting for lack of cards.
    queued = Job.objects.filter(in_queue=True, state=Job.State.QUEUED)
    booked_from = Booking.objects.filter(pk=OuterRef("booking")).values("starts_at")
    joined = Coalesce("requeued_at", "submitted_at")
    began = Case(When(booking="", then=joined), default=Greatest(joined, Subquery(booked_from)))
    depth, since = queued.aggregate(depth=Count("id"), since=Min(began)).values()
    yield Gauge("queue_depth", "Jobs that wait with nothing placed.", (), [((), depth)])
    wait = _age(ledger_time.now(), since)
    yield Gauge("queue_wait_seconds", "The age of the oldest of them.", (), [((), wait)])


def _bookings() -> Iterator[Gauge]:
    states = (((state,), count) for state, count in bookings.by_state().items())
    yield Gauge("bookings", "Bookings that have not ended.", ("state",), states)
    gpus = (((state,), count) for state, count in bookings.gpus_now().items())
    yield Gauge("booked_gpus", "GPUs that are booked for now.", ("state",), gpus)


def _preemptions() -> Gauge:
    lately = Allocation.objects.filter(ended_at__gt=ledger_time.now() - timedelta(hours=1))
    count = lately.filter(ending=Allocation.Ending.PREEMPTED).count()
    return Gauge("recent_preemptions", "Allocations preempted in the last hour.", (), [((), count)])


def _mirrors() -> Gauge:
    samples = (((each.name,), int(each.state == Mirror.State.OK)) for each in Mirror.objects.all())
    return Gauge("mirror_up", "1 if the mirror is up to date.", ("mirror",), samples)


def _routes() -> Iterator[Gauge]:
    errors, waiting = dict(Route.objects.values_list("name", "error")), backlogs()
    now = ledger_time.now()
    backlog = {name: waiting.get(name, (0, now)) for name in errors}
    yield Gauge(
        "alert_route_failing",
        "1 if the route's last try failed.",
        ("route",),
        (((name,), int(bool(error))) for name, error in errors.items()),
    )
    yield Gauge(
        "alert_backlog",
        "Messages that wait in the outbox.",
        ("route",),
        (((name,), count) for name, (count, _) in backlog.items()),
    )
    yield Gauge(
        "alert_backlog_age_seconds",
        "The age of the oldest of them.",
        ("route",),
        (((name,), _age(now, since)) for name, (_, since) in backlog.items()),
    )


def _age(now: datetime, since: datetime | None) -> float:
    return round(max(0.0, (now - since).total_seconds()), 3) if since else 0.0

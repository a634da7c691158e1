from datetime import timedelta

from django.db.models import Q
from django.http import HttpResponse, HttpResponseBase
from django.shortcuts import render

from gpuledger.api.gpus import vendor_report_file
from gpuledger.dashboard.actions import offers
from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.lists import allocations
from gpuledger.dashboard.lists.gpus import GPUS
from gpuledger.dashboard.pictures import charts
from gpuledger.dashboard.selectors import events, findings, gpus
from gpuledger_common import ledger_time
from inventory.health import readings
from inventory.models import Gpu
from inventory.selectors import card_of, family, get_gpu
from scheduling.acting.status import actions_on, watching_of
from scheduling.bookings.selectors import LIVE
from scheduling.events import AllocationEvent
from scheduling.models import Allocation, Occupation
from scheduling.status import OPEN

SPANS = {"6 hours": 6, "24 hours": 24, "7 days": 7 * 24, "28 days": 28 * 24}
DEFAULT_SPAN = "24 hours"
EVENTS_SHOWN = 25
# Every allocation causes these events, which would crowd out the card's own history.
ROUTINE = Q(kind__in=(AllocationEvent.SEEN, AllocationEvent.STOPPING)) | (
    Q(kind=AllocationEvent.VERDICT) & ~Q(before__contains="drift") & ~Q(after__contains="drift")
)


@page
def list_gpus(request: Request) -> HttpResponseBase:
    return GPUS.respond(request)


@page
def show_gpu(request: Request, uuid: str) -> HttpResponse:
    gpu = get_gpu(uuid)
    card = card_of(gpu) if gpu.parent else gpu
    shown = Gpu.objects.filter(Q(uuid=gpu.uuid) | Q(parent=gpu.uuid, present=True, node=gpu.node))
    [(row, *slices)] = gpus.by_group(gpus.rows_for(shown.values_list("pk", flat=True)))
    nearby = findings.worst_first().filter(OPEN, node=gpu.node_id)
    context = {
        "gpu": gpu,
        "node": gpu.node,
        "card": card,
        "row": row,
        "slices": slices,
        "has_held_slices": any(each.holders for each in slices),
        "reading": readings.latest_reading(gpu),
        "memory_used_mib": gpus.memory_used_mib(row, slices),
        "occupation": Occupation.objects.filter(gpu=gpu, ended_at=None).first(),
        "booking": LIVE.filter(cards__gpu=gpu).order_by("starts_at").first(),
        "watching": watching_of([gpu.node]).get(gpu.node_id),
        "scheduler_actions": actions_on(gpu.node_id, gpu=gpu.uuid),
        "actions": list(offers.for_gpu(gpu, card, request.user.actor)),
        "findings": [finding for finding in nearby if gpu.uuid in finding.gpus],
        "allocations": allocations.excerpt(5, gpu=gpu.uuid),
        "events": events.matching({"gpu": gpu.uuid}).exclude(ROUTINE)[:EVENTS_SHOWN],
    }
    return render(request, "dashboard/gpu.html", context | _charts(gpu, request.GET.get("span")))


@page
def download_vendor_report(request: Request, uuid: str) -> HttpResponse:
    return vendor_report_file(uuid)


def _charts(gpu: Gpu, span: str | None) -> dict[str, object]:
    span = span or DEFAULT_SPAN
    now = ledger_time.now()
    window = charts.Window(now - timedelta(hours=SPANS[span]), now)
    means = readings.gpu_series(gpu, since=window.start)
    overlapping = Q(ended_at=None) | Q(ended_at__gt=window.start)
    held = Allocation.objects.filter(overlapping, holdings__gpu__in=family([gpu.uuid]))
    columns = "id", "job__name", "started_at", "ended_at", "ever_drifted"
    periods = map(charts.HeldPeriod._make, held.order_by("number").distinct().values_list(*columns))
    return {
        "span": span,
        "spans": list(SPANS),
        "charts": charts.of_readings(window, means, gpu.memory_mib),
        "holder_strips": charts.holder_strips(window, periods),
        "time_axis": charts.time_axis(window),
    }

from django.http import HttpResponse
from django.shortcuts import render

from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.selectors import findings, fleet, jobs
from gpuledger.dashboard.selectors.gpus import Status
from inventory.models import Node
from inventory.selectors import in_state

# The rest of each is one link away.
FINDINGS_SHOWN = 4
ROWS_SHOWN = 5
MODELS_SHOWN = 16
LEGEND = (Status.FREE, Status.HELD, Status.DRIFT, Status.FAULTY, Status.CORDONED, Status.UNKNOWN)


@page
def overview(request: Request) -> HttpResponse:
    # First, since explaining the queue also serves it.
    queue = jobs.job_rows(jobs.queue()[:ROWS_SHOWN])
    open_findings = findings.worst_first().filter(closed_at=None)
    stale = Node.objects.filter(in_state(Node.State.STALE)).select_related("agent")
    tiles = list(fleet.tiles(Node.objects.exclude(state=Node.State.RETIRED)).values())
    tallies = fleet.tally_by_model(tiles)
    context = {
        "cards": findings.cards(open_findings[:FINDINGS_SHOWN]),
        "finding_count": open_findings.count(),
        "stale": stale.order_by("name")[:ROWS_SHOWN],
        "stale_count": sum(tile.is_stale for tile in tiles),
        "tiles": tiles,
        "legend": LEGEND,
        "tallies": tallies[:MODELS_SHOWN],
        "other_models": fleet.sum_of(tallies[MODELS_SHOWN:]),
        "all_models": fleet.sum_of(tallies),
        "verdicts": jobs.fleet_verdicts(),
        "waiting": [row for row in queue if row.why],
        "more_in_queue": max(0, jobs.queue().count() - ROWS_SHOWN),
    }
    return render(request, "dashboard/home.html", context)

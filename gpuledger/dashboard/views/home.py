from django.http import HttpResponse
from django.shortcuts import render

from accounts.roles import Actor
from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.pictures import fleet_map, map_colours
from gpuledger.dashboard.selectors import comparisons, findings, fleet, jobs
from gpuledger.integrations.alerts.selectors import failing_routes
from gpuledger.integrations.mirrors.selectors import troubled_mirrors
from gpuledger_common.transactions import consistent_read
from inventory.models import Node
from scheduling.status import NEEDS_ATTENTION, fleet_verdicts

# The home page shows this many rows of each list, and links to the rest.
ROWS_SHOWN = 4
QUEUE_SHOWN = STALE_SHOWN = 3


@page
def overview(request: Request) -> HttpResponse:
    queue = jobs.queued(jobs.without_text())
    waiting = jobs.job_rows(queue[:QUEUE_SHOWN], request.user.actor)
    colour = request.GET.get("colour", "")
    colour = colour if colour in map_colours.COLOURINGS else map_colours.BY_STATE
    with consistent_read():
        fleet_now = fleet.read_overview()
        picture = fleet_map.draw(fleet_now, colour, request.GET.get("around", ""))
    tiles, tallies = fleet_now.tiles, fleet.tally_by_model(fleet_now)
    context = {
        "node_count": len(tiles),
        "all_ready": not any(tile.note for tile in tiles),
        "map": picture,
        "colour": colour,
        "colours": list(map_colours.COLOURINGS),
        "tallies": tallies[: fleet.MODELS_SHOWN],
        "other_models": fleet.sum_of(tallies[fleet.MODELS_SHOWN :]),
        "all_models": fleet.sum_of(tallies),
        "verdicts": fleet_verdicts(),
        "waiting": [row for row in waiting if row.why],
        "queue_length": queue.count(),
    }
    stale = [tile.name for tile in tiles if tile.note == Node.State.STALE]
    return render(request, "dashboard/home.html", context | _problems(stale, request.user.actor))


def _problems(stale: list[str], viewer: Actor) -> dict[str, object]:
    pressing = list(findings.worst_first().filter(NEEDS_ATTENTION)[:ROWS_SHOWN])
    lead = pressing[0] if pressing else None
    is_drift = lead and lead.allocation and lead.kind in ("mismatch", "constraint", "access_lost")
    return {
        "summary": findings.summary(),
        "findings": pressing,
        "comparison": comparisons.of_finding(lead, None, viewer) if lead and is_drift else None,
        "stale": stale[:STALE_SHOWN],
        "stale_count": len(stale),
        "mirrors": troubled_mirrors(),
        "routes": failing_routes(),
    }

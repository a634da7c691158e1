from urllib.parse import urlencode

from django.http import HttpResponse
from django.shortcuts import render

from gpuledger.api.exports import TABLES
from gpuledger.dashboard.forms import EventFilter
from gpuledger.dashboard.http import PAGE_SIZE, Request, page
from gpuledger.dashboard.selectors import events


@page
def list_events(request: Request) -> HttpResponse:
    """Pages go by event number: the trail is too long to count, and grows at the top."""
    form = EventFilter(request.GET)
    found = list(events.matching(form.cleaned_data)[: PAGE_SIZE + 1]) if form.is_valid() else []
    bounds = {"from": form.cleaned_data.get("since"), "to": form.cleaned_data.get("until")}
    context = {
        "form": form,
        "events": found[:PAGE_SIZE],
        "older_than": found[-2].number if len(found) > PAGE_SIZE else None,
        "exports": list(TABLES),
        "period": urlencode({name: at.isoformat() for name, at in bounds.items() if at}),
    }
    return render(request, "dashboard/audit.html", context)

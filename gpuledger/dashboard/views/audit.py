from urllib.parse import urlencode

from django.http import HttpResponseBase
from django.shortcuts import render

from audit.chain import HASHED_FIELDS
from gpuledger.dashboard.forms import EventFilter, HolderQuestion
from gpuledger.dashboard.http import Request, page
from gpuledger.dashboard.listing import PAGE_SIZE, csv_file, wants_csv
from gpuledger.dashboard.selectors import events, past_holders
from gpuledger_common import ledger_time

EXPORTS = ("events", "allocations", "findings", "gpus")


@page
def list_events(request: Request) -> HttpResponseBase:
    """Pages go by event number: the trail is too long to count, and grows at the top."""
    form = EventFilter(request.GET)
    matches = events.matching(form.cleaned_data) if form.is_valid() else events.matching({}).none()
    if wants_csv(request) and form.is_valid():
        return csv_file("events", (*HASHED_FIELDS, "hash"), events.in_batches(matches))
    if before := request.GET.get("before"):
        matches = matches.filter(number__lt=before)
    found = list(matches[: PAGE_SIZE + 1])
    bounds = {"from": form.cleaned_data.get("since"), "to": form.cleaned_data.get("until")}
    context = {
        "form": form,
        "events": found[:PAGE_SIZE],
        "older_than": found[-2].number if len(found) > PAGE_SIZE else None,
        "exports": EXPORTS,
        "period": urlencode({name: at.isoformat() for name, at in bounds.items() if at}),
    }
    return render(request, "dashboard/audit.html", context | _who_had_it(request))


def _who_had_it(request: Request) -> dict[str, object]:
    question = HolderQuestion(request.GET if request.GET.get("holder_of") else None)
    if not question.is_valid():
        return {"question": question}
    gpu, at = question.cleaned_data["holder_of"], question.cleaned_data["at"] or ledger_time.now()
    return {"question": question, "answer": past_holders.who_had(gpu, at)}

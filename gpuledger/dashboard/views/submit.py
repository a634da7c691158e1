import re
from itertools import chain
from typing import NamedTuple
from urllib.parse import urlencode

from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from gpuledger.dashboard.forms import JobForm, PastedJobForm, ShortJobForm
from gpuledger.dashboard.http import Request, page, refusal_shown_in, wants_fragment
from gpuledger.dashboard.listing import values_of
from gpuledger.dashboard.selectors.jobs import funnels
from gpuledger.integrations.nomad import comparison
from gpuledger_common.errors import Refusal
from inventory.models import GpuGroup
from scheduling.placement import submission
from scheduling.placement.deduplication import Outcome
from scheduling.starting.requests import StartRequest, why_nothing_starts
from scheduling.turns.policy import policy
from scheduling.turns.wording import span

_LINE = re.compile(r"\bline (\d{1,9})(?:, column (\d{1,9}))?")
_FIRST_KEY = re.compile(r"[\"'`](\w+)[\"'`]|^[\w.\[\]]*?(\w+)(?:\[\d+\])?:")
CONTEXT_LINES = 2
MAX_SHOWN = 200


class Place(NamedTuple):
    line: int
    column: int
    excerpt: list[tuple[int, str]]


@page
def submit_job(request: Request) -> HttpResponse:
    """Plans unless told to submit, so that a stray Enter changes nothing."""
    is_pasted = "paste" in request.GET
    typed, booking = request.POST.dict(), request.GET.get("on_booking")
    if wants_fragment(request):
        typed["name"] = typed.get("name") or "unnamed"  # a preview does not need a name
    form = (PastedJobForm if is_pasted else ShortJobForm)(
        typed or None, initial={"booking": booking}
    )
    rules = policy()
    if not is_pasted and (limit := rules.default_time_limit or rules.max_time_limit):
        form.fields["time_limit"].widget.attrs["placeholder"] = f"{span(limit)}, by the policy"
    context: dict[str, object] = {"form": form, "is_pasted": is_pasted}
    context["nothing_starts"] = not typed.get("via") and why_nothing_starts(request.user.actor)
    if form.is_valid():
        source = form.job_source()
        with refusal_shown_in(form):
            # htmx adds the button that has the focus, even to a preview.
            if typed.get("do") == "submit" and not wants_fragment(request):
                return _submit(request, form)
            context |= _preview(request, form)
        if is_pasted and form.errors:
            context["place"] = place_of(" ".join(map(str, chain(*form.errors.values()))), source)
        context["source"] = source
    if wants_fragment(request):
        return render(request, "dashboard/parts/preview.html", context)
    context["on_booking"] = urlencode({"on_booking": booking}) if booking else ""
    context["models"] = values_of(GpuGroup.objects.all(), "model")()
    return render(request, "dashboard/submit.html", context)


def _preview(request: Request, form: JobForm) -> dict[str, object]:
    preview = submission.preview_job(
        **form.submission(), asks_if_started=True, actor=request.user.actor
    )
    if isinstance(preview.match, Refusal):
        raise preview.match
    shown: dict[str, object] = {"earlier": preview.about_earlier_job, "warnings": preview.warnings}
    if preview.match.outcome == Outcome.REUSED:
        return {**shown, "is_reused": True}
    why = preview.explanation
    shown |= {"plan": preview.plan, "held_because": preview.held_because}
    if prepared := preview.handover:
        # A job that is to be replaced still has its cards in Nomad.
        is_replacing = preview.match.outcome == Outcome.REPLACES
        shown["via"] = prepared.via
        shown["obstacle"] = not is_replacing and comparison.obstacle(prepared, preview.plan)
        shown["differences"] = comparison.differences(prepared, preview.plan)
    return {**shown, "why": why, "funnels": why and funnels(why.funnel)}


def _submit(request: Request, form: JobForm) -> HttpResponse:
    # Whoever names a folder wants the job started, and is refused if nothing would start it.
    folder = form.cleaned_data["folder"]
    job, reused, *_ = submission.submit_job(
        **form.submission(),
        start=StartRequest(folder=folder, or_hold=not folder),
        actor=request.user.actor,
    )
    outcome = "was there already, so nothing new was submitted" if reused else "was submitted"
    messages.success(request, f"Job {job.name} {outcome}.")
    return redirect("job", job.id)


def place_of(message: str, source: str) -> Place | None:
    """Where a reader's message points: to a line or, in JSON, to a key that is there once."""
    if found := _LINE.search(message):
        line, column = int(found[1]), int(found[2] or 1)
    elif (found := _FIRST_KEY.search(message)) and source.count(
        key := f'"{found[1] or found[2]}"'
    ) == 1:
        above = source[: source.index(key)].split("\n")
        line, column = len(above), len(above[-1]) + 1
    else:
        return None
    lines = [(at, text[:MAX_SHOWN]) for at, text in enumerate(source.split("\n"), 1)]
    excerpt = lines[max(0, line - 1 - CONTEXT_LINES) : line + CONTEXT_LINES]
    return Place(line, column, excerpt) if excerpt else None

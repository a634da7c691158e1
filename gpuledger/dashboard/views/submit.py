from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render

from gpuledger.dashboard.forms import JobForm
from gpuledger.dashboard.http import Request, page, refusal_shown_in
from scheduling.services import submission


@page
def submit_job(request: Request) -> HttpResponse:
    """Plans unless told to submit, so that a stray Enter changes nothing."""
    form = JobForm(request.POST or None)
    plan = why = warnings = None
    if form.is_valid():
        job = {name: form.cleaned_data[name] for name in ("source", "variables", "team")}
        with refusal_shown_in(form):
            if request.POST.get("do") == "submit":
                return _submit(request, replace=form.cleaned_data["replace"], **job)
            plan, why, warnings = submission.preview_job(actor=request.user.actor, **job)
    context = {"form": form, "plan": plan, "why": why, "warnings": warnings}
    return render(request, "dashboard/submit.html", context)


def _submit(
    request: Request, *, source: str, variables: dict[str, str], team: str, replace: bool
) -> HttpResponse:
    job, reused, *_ = submission.submit_job(
        source=source, variables=variables, team=team, replace=replace, actor=request.user.actor
    )
    outcome = "was there already, so nothing new was submitted" if reused else "was submitted"
    messages.success(request, f"Job {job.name} {outcome}.")
    return redirect("job", job.id)

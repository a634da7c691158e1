from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils.http import url_has_allowed_host_and_scheme

from accounts.actions import Action
from gpuledger.dashboard.actions import ACTIONS
from gpuledger.dashboard.http import Request, page
from gpuledger_common.errors import NotFound, Refusal

MAX_MESSAGES = 3


@page
def act(request: Request, name: str) -> HttpResponse:
    """A GET asks for confirmation, and a POST runs the action."""
    if name not in ACTIONS:
        raise NotFound("There is no such action.")
    request.user.actor.require(ACTIONS[name].role)
    given = request.POST or request.GET
    targets, back = given.getlist("target"), given.get("next", "")
    back = back if back.startswith("/") and url_has_allowed_host_and_scheme(back, None) else "/"
    filled_in = request.POST if request.method == "POST" else None
    form, status = ACTIONS[name](filled_in, target=targets), 200
    if form.is_bound:
        status = _run_on_each(request, form) if form.is_valid() else 422
        if status == 200:
            return redirect(back)
    context = {"form": form, "next": back, "described": form.describe(targets)}
    return render(request, "dashboard/action.html", context, status=status)


def _run_on_each(request: Request, form: Action) -> int:
    """Runs the action on each target, and returns 200 unless every target was refused."""
    done, refusals = [], []
    for target in form.cleaned_data["target"]:
        try:
            done.append(form.run(target, request.user.actor) or "")
        except Refusal as refusal:
            refusals.append(refusal)
    if not done:
        form.add_error(None, _summarise([str(each) for each in refusals]))
        return refusals[0].status
    messages.success(request, _summarise(done))
    if refusals:
        messages.error(request, f"Refused: {_summarise([str(each) for each in refusals])}")
    return 200


def _summarise(sentences: list[str]) -> str:
    distinct = list(dict.fromkeys(sentences))
    rest = len(distinct) - MAX_MESSAGES
    return " ".join(distinct[:MAX_MESSAGES]) + (f" And {rest:,} more." if rest > 0 else "")

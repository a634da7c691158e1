from django.contrib import messages
from django.http import HttpResponse
from django.shortcuts import redirect, render
from django.utils.http import url_has_allowed_host_and_scheme

from gpuledger.dashboard.actions import ACTIONS
from gpuledger.dashboard.actions.base import Action
from gpuledger.dashboard.http import Request, page
from gpuledger_common.errors import NotFound, Refusal

MAX_MESSAGES = 3


@page
def act(request: Request, name: str) -> HttpResponse:
    """Only a POST acts. The page asks first for a choice of rows, and shows what was refused."""
    if name not in ACTIONS:
        raise NotFound("There is no such action.")
    request.user.actor.require(ACTIONS[name].role)
    given = request.POST or request.GET
    targets, back = given.getlist("target"), given.get("next", "")
    back = back if back.startswith("/") and url_has_allowed_host_and_scheme(back, None) else "/"
    filled_in = request.POST if request.method == "POST" else None
    form, status = ACTIONS[name](filled_in, target=targets), 200
    if form.is_bound:
        status = _carry_out(request, form) if form.is_valid() else 422
        if status == 200:
            return redirect(back)
    context = {"form": form, "next": back, "described": form.describe(targets)}
    return render(request, "dashboard/action.html", context, status=status)


def _carry_out(request: Request, form: Action) -> int:
    """Each target stands alone. If all are refused, the form comes back as it was filled in."""
    done, refusals = [], []
    for target in form.cleaned_data["target"]:
        try:
            done.append(form.run(target, request.user.actor))
        except Refusal as refusal:
            refusals.append(refusal)
    if not done:
        form.add_error(None, _briefly([str(each) for each in refusals]))
        return refusals[0].status
    messages.success(request, _briefly(done))
    if refusals:
        messages.error(request, f"Refused: {_briefly([str(each) for each in refusals])}")
    return 200


def _briefly(sentences: list[str]) -> str:
    distinct = list(dict.fromkeys(sentences))
    rest = len(distinct) - MAX_MESSAGES
    return " ".join(distinct[:MAX_MESSAGES]) + (f" And {rest:,} more." if rest > 0 else "")

"""What every page shares: signing in, and refusals."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

from django import forms
from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.shortcuts import render
from django.views.decorators.cache import cache_control

from accounts.models import User
from gpuledger.parameters import Parameters, check_query
from gpuledger_common.errors import Refusal

View = Callable[..., HttpResponseBase]


class Request(HttpRequest):
    user: User


def page(view: View) -> View:
    """For signed-in people only. A refusal that the view lets through becomes an error page.

    A page accepts only the query parameters that its line in urls.py gives as `takes`.
    """

    @wraps(view)
    def respond(
        request: HttpRequest, takes: Parameters | None = None, **parts: Any
    ) -> HttpResponseBase:
        if not request.user.is_authenticated:
            # htmx would follow a redirect, and put the sign-in page in place of what was typed.
            if is_from_htmx(request):
                return HttpResponse(status=401)
            return redirect_to_login(request.get_full_path())
        try:
            check_query(request.GET, takes or {})
            return view(request, **parts)
        except Refusal as refusal:
            template = {403: "403.html", 404: "404.html"}.get(refusal.status, "400.html")
            return render(request, template, {"message": refusal}, status=refusal.status)

    return cache_control(private=True, no_store=True)(respond)


def is_from_htmx(request: HttpRequest) -> bool:
    return "HX-Request" in request.headers


@contextmanager
def refusal_shown_in(form: forms.BaseForm) -> Iterator[None]:
    """Turns a refusal into an error on the form, which keeps what was typed."""
    try:
        yield
    except Refusal as refusal:
        form.add_error(None, str(refusal))

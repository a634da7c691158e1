"""What every page shares: signing in, refusals, and pages of lists."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar

from django import forms
from django.contrib.auth.decorators import login_required
from django.core.paginator import Page, Paginator
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import cache_control

from accounts.models import User
from audit.refusals import Refusal

M = TypeVar("M", bound=Model)
View = Callable[..., HttpResponse]
PAGE_SIZE = 50


class Request(HttpRequest):
    user: User


def page(view: View) -> View:
    """For signed-in people only. A refusal that the view lets through becomes an error page."""

    @wraps(view)
    def respond(request: HttpRequest, **parts: Any) -> HttpResponse:
        try:
            return view(request, **parts)
        except Refusal as refusal:
            template = {403: "403.html", 404: "404.html"}.get(refusal.status, "400.html")
            return render(request, template, {"message": refusal}, status=refusal.status)

    return login_required(cache_control(private=True, no_store=True)(respond))


@contextmanager
def refusal_shown_in(form: forms.BaseForm) -> Iterator[None]:
    """The form comes back with the cause, and with what was typed."""
    try:
        yield
    except Refusal as refusal:
        form.add_error(None, str(refusal))


def paged(request: HttpRequest, rows: QuerySet[M]) -> Page[M]:
    return Paginator(rows, PAGE_SIZE).get_page(request.GET.get("page"))

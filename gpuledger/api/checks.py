"""Checks a request's role, query and body against what its view declares, before the view runs."""

import inspect
from collections.abc import Callable, Collection
from functools import cache, wraps
from typing import Any, cast, get_args, get_origin, get_type_hints

import msgspec
from django.http import HttpResponseBase
from ninja import Schema

from gpuledger.api.annotations import About
from gpuledger.api.http import Page, Paging, Reply, Request, WithBody, refuse_body
from gpuledger.parameters import TEXT, Parameter, Parameters, check_query

View = Callable[..., HttpResponseBase]


class Declared:
    """A view's type hints and `About`. The OpenAPI document is made from these too."""

    def __init__(self, view: View) -> None:
        self._hints = get_type_hints(view, include_extras=True)
        self.about: About = getattr(view, "about", About())
        self.takes = _argument_of(self._hints.pop("request"), WithBody)
        self.gives = _argument_of(self._hints.pop("return"), Reply)
        queries = (*self.about.query, *[Paging] * (get_origin(self.gives) is Page))
        self.own_fields = [field for query in queries for field in msgspec.structs.fields(query)]

    def parameters(self, in_path: Collection[str]) -> Parameters:
        known = dict.fromkeys(self.about.credentials, TEXT)
        for name, hint in self._hints.items():
            if name not in in_path:
                known |= dict.fromkeys(_names(name, hint), TEXT)
        for field in self.own_fields:
            known[field.encode_name] = Parameter(repeats=get_origin(field.type) is list)
        return known


def checked(view: View) -> View:
    """Checks the role first, so that no body is parsed for a caller who lacks the role."""
    declared = Declared(view)
    parameters, role = cache(declared.parameters), declared.about.needs

    @wraps(view)
    def respond(request: Request, **values: Any) -> HttpResponseBase:
        if role:
            request.auth.require(role)
        if request.META.get("QUERY_STRING"):
            check_query(request.GET, parameters(tuple(cast(Any, request.resolver_match).kwargs)))
        if not declared.takes:
            refuse_body(request)
        return view(request, **values)

    return respond


def _names(name: str, hint: Any) -> list[str]:
    """django-ninja spreads an argument that is a schema over a parameter for each field."""
    shape = next(iter(get_args(hint)), None)
    if inspect.isclass(shape) and issubclass(shape, Schema):
        return [field.alias or key for key, field in shape.model_fields.items()]
    return [name]


def _argument_of(hint: Any, generic: type) -> Any:
    """Returns X if `hint` is `generic[X]` or a subclass of `generic[X]`."""
    for each in (hint, *getattr(hint, "__orig_bases__", ())):
        if (origin := get_origin(each)) and issubclass(origin, generic):
            return get_args(each)[0]
    return None

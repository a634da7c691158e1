from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import TooManyFieldsSent
from django.http import HttpRequest, HttpResponse
from django.views.decorators.csrf import csrf_exempt
from ninja.errors import AuthenticationError, ValidationError

from gpuledger.api import (
    acting,
    agents,
    alerts,
    allocations,
    auth,
    bookings,
    capacity,
    exports,
    findings,
    gpus,
    jobs,
    maintenance,
    mirrors,
    nodes,
    people,
    proofs,
    software,
    starting,
    turns,
    watching,
)
from gpuledger.api.checks import checked
from gpuledger.api.http import Error, Reply, Request, reply
from gpuledger.api.openapi.document import DocumentedAPI
from gpuledger.api.openapi.glossary import INTRODUCTION
from gpuledger_agent import __version__
from gpuledger_common.errors import Refusal

api = DocumentedAPI(
    title="gpuledger",
    version=__version__,
    description=INTRODUCTION,
    auth=auth.reader,
    openapi_url=None,
    docs_url=None,
)
api.add_decorator(checked)
for module in (
    jobs,
    starting,
    turns,
    bookings,
    allocations,
    findings,
    nodes,
    maintenance,
    gpus,
    software,
    exports,
    capacity,
    proofs,
    watching,
    acting,
    mirrors,
    alerts,
    people,
    agents,
):
    api.add_router("", module.router)


@cache
def description() -> dict[str, Any]:
    return api.document("api/v1/")


@api.get("/openapi.json", tags=["Server"])
def openapi(request: Request) -> Reply[dict[str, Any]]:
    """Show this description."""
    return reply(description())


@api.exception_handler(Refusal)
def refused(request: HttpRequest, error: Refusal) -> HttpResponse:
    return reply(Error(str(error)), error.status)


@api.exception_handler(ValidationError)
def bad_parameter(request: HttpRequest, error: ValidationError) -> HttpResponse:
    causes = (f"{each['loc'][-1]}: {each['msg']}." for each in error.errors)
    return reply(Error(" ".join(causes)), 422)


@api.exception_handler(TooManyFieldsSent)
def too_many_parameters(request: HttpRequest, error: TooManyFieldsSent) -> HttpResponse:
    limit = settings.DATA_UPLOAD_MAX_NUMBER_FIELDS
    return reply(Error(f"The URL has over {limit:,} parameters."), 422)


@api.exception_handler(AuthenticationError)
def unknown_caller(request: HttpRequest, error: AuthenticationError) -> HttpResponse:
    response = reply(Error(auth.why_unknown(request)), 401)
    response["WWW-Authenticate"] = "Bearer"
    return response


@csrf_exempt
def no_such_route(request: HttpRequest) -> HttpResponse:
    detail = f"There is no {request.path} in the API. Paths start /api/v1 and have no final slash."
    return reply(Error(detail), 404)

"""Each live allocation's own URL for reports, which needs no token and can do nothing else.

The URL's key is derived from the allocation's id, and is never stored. It is added to replies here
and not in `shapes`, so that exports never contain it.
"""

import base64
from collections.abc import Callable, Iterable

from django.conf import settings
from django.http import HttpRequest
from django.utils.crypto import constant_time_compare, salted_hmac

from accounts.roles import Actor, Role
from gpuledger.api import shapes
from gpuledger_agent.client.wire import CA_VARIABLE, REPORT_URL_VARIABLE
from gpuledger_common.errors import Forbidden
from inventory.enrolment.authority import authority


def add_report_urls(request: HttpRequest, allocations: Iterable[shapes.Allocation]) -> None:
    variables_of = _variables(request)
    for each in allocations:
        if each.env is not None and not each.ended_at:
            each.env |= variables_of(each.id)


def report_variables(request: HttpRequest, id: str) -> dict[str, str]:
    return _variables(request)(id)


def _variables(request: HttpRequest) -> Callable[[str], dict[str, str]]:
    """Computes the shared values once, because a reply can have thousands of allocations."""
    base, common = request.build_absolute_uri("/api/v1/allocations"), {}
    if settings.PRIVATE_HTTPS:
        common[CA_VARIABLE] = base64.b64encode(authority().certificate_pem.encode()).decode()
    return lambda id: {REPORT_URL_VARIABLE: f"{base}/{id}/check?key={_key(id)}", **common}


def reporter(request: HttpRequest) -> Actor | None:
    """Accepts the key of the allocation in the path, as an operator so that any team will do."""
    if not (request.resolver_match and (key := request.GET.get("key"))):
        return None
    if not constant_time_compare(key, _key(request.resolver_match.kwargs["id"])):
        raise Forbidden(f"That is not the allocation's report URL. Use ${REPORT_URL_VARIABLE}.")
    return Actor("report URL", Role.OPERATOR)


def _key(id: str) -> str:
    return salted_hmac("gpuledger.report", id, algorithm="sha256").hexdigest()[:32]

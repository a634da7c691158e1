"""OpenID Connect's code flow with PKCE, through Authlib."""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from authlib.common.errors import AuthlibBaseError
from authlib.integrations.django_client import OAuth
from django.conf import settings
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import reverse
from django.utils.crypto import constant_time_compare
from joserfc.errors import JoseError
from requests import RequestException

from accounts.admission import Identity
from gpuledger.security.provider import Provider
from gpuledger_common.errors import Forbidden, Refusal

# A sign-in under way is kept in a signed cookie: a session would let strangers fill the database.
COOKIE = f"{settings.SESSION_COOKIE_NAME}_oidc"
FLOW_SECONDS = 600
TIMEOUT_SECONDS = 10

log = logging.getLogger(__name__)


class ProviderFailed(Refusal):
    status = 502


def begin(request: HttpRequest, provider: Provider, wanted: str) -> HttpResponse:
    with _asking(provider):
        flow = _client(provider).create_authorization_url(_callback(request))
    response = HttpResponseRedirect(flow.pop("url"))
    response.set_signed_cookie(
        COOKIE,
        json.dumps(flow | {"wanted": wanted}),
        max_age=FLOW_SECONDS,
        path=settings.LOGIN_URL,
        secure=settings.SESSION_COOKIE_SECURE,
        httponly=True,
        samesite="Lax",
    )
    return response


def finish(request: HttpRequest, provider: Provider) -> tuple[Identity, str]:
    """Who signed in, and the page that they wanted."""
    flow = json.loads(request.get_signed_cookie(COOKIE, default="", max_age=FLOW_SECONDS) or "{}")
    if "error" in request.GET:
        # Only standard error codes are shown, so that a link cannot put its own text on our page.
        code = re.fullmatch("[a-z_]{1,30}", request.GET["error"])
        raise Forbidden(f"The provider did not sign you in{f': {code[0]}' if code else ''}.")
    if not (flow and constant_time_compare(flow["state"], request.GET.get("state", ""))):
        raise Refusal("This sign-in took too long, or began in another browser. Start again.")
    with _asking(provider):
        claims = _claims(request, provider, flow)
    return _identity(claims, provider), flow["wanted"]


def forget(response: HttpResponse) -> None:
    response.delete_cookie(COOKIE, path=settings.LOGIN_URL)


def _claims(request: HttpRequest, provider: Provider, flow: Mapping[str, str]) -> dict[str, Any]:
    client = _client(provider)
    token = client.fetch_access_token(
        _callback(request), code=request.GET.get("code", ""), code_verifier=flow["code_verifier"]
    )
    issuer = provider.issuer.rstrip("/")
    expected = {
        "iss": {"essential": True, "values": [issuer, f"{issuer}/"]},
        "aud": {"essential": True, "values": [provider.client_id]},
    }
    claims = token["userinfo"] = client.parse_id_token(token, flow["nonce"], expected)
    if not claims:
        raise ValueError("It sent no ID token.")
    if claims["sub"] in ("", None):
        raise ValueError("Its ID token names no subject.")
    # Some providers keep everything but the subject out of the ID token.
    lacks_groups = provider.admission.uses_groups and _groups(claims, provider) is None
    is_thin = lacks_groups or "email_verified" not in claims
    if is_thin and "userinfo_endpoint" in client.server_metadata:
        more = client.userinfo(token=token)
        # Only the ID token is signed for this sign-in (OpenID Connect Core, 5.3.2).
        if "sub" not in more or str(more["sub"]) != str(claims["sub"]):
            raise ValueError("Its user info is about another subject than its ID token.")
        # An email address and the claim that it is verified must come from the same source.
        source = claims if "email_verified" in claims else more
        email = {name: source.get(name) for name in ("email", "email_verified")}
        return {**more, **claims, **email}
    return dict(claims)


def _identity(claims: Mapping[str, Any], provider: Provider) -> Identity:
    email = str(claims.get("email") or "")
    return Identity(
        issuer=claims["iss"],
        subject=str(claims["sub"]),
        name=str(claims.get("preferred_username") or email or claims["sub"]),
        verified_email=email if claims.get("email_verified") in (True, "true") else "",
        groups=_groups(claims, provider) or frozenset(),
    )


def _groups(claims: Mapping[str, Any], provider: Provider) -> frozenset[str] | None:
    """The claim's name may be a URL, or a path such as Keycloak's realm_access.roles."""
    name, found = provider.groups_claim, claims
    for key in [name] if name in claims else name.split("."):
        if not isinstance(found, Mapping) or found.get(key) is None:
            return None
        found = found[key]
    return frozenset(map(str, found if isinstance(found, list | dict) else [found]))


@cache
def _client(provider: Provider) -> Any:
    """The client caches the provider's metadata and keys, and fetches keys again if they change."""
    return OAuth().register(
        "provider",
        client_id=provider.client_id,
        client_secret=provider.client_secret,
        server_metadata_url=f"{provider.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={
            "scope": provider.scopes,
            "code_challenge_method": "S256",
            "default_timeout": TIMEOUT_SECONDS,
        },
    )


def _callback(request: HttpRequest) -> str:
    return request.build_absolute_uri(reverse("from_provider"))


@contextmanager
def _asking(provider: Provider) -> Iterator[None]:
    try:
        yield
    except (AuthlibBaseError, JoseError, RequestException, ValueError) as error:
        log.error("The provider %s failed: %r", provider.issuer, str(error))
        raise ProviderFailed(
            "The provider could not be reached, or its answer was not valid. Try again. "
            "The server's log has the cause."
        ) from None

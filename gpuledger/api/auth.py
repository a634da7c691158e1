"""Who is calling the API."""

from django.http import HttpRequest

from accounts.models import User
from accounts.roles import Actor, Role
from accounts.services import actor_for_token, why_refused
from gpuledger.integrations.kubernetes import pod_tokens
from gpuledger_agent import on_behalf
from gpuledger_agent.client.wire import GETTING_A_TOKEN
from inventory import local_users
from inventory.enrolment.renewal import agent_for_ticket

_BEARER, _NODE = "bearer", on_behalf.SCHEME.lower()


def anyone(request: HttpRequest) -> Actor | None:
    scheme, credentials = _authorization(request)
    if scheme == _BEARER:
        return actor_for_token(credentials)
    if scheme == _NODE:
        unix_name, ticket = on_behalf.read_credentials(credentials)
        if not (agent := agent_for_ticket(ticket)):
            return None
        return local_users.local_user(node=agent.node_id, unix_name=unix_name).actor
    # A signed-in browser may read, so that export links work. It may not write, because
    # the API makes no CSRF check.
    if request.method == "GET" and isinstance(request.user, User):
        return request.user.actor
    return None


def joiner(request: HttpRequest) -> Actor | None:
    """Also accepts a pod's token, which no route but those for joining does."""
    scheme, credentials = _authorization(request)
    return anyone(request) or (pod_tokens.pod_for(credentials) if scheme == _BEARER else None)


def reader(request: HttpRequest) -> Actor | None:
    """Accepts any known caller except an agent's token, which can only join a node."""
    if actor := anyone(request):
        actor.require(Role.VIEWER)
    return actor


def caller_name(request: HttpRequest) -> str:
    """Who is calling, or "" for a stranger. Unlike `anyone`, it never writes or refuses."""
    scheme, credentials = _authorization(request)
    if scheme != _NODE:
        return actor.submitter if (actor := anyone(request)) else ""
    unix_name, ticket = on_behalf.read_credentials(credentials)
    agent = agent_for_ticket(ticket)
    person = agent and unix_name.isprintable() and local_users.person_of(unix_name, agent.node)
    return f"user:{person}" if person else ""


def why_unknown(request: HttpRequest) -> str:
    """The text of a 401, which says whether the token was missing, unknown, expired or revoked."""
    scheme, token = _authorization(request)
    if scheme == _NODE:
        return "The server no longer knows this node's agent. An admin must join the node again."
    if pod_tokens.is_pod_token(token) and "/agents/" in request.path:
        return pod_tokens.NOT_ACCEPTED
    missing = "The token is missing. Send `Authorization: Bearer TOKEN`."
    return f"{why_refused(token) if token and scheme == _BEARER else missing} {GETTING_A_TOKEN}"


def _authorization(request: HttpRequest) -> tuple[str, str]:
    # META is quicker than `request.headers`, which copies every header when first read.
    scheme, _, credentials = request.META.get("HTTP_AUTHORIZATION", "").partition(" ")
    return scheme.lower(), credentials.strip()

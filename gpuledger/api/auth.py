"""Who is calling the API."""

from django.http import HttpRequest

from accounts.models import User
from accounts.roles import Actor, Role
from accounts.services import actor_for_token


def anyone(request: HttpRequest) -> Actor | None:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return actor_for_token(token.strip())
    # A signed-in browser may read, so that export links work. It may not write: no CSRF check here.
    if request.method == "GET" and isinstance(request.user, User):
        return request.user.actor
    return None


def reader(request: HttpRequest) -> Actor | None:
    """Anyone but an agent, whose token can only join."""
    if actor := anyone(request):
        actor.require(Role.VIEWER)
    return actor

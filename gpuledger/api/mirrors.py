from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from ninja import Router

from accounts.roles import Role
from gpuledger.api.annotations import Time, about, one_of
from gpuledger.api.http import Page, Posted, Reply, Request, page, read_json, reply
from gpuledger.integrations.mirrors import mirrors, sync
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror

router = Router(tags=["Mirrors"])


class NewMirror(mirrors.Settings, kw_only=True):
    name: str
    kind: Literal["nomad"] = "nomad"


class ShownMirror(Struct):
    kind: Literal["nomad"]
    name: str
    url: str
    has_token: bool
    ca_certificate: str
    has_client_certificate: bool
    tls_server_name: str
    state: Annotated[str, one_of([*Mirror.State, "removed"])]
    error: str | None
    warnings: list[str]
    synced_at: Time | None


@router.get("/mirrors")
def list_mirrors(request: Request) -> Reply[Page[ShownMirror]]:
    """List mirrors."""
    return page(request, Mirror.objects.all(), "name", lambda rows: list(map(_shape, rows)))


@router.post("/mirrors")
@about(needs=Role.ADMIN)
def add_mirror(request: Posted[NewMirror]) -> Reply[ShownMirror]:
    """Mirror a Nomad cluster."""
    body = read_json(request, NewMirror)
    return reply(_shape(mirrors.add_mirror(name=body.name, settings=body, actor=request.auth)))


@router.get("/mirrors/{name}")
def show_mirror(request: Request, name: str) -> Reply[ShownMirror]:
    """Show a mirror."""
    return reply(_shape(get_mirror(name)))


@router.patch("/mirrors/{name}")
@about(needs=Role.ADMIN)
def edit_mirror(request: Posted[mirrors.Settings], name: str) -> Reply[ShownMirror]:
    """Change a mirror's settings."""
    settings = read_json(request, mirrors.Settings)
    return reply(_shape(mirrors.edit_mirror(name=name, settings=settings, actor=request.auth)))


@router.delete("/mirrors/{name}")
@about(needs=Role.ADMIN)
def remove_mirror(request: Request, name: str, reason: str = "") -> Reply[ShownMirror]:
    """Remove a mirror.

    Its allocations end, and nodes that only it described are retired.
    """
    removed = mirrors.remove_mirror(name=name, reason=reason, actor=request.auth)
    return reply(replace(_shape(removed), state="removed"))


@router.post("/mirrors/{name}/sync")
@about(needs=Role.OPERATOR)
def sync_mirror(request: Request, name: str) -> Reply[ShownMirror]:
    """Bring a mirror up to date now.

    409, with the cause, if that fails.
    """
    return reply(_shape(sync.sync_mirror(name=name, actor=request.auth)))


def _shape(mirror: Mirror) -> ShownMirror:
    settings: dict[str, Any] = mirrors.public_settings(mirror)
    return ShownMirror(
        kind="nomad",
        name=mirror.name,
        **settings,
        state=mirror.state,
        error=mirror.problem or None,
        warnings=mirror.warnings,
        synced_at=mirror.synced_at,
    )

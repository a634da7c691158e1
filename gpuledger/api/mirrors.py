from typing import Annotated, Any, Literal

from msgspec import Struct
from msgspec.structs import replace
from ninja import Router

from accounts.roles import Role
from gpuledger.api.annotations import Time, about, one_of, says
from gpuledger.api.http import Page, Posted, Reply, Request, page, read_json, reply
from gpuledger.integrations.mirrors import mirrors, sync
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger.integrations.mirrors.settings import Allowance, Right, Settings, public_settings

router = Router(tags=["Mirrors"])


class NewMirror(Settings, kw_only=True):
    name: str
    kind: Literal["nomad", "kubernetes"] = "nomad"


class ShownMirror(Struct, kw_only=True):
    """A setting that its kind does not have is null."""

    kind: Annotated[str, one_of(Mirror.Kind)]
    name: str
    url: str
    has_token: bool
    ca_certificate: str
    has_client_certificate: bool
    tls_server_name: str
    may: list[Right]
    dry_run: bool
    max_removals: Annotated[int | None, says("Null is a tenth of its nodes, and at least one.")]
    namespaces: dict[str, list[str]] | None = None
    drivers: list[str] | None = None
    allow: list[Allowance] | None = None
    join_account: str | None = None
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
    """Mirror a Nomad or Kubernetes cluster."""
    body = read_json(request, NewMirror)
    added = mirrors.add_mirror(name=body.name, kind=body.kind, settings=body, actor=request.auth)
    return reply(_shape(added))


@router.get("/mirrors/{name}")
def show_mirror(request: Request, name: str) -> Reply[ShownMirror]:
    """Show a mirror."""
    return reply(_shape(get_mirror(name)))


@router.patch("/mirrors/{name}")
@about(needs=Role.ADMIN)
def edit_mirror(request: Posted[Settings], name: str) -> Reply[ShownMirror]:
    """Change a mirror's settings."""
    settings = read_json(request, Settings)
    return reply(_shape(mirrors.edit_mirror(name=name, settings=settings, actor=request.auth)))


@router.delete("/mirrors/{name}")
@about(needs=Role.ADMIN)
def remove_mirror(
    request: Request, name: str, reason: str = "", force: bool = False
) -> Reply[ShownMirror]:
    """Remove a mirror.

    Its allocations end, and nodes that only it described are retired. 409 while it has jobs
    that were handed over, or nodes that it took out of service, unless `force` is true.
    """
    removed = mirrors.remove_mirror(name=name, reason=reason, force=force, actor=request.auth)
    return reply(replace(_shape(removed), state="removed"))


@router.post("/mirrors/{name}/sync")
@about(needs=Role.OPERATOR)
def sync_mirror(request: Request, name: str) -> Reply[ShownMirror]:
    """Bring a mirror up to date now.

    409, with the cause, if that fails.
    """
    return reply(_shape(sync.sync_mirror(name=name, actor=request.auth)))


def _shape(mirror: Mirror) -> ShownMirror:
    settings: dict[str, Any] = public_settings(mirror)
    return ShownMirror(
        kind=mirror.kind,
        name=mirror.name,
        **settings,
        state=mirror.state,
        error=mirror.problem or None,
        warnings=mirror.warnings,
        synced_at=mirror.synced_at,
    )

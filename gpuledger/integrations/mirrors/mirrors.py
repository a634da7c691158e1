"""Adding, editing and removing mirrors."""

import re

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.mirrors import acting, nodes
from gpuledger.integrations.mirrors.events import MirrorEvent
from gpuledger.integrations.mirrors.kinds import kind_of
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger.integrations.mirrors.settings import (
    Settings,
    checked_url,
    configure,
    public_settings,
)
from gpuledger_common.errors import Conflict, Invalid

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,99}")
HELD_NAMED = 20


@trail.write_transaction()
def add_mirror(
    *, name: str, kind: str = Mirror.Kind.NOMAD, settings: Settings, actor: Actor
) -> Mirror:
    actor.require(Role.ADMIN)
    if not NAME.fullmatch(name):
        raise Invalid(
            "A mirror's name is 1 to 100 ASCII letters, digits, dots, hyphens and underscores, "
            "and starts with neither a dot nor a hyphen."
        )
    if Mirror.objects.filter(name=name).exists():
        raise Conflict(f"There is a mirror named {name} already. Edit it, or use another name.")
    mirror = Mirror(name=name, kind=kind, url=checked_url(settings.url or "", kind))
    configure(mirror, settings)
    _save(mirror, read_afresh=True)
    summary = f"The mirror {name} was added, of {mirror.title} at {mirror.url}"
    summary += f". It may {', '.join(mirror.may)}" if mirror.may else ""
    after = {"kind": mirror.kind, **public_settings(mirror)}
    trail.record(MirrorEvent.ADDED, summary, actor=actor.name, after=after)
    return mirror


@trail.write_transaction()
def edit_mirror(*, name: str, settings: Settings, actor: Actor) -> Mirror:
    actor.require(Role.ADMIN)
    mirror = get_mirror(name)
    was, connection = public_settings(mirror), _connection(mirror)
    url = mirror.url if settings.url is None else checked_url(settings.url, mirror.kind)
    if url != mirror.url and mirror.sealed_token and settings.token is None:
        raise Invalid("A token is sent only to the URL that it was given for. Give it again.")
    if url != mirror.url:
        mirror.url, mirror.listed_index = url, None
    configure(mirror, settings)
    _save(mirror, read_afresh=_connection(mirror) != connection)
    before, after = trail.differences(was, public_settings(mirror))
    secrets = {"token": settings.token, "client_certificate": settings.client_certificate}
    after |= {key: "replaced" for key, secret in secrets.items() if secret}
    if after:
        summary = f"The mirror {name} was edited: {trail.in_words(before, after)}"
        trail.record(MirrorEvent.EDITED, summary, actor=actor.name, before=before, after=after)
        kind_of(mirror).on_edit(mirror)
        acting.on_edit(mirror)
    return mirror


@trail.write_transaction()
def remove_mirror(*, name: str, reason: str = "", force: bool = False, actor: Actor) -> Mirror:
    """Ends the mirror's allocations, and retires the nodes that only the mirror described."""
    actor.require(Role.ADMIN)
    mirror = get_mirror(name)
    if (left := held(mirror)) and not force:
        raise Conflict(
            f"Without the mirror {name}, gpuledger could not undo what it has done in "
            f"{mirror.title}. {' '.join(left)} Stop those jobs and return those nodes first, or "
            "force the removal to leave them as they are."
        )
    trail.record(
        MirrorEvent.REMOVED,
        f"The mirror {name} was removed",
        actor=actor.name,
        before=public_settings(mirror),
        after={"left": left} if left else None,
        reason=trail.checked_reason(reason),
    )
    kind_of(mirror).abandon(mirror, actor=actor.name)
    acting.abandon(mirror, actor=actor.name)
    nodes.forget(mirror, list(mirror.nodes.all()), why="Its mirror was removed.")
    Mirror.objects.filter(name=name).delete()
    return mirror


@trail.requires_write
def move_namespaces(*, old: str, new: str, actor: Actor) -> None:
    """Gives a team's namespaces to the team that it is renamed to or merged into."""
    for mirror in [each for each in Mirror.objects.all() if old in each.namespaces]:
        was = dict(mirror.namespaces)
        mirror.namespaces[new] = sorted({*mirror.namespaces.pop(old), *was.get(new, ())})
        mirror.save(update_fields=["namespaces"])
        trail.record(
            MirrorEvent.EDITED,
            f"The namespaces of {old} in the mirror {mirror} now belong to {new}",
            actor=actor.name,
            before={"namespaces": was},
            after={"namespaces": mirror.namespaces},
        )


def held(mirror: Mirror) -> list[str]:
    """Sentences about what would stay in its cluster if the mirror were removed."""
    found = [*kind_of(mirror).handed_over(mirror), *acting.held(mirror)]
    more = len(found) - HELD_NAMED
    return [*found[:HELD_NAMED], f"There are {more:,} more."] if more > 0 else found


def _connection(mirror: Mirror) -> tuple[str, ...]:
    secrets = mirror.sealed_token, mirror.sealed_client_certificate
    return mirror.url, mirror.ca_certificate, mirror.tls_server_name, *secrets


def _save(mirror: Mirror, *, read_afresh: bool) -> None:
    # A sync with the old settings loses its lease, and with it the right to write.
    mirror.lease, mirror.lease_until, mirror.next_turn_at = "", None, trail.now()
    if read_afresh:
        mirror.indexes, mirror.edited_at, mirror.reread_at = {}, trail.now(), trail.now()
    mirror.save()

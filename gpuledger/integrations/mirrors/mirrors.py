"""Adding, editing and removing mirrors."""

import re
import ssl

from msgspec import Struct
from yarl import URL

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.mirrors import nodes
from gpuledger.integrations.mirrors.endpoints import tls_context
from gpuledger.integrations.mirrors.events import MirrorEvent
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger_common.encryption import seal
from gpuledger_common.errors import Conflict, Invalid

NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._-]{0,99}")
HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
TOKEN = re.compile(r"[!-~]{1,4096}")
PEM_BLOCK = re.compile(r"-----BEGIN [A-Z ]{1,40}-----[A-Za-z0-9+/=\s]+-----END [A-Z ]{1,40}-----")
MAX_URL = 500
MAX_PEM = 2**18


class Settings(Struct, forbid_unknown_fields=True, kw_only=True):
    """None leaves a setting as it is, and empty text clears it."""

    url: str | None = None
    token: str | None = None
    ca_certificate: str | None = None
    client_certificate: str | None = None  # and its key
    tls_server_name: str | None = None

    def __repr__(self) -> str:
        return "Settings(...)"


@trail.write_transaction()
def add_mirror(*, name: str, settings: Settings, actor: Actor) -> Mirror:
    actor.require(Role.ADMIN)
    if not NAME.fullmatch(name):
        raise Invalid(
            "A mirror's name is 1 to 100 ASCII letters, digits, dots, hyphens and underscores, "
            "and starts with neither a dot nor a hyphen."
        )
    if Mirror.objects.filter(name=name).exists():
        raise Conflict(f"There is a mirror named {name} already. Edit it, or use another name.")
    mirror = Mirror(name=name, url=_checked_url(settings.url or ""))
    _configure(mirror, settings)
    summary = f"The mirror {name} was added, of Nomad at {mirror.url}"
    trail.record(MirrorEvent.ADDED, summary, actor=actor.name, after=public_settings(mirror))
    return mirror


@trail.write_transaction()
def edit_mirror(*, name: str, settings: Settings, actor: Actor) -> Mirror:
    actor.require(Role.ADMIN)
    mirror = get_mirror(name)
    was = public_settings(mirror)
    url = mirror.url if settings.url is None else _checked_url(settings.url)
    if url != mirror.url and mirror.sealed_token and settings.token is None:
        raise Invalid("A token is sent only to the URL that it was given for. Give it again.")
    if url != mirror.url:
        mirror.url, mirror.listed_index = url, None
    _configure(mirror, settings)
    before, after = trail.differences(was, public_settings(mirror))
    secrets = {"token": settings.token, "client_certificate": settings.client_certificate}
    after |= {key: "replaced" for key, secret in secrets.items() if secret}
    if after:
        summary = f"The mirror {name} was edited: {trail.in_words(before, after)}"
        trail.record(MirrorEvent.EDITED, summary, actor=actor.name, before=before, after=after)
    return mirror


@trail.write_transaction()
def remove_mirror(*, name: str, reason: str = "", actor: Actor) -> Mirror:
    """Ends the mirror's allocations, and retires the nodes that only the mirror described."""
    actor.require(Role.ADMIN)
    mirror = get_mirror(name)
    trail.record(
        MirrorEvent.REMOVED,
        f"The mirror {name} was removed",
        actor=actor.name,
        before=public_settings(mirror),
        reason=trail.checked_reason(reason),
    )
    nodes.forget(mirror, list(mirror.nodes.all()), why="Its mirror was removed.")
    Mirror.objects.filter(name=name).delete()
    return mirror


def public_settings(mirror: Mirror) -> dict[str, object]:
    return {
        "url": mirror.url,
        "has_token": bool(mirror.sealed_token),
        "ca_certificate": mirror.ca_certificate,
        "has_client_certificate": bool(mirror.sealed_client_certificate),
        "tls_server_name": mirror.tls_server_name,
    }


def _configure(mirror: Mirror, settings: Settings) -> None:
    if settings.token is not None:
        mirror.sealed_token = seal(_matching(TOKEN, settings.token, "The token", "its SecretID"))
    if settings.ca_certificate is not None:
        mirror.ca_certificate = _checked_authority(settings.ca_certificate)
    if settings.client_certificate is not None:
        mirror.sealed_client_certificate = seal(_checked_identity(settings.client_certificate))
    if (server_name := settings.tls_server_name) is not None:
        what, example = "The TLS server name", "a name such as server.global.nomad"
        mirror.tls_server_name = _matching(HOST_NAME, server_name, what, example)
    has_tls = mirror.ca_certificate or mirror.sealed_client_certificate or mirror.tls_server_name
    if has_tls and not mirror.url.startswith("https:"):
        raise Invalid("Certificates and a TLS server name need a URL that starts with https://.")
    # A sync with the old settings loses its lease, and with it the right to write.
    mirror.lease, mirror.lease_until, mirror.indexes = "", None, {}
    mirror.edited_at = mirror.reread_at = mirror.next_turn_at = trail.now()
    mirror.save()


def _matching(pattern: re.Pattern[str], text: str, what: str, wanted: str) -> str:
    if (text := text.strip()) and not pattern.fullmatch(text):
        raise Invalid(f"{what} has a character that it cannot have, or is too long. Give {wanted}.")
    return text


def _checked_url(text: str) -> str:
    """A refused URL is not quoted, since it may hold a password."""
    advice = "Give Nomad's address, such as https://nomad.example.org:4646."
    try:
        url = URL(text.strip())
    except ValueError:
        raise Invalid(f"The URL cannot be read. {advice}") from None
    host = url.raw_host or ""
    if url.scheme not in ("http", "https") or not (":" in host or HOST_NAME.fullmatch(host)):
        raise Invalid(f"The URL needs http:// or https://, and a host. {advice}")
    if url.user or url.password or url.query_string or url.fragment:
        raise Invalid(f"The URL cannot have a user, a password, a query or a fragment. {advice}")
    # People paste the address of the API or of the web UI.
    path = re.sub(r"/(v1|ui)(/.*)?$", "", url.raw_path).rstrip("/")
    if len(address := f"{url.origin()}{path}") > MAX_URL:
        raise Invalid(f"The URL is over {MAX_URL} characters. {advice}")
    return address


def _checked_authority(text: str) -> str:
    advice = "Give the authority's certificate in PEM, from its BEGIN line to its END line."
    if "PRIVATE KEY" in text:
        raise Invalid(f"The CA certificate holds a private key. {advice}")
    return _checked_pem(text, f"The CA certificate cannot be read. {advice}", is_authority=True)


def _checked_identity(text: str) -> str:
    refusal = "The client certificate cannot be used. Give it and its own unencrypted key, in PEM."
    return _checked_pem(text, refusal, is_authority=False)


def _checked_pem(text: str, refusal: str, *, is_authority: bool) -> str:
    if not text.strip():
        return ""
    blocks = PEM_BLOCK.findall(text) if len(text) <= MAX_PEM else []
    pem = "".join(f"{line.strip()}\n" for block in blocks for line in block.splitlines())
    if not pem:
        raise Invalid(refusal)
    try:
        tls_context(*((pem, "") if is_authority else ("", pem)))
    except (ssl.SSLError, ValueError, TypeError):
        raise Invalid(refusal) from None
    return pem

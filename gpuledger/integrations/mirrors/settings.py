"""A mirror's settings, and the checks on them."""

import re
import ssl
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from msgspec import UNSET, Meta, Struct, UnsetType
from yarl import URL

from accounts.selectors import teams_by_name
from gpuledger.integrations.mirrors.endpoints import tls_context
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.models.mirrors import EVERY_TEAM
from gpuledger_common.encryption import seal
from gpuledger_common.errors import Invalid
from gpuledger_common.name_order import spelt

HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
TOKEN = re.compile(r"[!-~]{1,16384}")
PEM_BLOCK = re.compile(r"-----BEGIN [A-Z ]{1,40}-----[A-Za-z0-9+/=\s]+-----END [A-Z ]{1,40}-----")
MAX_URL = 500
MAX_PEM = 2**18
NAMESPACE = re.compile(r"[A-Za-z0-9-]{1,128}")
DRIVER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}")
ACCOUNT = re.compile(r"[a-z0-9-]{1,63}/[a-z0-9.-]{1,253}")
MAX_NAMES = 1000  # drivers, teams, or namespaces of one team
MAX_REMOVALS = 1_000_000
URL_ADVICE: dict[str, str] = {
    Mirror.Kind.NOMAD: "Give Nomad's address, such as https://nomad.example.org:4646.",
    Mirror.Kind.KUBERNETES: "Give the API server's address, such as https://k8s.example.org:6443.",
}
# The settings that only one kind of mirror has.
OWN_SETTINGS: dict[str, tuple[str, ...]] = {
    Mirror.Kind.NOMAD: ("namespaces", "drivers", "allow"),
    Mirror.Kind.KUBERNETES: ("join_account",),
}

Right = Annotated[str, Meta(extra_json_schema={"enum": Mirror.Right.values})]
Allowance = Annotated[str, Meta(extra_json_schema={"enum": Mirror.Allowance.values})]


class Settings(Struct, forbid_unknown_fields=True, kw_only=True):
    """A setting that is left out stays as it is, and empty text clears it."""

    url: str | None = None
    token: str | None = None
    ca_certificate: str | None = None
    client_certificate: str | None = None  # and its key
    tls_server_name: str | None = None
    may: list[Right] | None = None
    dry_run: bool | None = None
    max_removals: int | UnsetType | None = UNSET  # None is the default cap
    namespaces: dict[str, list[str]] | None = None
    drivers: list[str] | None = None
    allow: list[Allowance] | None = None
    join_account: str | None = None

    def __repr__(self) -> str:
        return "Settings(...)"


def public_settings(mirror: Mirror) -> dict[str, object]:
    return {
        "url": mirror.url,
        "has_token": bool(mirror.sealed_token),
        "ca_certificate": mirror.ca_certificate,
        "has_client_certificate": bool(mirror.sealed_client_certificate),
        "tls_server_name": mirror.tls_server_name,
        "may": mirror.may,
        "dry_run": mirror.dry_run,
        "max_removals": mirror.max_removals,
        **{name: getattr(mirror, name) for name in OWN_SETTINGS[mirror.kind]},
    }


def configure(mirror: Mirror, settings: Settings) -> None:
    """Checks each setting but the URL, and sets it on the unsaved mirror."""
    for kind, names in OWN_SETTINGS.items():
        if kind != mirror.kind and (given := [e for e in names if getattr(settings, e)]):
            raise Invalid(f"A mirror of {mirror.title} has no setting {given[0]}. Leave it out.")
    _set_connection(mirror, settings)
    _set_rights(mirror, settings)
    if settings.namespaces is not None:
        mirror.namespaces = _checked_namespaces(settings.namespaces)
    if settings.drivers is not None:
        mirror.drivers = _names(DRIVER, settings.drivers, "drivers", "a task driver's name")
    if settings.allow is not None:
        mirror.allow = _chosen(settings.allow, Mirror.Allowance.values, "allow")
    if (account := settings.join_account) is not None:
        mirror.join_account = _matching(ACCOUNT, account, "The join account", "NAMESPACE/NAME")


def _set_connection(mirror: Mirror, settings: Settings) -> None:
    if settings.token is not None:
        mirror.sealed_token = seal(_matching(TOKEN, settings.token, "The token", "only its secret"))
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


def _set_rights(mirror: Mirror, settings: Settings) -> None:
    if settings.may is not None:
        mirror.may = _chosen(settings.may, Mirror.Right.values, "may")
    if mirror.can(Mirror.Right.PLACE) and mirror.kind != Mirror.Kind.NOMAD:
        raise Invalid("Only Nomad runs jobs that are placed here. Leave place out of may.")
    if settings.dry_run is not None:
        mirror.dry_run = settings.dry_run
    if (cap := settings.max_removals) is not UNSET:
        if cap is not None and not 0 <= cap <= MAX_REMOVALS:
            raise Invalid(f"max_removals is a number of nodes from 0 to {MAX_REMOVALS:,}.")
        mirror.max_removals = cap


def _chosen(given: Iterable[str], choices: Sequence[str], setting: str) -> list[str]:
    if unknown := sorted(set(given) - set(choices)):
        raise Invalid(f"{setting} cannot have {unknown[0][:50]!r}. It takes {', '.join(choices)}.")
    return [each for each in choices if each in given]


def _names(pattern: re.Pattern[str], given: Sequence[str], setting: str, what: str) -> list[str]:
    if len(given) > MAX_NAMES:
        raise Invalid(f"A list in {setting} has over {MAX_NAMES:,} names, the limit.")
    if bad := [each for each in given if not pattern.fullmatch(each)]:
        raise Invalid(f"{setting} has {bad[0][:50]!r}, which is not {what}.")
    return sorted(set(given))


def _checked_namespaces(given: Mapping[str, Sequence[str]]) -> dict[str, list[str]]:
    """A team must exist, or whoever first took its name would get its namespaces."""
    if len(given) > MAX_NAMES:
        raise Invalid(f"namespaces has over {MAX_NAMES:,} teams, the limit.")
    teams, checked = teams_by_name() | {EVERY_TEAM: EVERY_TEAM}, dict[str, list[str]]()
    for name, namespaces in given.items():
        if not (team := teams.get(name) or teams.get(spelt(name, sorted(teams)))):
            raise Invalid(
                f"namespaces names the team {name[:50]!r}, which does not exist. Add the team "
                f"first, or use {EVERY_TEAM} for every team."
            )
        names = [*checked.get(team, ()), *namespaces]
        checked[team] = _names(NAMESPACE, names, "namespaces", "the whole name of a namespace")
    return dict(sorted(checked.items()))


def _matching(pattern: re.Pattern[str], text: str, what: str, wanted: str) -> str:
    if (text := text.strip()) and not pattern.fullmatch(text):
        raise Invalid(f"{what} has a character that it cannot have, or is too long. Give {wanted}.")
    return text


def checked_url(text: str, kind: str) -> str:
    """A refused URL is not quoted, since it may hold a password."""
    advice = URL_ADVICE[kind]
    try:
        url = URL(text.strip())
    except ValueError:
        raise Invalid(f"The URL cannot be read. {advice}") from None
    host = url.raw_host or ""
    if url.scheme not in ("http", "https") or not (":" in host or HOST_NAME.fullmatch(host)):
        raise Invalid(f"The URL needs http:// or https://, and a host. {advice}")
    if url.user or url.password or url.query_string or url.fragment:
        raise Invalid(f"The URL cannot have a user, a password, a query or a fragment. {advice}")
    path = url.raw_path.rstrip("/")
    if kind == Mirror.Kind.NOMAD:  # People paste the address of the API or of the web UI.
        path = re.sub(r"/(v1|ui)(/.*)?$", "", path)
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

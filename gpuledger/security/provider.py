"""The OpenID Connect provider, as the GPULEDGER_OIDC_* variables describe it."""

import os
import re
from dataclasses import dataclass, field
from typing import Self

from accounts.admission import Admission
from accounts.roles import LADDER

PREFIX = "GPULEDGER_OIDC_"
_ISSUER = re.compile(r"(https://[^\s/?#@]+|http://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?)(/\S*)?")


@dataclass(frozen=True)
class Provider:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    name: str
    scopes: str
    groups_claim: str
    admission: Admission = field(hash=False)

    @classmethod
    def from_environment(cls) -> Self | None:
        if not any(name.startswith(PREFIX) and value for name, value in os.environ.items()):
            return None
        issuer = _required("ISSUER")
        if not _ISSUER.fullmatch(issuer) or "/.well-known/" in issuer:
            raise SystemExit(
                f"{PREFIX}ISSUER must be the provider's issuer, an https:// address with no "
                "/.well-known/ part. Only loopback may use http://."
            )
        scopes = (_text("SCOPES") or "profile email").replace(",", " ").split()
        return cls(
            issuer=issuer,
            client_id=_required("CLIENT_ID"),
            client_secret=_required("CLIENT_SECRET"),
            name=_text("NAME") or "single sign-on",
            scopes=" ".join(dict.fromkeys(["openid", *scopes])),
            groups_claim=_text("GROUPS_CLAIM") or "groups",
            admission=Admission(
                roles={group: _role("ROLES", role) for group, role in _pairs("ROLES").items()},
                teams=_pairs("TEAMS"),
                default_role=(role := _text("DEFAULT_ROLE")) and _role("DEFAULT_ROLE", role),
            ),
        )


def _text(name: str) -> str:
    return os.environ.get(PREFIX + name, "").strip()


def _required(name: str) -> str:
    if not _text(name):
        raise SystemExit(f"{PREFIX}{name} must be set too, or no {PREFIX}* variable at all.")
    return _text(name)


def _role(name: str, role: str) -> str:
    if role.lower() not in LADDER:
        raise SystemExit(f"{PREFIX}{name} has the role {role!r}. Roles are {', '.join(LADDER)}.")
    return role.lower()


def _pairs(name: str) -> dict[str, str]:
    """Reads GROUP=VALUE pairs. Commas separate them, or semicolons if LDAP names have commas."""
    text, pairs = _text(name), {}
    for entry in filter(str.strip, text.split(";" if ";" in text else ",")):
        group, _, value = map(str.strip, entry.rpartition("="))
        if not (group and value):
            raise SystemExit(f"{PREFIX}{name} has {entry.strip()!r}, which is not GROUP=NAME.")
        pairs[group] = value
    return pairs

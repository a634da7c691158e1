"""Certificate pinning: a join token ends with the hash of its server's certificate authority."""

from __future__ import annotations

import hashlib
import ipaddress
import re
import ssl

from gpuledger_agent.errors import AgentError
from gpuledger_agent.wire import PIN_SEPARATOR

_TOKEN = re.compile(rf"[!-~]+{re.escape(PIN_SEPARATOR)}([0-9a-f]{{64}})")


def pin_of_token(token: str) -> str:
    if found := _TOKEN.fullmatch(token):
        return found[1]
    raise AgentError(
        "This is not a whole join token, which ends with a dot and 64 hex digits. "
        "Make one on the server with `gpuledger token create NAME --role agent`."
    )


def pin_of_certificate(pem: str) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(pem.strip())).hexdigest()


def pinned_certificate(pem: object, pin: str) -> bytes | None:
    """The certificate as DER, if it matches the pin. Trust these bytes, and not the PEM text."""
    try:
        der = ssl.PEM_cert_to_DER_cert(str(pem).strip())
    except ValueError:
        return None
    return der if hashlib.sha256(der).hexdigest() == pin else None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"

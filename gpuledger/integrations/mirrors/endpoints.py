"""Where a mirror's cluster is, how to sign in to it, and which writes may be sent to it."""

import ssl
import tempfile
from dataclasses import dataclass, field

from cryptography.fernet import InvalidToken

from gpuledger.integrations.mirrors.errors import MirrorError, NotAllowed
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_common.encryption import unseal

TIMEOUT_SECONDS = 20  # of one request


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(default="", repr=False)
    ca_certificate: str = ""
    client_certificate: str = field(default="", repr=False)  # with its key
    tls_server_name: str = ""
    may: frozenset[str] = frozenset()  # the mirror's rights, less those that a dry run holds back

    def require(self, right: str) -> None:
        if right not in self.may:
            raise NotAllowed(f"The mirror may not {right}, or is in a dry run. Nothing was sent.")


def endpoint_of(mirror: Mirror) -> Endpoint:
    try:
        token, identity = unseal(mirror.sealed_token), unseal(mirror.sealed_client_certificate)
    except InvalidToken:
        raise MirrorError(
            "The mirror's secrets were encrypted with another secret key than this process has. "
            "Give them again."
        ) from None
    held_back = {Mirror.Right.CORDON, Mirror.Right.STOP} if mirror.dry_run else set()
    may = frozenset(mirror.may) - held_back
    return Endpoint(mirror.url, token, mirror.ca_certificate, identity, mirror.tls_server_name, may)


def tls_context(ca_certificate: str, client_certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_certificate:
        context.load_verify_locations(cadata=ca_certificate)
    else:
        context.load_default_certs()
    if client_certificate:
        with tempfile.NamedTemporaryFile("w", encoding="ascii") as file:  # ssl takes only a path
            file.write(client_certificate)
            file.flush()
            context.load_cert_chain(file.name, password="")  # or OpenSSL would prompt for one
    return context

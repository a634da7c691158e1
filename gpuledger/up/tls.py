"""The certificate that the server shows: the operator's, or one from the private authority."""

import ssl
from collections.abc import Sequence
from pathlib import Path

from django.conf import settings

from inventory.authority import authority

AUTHORITY_FILE = settings.DATA_DIR / "ca.crt"


def private_certificate(names: Sequence[str]) -> tuple[Path, Path]:
    AUTHORITY_FILE.write_text(authority().certificate_pem)
    try:
        return authority().web_certificate(names)
    except ValueError as error:
        raise SystemExit(f"No certificate can be made for {', '.join(names)}: {error}") from None


def checked_certificate(chain: Path, key: Path) -> tuple[Path, Path]:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise SystemExit(
            f"Cannot serve HTTPS with {chain} and {key}: {error.strerror}. --tls-cert takes a PEM "
            "certificate chain, and --tls-key its key, with no passphrase."
        ) from None
    return chain, key

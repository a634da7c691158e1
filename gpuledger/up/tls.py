"""The certificate that the server shows: the operator's, or one from the private authority."""

import logging
import os
import secrets
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path

from django.conf import settings

from gpuledger.up.web import WebServer
from gpuledger_agent.files import replace_file
from inventory.enrolment.authority import authority
from inventory.enrolment.certificates import SERVER_LIFE, is_due

AUTHORITY_FILE = settings.DATA_DIR / "ca.crt"
SERVED_LINK = settings.DATA_DIR / "served.pem"
CHECK_INTERVALS = 6

log = logging.getLogger(__name__)


def private_certificate(names: Sequence[str]) -> tuple[Path, Path]:
    replace_file(AUTHORITY_FILE, authority().certificate_pem.encode(), 0o644)
    try:
        return authority().web_certificate(names)
    except ValueError as error:
        raise SystemExit(f"No certificate can be made for {', '.join(names)}: {error}") from None


def renew_private(chain: Path, names: Sequence[str]) -> None:
    """Renews only when due, or servers that share a folder would overwrite each other's names."""
    if not chain.exists() or is_due(chain.read_bytes(), SERVER_LIFE):
        private_certificate(names)


def checked_certificate(chain: Path, key: Path) -> tuple[Path, Path]:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(chain, key, password="")
    except OSError as error:
        raise SystemExit(
            f"Cannot serve HTTPS with {chain} and {key}: {error.strerror}. --tls-cert takes a PEM "
            "certificate chain, and --tls-key its key, with no passphrase."
        ) from None
    return chain, key


def note_served(files: tuple[Path, Path] | None) -> None:
    """Records which certificate is served, so that `doctor` can check it."""
    if files:
        draft = SERVED_LINK.with_name(f".served-{secrets.token_hex(4)}")
        draft.symlink_to(files[0].absolute())
        os.replace(draft, SERVED_LINK)
    else:
        SERVED_LINK.unlink(missing_ok=True)


def keep_current(server: WebServer, files: tuple[Path, Path], renew: Callable[[], object]) -> None:
    """Reloads the certificate whenever it is renewed, until the server dies."""
    served = files[0].read_bytes()
    while not server.wait(CHECK_INTERVALS * settings.POLL_SECONDS):
        try:
            renew()
            if (current := files[0].read_bytes()) != served:
                server.reload()
                served = current
        except (SystemExit, OSError) as error:
            log.warning("Still serving the old certificate. %s", error)

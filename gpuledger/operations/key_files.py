"""The files of a data folder that cannot be made again."""

from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

SECRET_KEY = "secret-key"
AUTHORITY = "tls/authority.pem"
LOCAL_AGENT = "agent/agent.json"
ALL = (SECRET_KEY, AUTHORITY, LOCAL_AGENT)


def authority_pin(folder: Path) -> str | None:
    """None if the authority is absent or damaged. Unlike `Authority.open`, this creates nothing."""
    try:
        pem = (folder / AUTHORITY).read_bytes()
        serialization.load_pem_private_key(pem, password=None)
        return x509.load_pem_x509_certificate(pem).fingerprint(hashes.SHA256()).hex()
    except (OSError, ValueError):
        return None

"""The keys of a test cluster."""

import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

KEY_USAGES = (
    *("digital_signature", "content_commitment", "key_encipherment", "data_encipherment"),
    *("key_agreement", "crl_sign", "encipher_only", "decipher_only"),
)


def write_certificates(folder, addresses):
    """Writes ca.crt, server.crt, server.key and accounts.key. Returns a client's TLS context."""
    authority = ec.generate_private_key(ec.SECP256R1())
    server = _write_key(folder / "server.key")
    _write_key(folder / "accounts.key")
    signs = x509.KeyUsage(key_cert_sign=True, **dict.fromkeys(KEY_USAGES, False))
    names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(a)) for a in addresses])
    _write_certificate(
        folder / "ca.crt", authority, authority, x509.BasicConstraints(True, None), signs
    )
    _write_certificate(folder / "server.crt", server, authority, names)
    return ssl.create_default_context(cafile=folder / "ca.crt")


def _write_key(path):
    key = ec.generate_private_key(ec.SECP256R1())
    form = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(*form, serialization.NoEncryption()))
    return key


def _write_certificate(path, key, authority, *extensions):
    now = datetime.now(UTC)
    builder = x509.CertificateBuilder(
        issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
        subject_name=x509.Name.from_rfc4514_string(f"CN={path.stem}"),
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=7),
    )
    for extension in extensions:
        builder = builder.add_extension(extension, critical=True)
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    certificate = builder.sign(authority, hashes.SHA256())
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))

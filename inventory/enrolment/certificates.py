"""The private certificate authority by which the server and its agents know each other."""

import fcntl
import ipaddress
import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from gpuledger_agent.files import write_private
from gpuledger_agent.wire import SERVER_IDENTITY

AUTHORITY_LIFE = timedelta(days=30 * 365)
NODE_LIFE = timedelta(days=90)
UNRENEWED_LIFE = timedelta(days=10 * 365)  # for an agent too old to renew
SERVER_LIFE = timedelta(days=365)  # browsers refuse more than 398 days
CLOCK_SKEW = timedelta(days=2)  # covers a node whose clock is set to the wrong time zone
_NO_CHECK_TIME = 0x200000  # OpenSSL's X509_V_FLAG_NO_CHECK_TIME, which Python does not name

Key = ec.EllipticCurvePrivateKey


class Authority:
    """Each PEM file in the folder holds a key with its certificate, so one rename replaces both."""

    def __init__(self, folder: Path, key: Key, certificate: x509.Certificate) -> None:
        self._folder, self._key, self._certificate = folder, key, certificate
        self.certificate_pem = _certificate_pem(certificate)
        self.pin = certificate.fingerprint(hashes.SHA256()).hex()
        self._polling: tuple[bytes, ssl.SSLContext] | None = None
        self._undated: tuple[bytes, ssl.SSLContext] | None = None

    @classmethod
    def open(cls, folder: Path) -> Self:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = folder / "authority.pem"
        with _locked(folder):
            if not path.exists():
                write_private(path, _new_authority())
        pem = path.read_bytes()
        key = serialization.load_pem_private_key(pem, password=None)
        if not isinstance(key, Key):
            raise ValueError(f"{path} holds a kind of key that gpuledger did not make.")
        return cls(folder, key, x509.load_pem_x509_certificate(pem))

    def issue_node(self, identity: str, life: timedelta = NODE_LIFE) -> tuple[str, str]:
        """A node's certificate and key.

        They only allow serving, so that no node can poll another.
        """
        return self._issue([x509.DNSName(identity)], ExtendedKeyUsageOID.SERVER_AUTH, life)

    def polling_context(self) -> ssl.SSLContext:
        """The TLS context for polls. Pass the node's identity as `server_hostname`.

        Call this for each use. It returns the same object until the certificate is renewed.
        """
        if self._polling and not is_due(self._polling[0], SERVER_LIFE):
            return self._polling[1]
        self._polling = self._new_polling_context()
        return self._polling[1]

    def undated_polling_context(self) -> ssl.SSLContext:
        """A polling context that ignores dates, for a certificate that is not yet valid.

        The server issued that certificate itself, so the server's clock must have been put back.
        """
        if not self._undated or is_due(self._undated[0], SERVER_LIFE):
            self._undated = self._new_polling_context()
            self._undated[1].verify_flags |= _NO_CHECK_TIME
        return self._undated[1]

    def _new_polling_context(self) -> tuple[bytes, ssl.SSLContext]:
        names = [x509.DNSName(SERVER_IDENTITY)]
        path = self._current("polling.pem", names, ExtendedKeyUsageOID.CLIENT_AUTH)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.load_verify_locations(cadata=self.certificate_pem)
        context.load_cert_chain(path)
        return path.read_bytes(), context

    def web_certificate(self, names: Sequence[str]) -> tuple[Path, Path]:
        """The files of a certificate chain and its key, for HTTPS at these names and addresses."""
        subjects = list(dict.fromkeys(map(_general_name, [SERVER_IDENTITY, *names])))
        path = self._current("web.pem", subjects, ExtendedKeyUsageOID.SERVER_AUTH)
        return path, path

    def _current(
        self, filename: str, names: Sequence[x509.GeneralName], usage: x509.ObjectIdentifier
    ) -> Path:
        path = self._folder / filename
        with _locked(self._folder):
            if not (path.exists() and self._still_serves(path, names)):
                certificate, key = self._issue(names, usage, SERVER_LIFE)
                write_private(path, certificate + self.certificate_pem + key)
        return path

    def _still_serves(self, path: Path, names: Sequence[x509.GeneralName]) -> bool:
        certificate, *issuers = x509.load_pem_x509_certificates(path.read_bytes())
        named = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return (
            issuers == [self._certificate]
            and set(named) == set(names)
            and not is_due(path.read_bytes(), SERVER_LIFE)
        )

    def _issue(
        self, names: Sequence[x509.GeneralName], usage: x509.ObjectIdentifier, life: timedelta
    ) -> tuple[str, str]:
        key = ec.generate_private_key(ec.SECP256R1())
        certificate = (
            _builder(_name("gpuledger"), key, self._certificate.subject, self._key, life)
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .add_extension(_key_usage(is_authority=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([usage]), critical=False)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return _certificate_pem(certificate), _key_pem(key)


def is_due(pem: bytes, life: timedelta) -> bool:
    """Whether to renew a certificate, because under half of `life` is left, or more than `life`."""
    try:
        left = x509.load_pem_x509_certificate(pem).not_valid_after_utc - datetime.now(UTC)
    except (ValueError, x509.InvalidVersion):
        return True
    return not life / 2 < left <= life + CLOCK_SKEW


def _new_authority() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    # Browsers confuse two authorities that have the same name.
    name = _name(f"gpuledger authority {os.urandom(4).hex()}")
    certificate = (
        _builder(name, key, name, key, AUTHORITY_LIFE)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(_key_usage(is_authority=True), critical=True)
        .sign(key, hashes.SHA256())
    )
    return _certificate_pem(certificate) + _key_pem(key)


def _builder(
    subject: x509.Name, key: Key, issuer: x509.Name, issuer_key: Key, life: timedelta
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW)
        .not_valid_after(now + life)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(issuer_id, critical=False)
    )


def _key_usage(*, is_authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=is_authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]").partition("%")[0]))
    except ValueError:
        return x509.DNSName(host.lower().encode("idna").decode("ascii"))


def _certificate_pem(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(serialization.Encoding.PEM).decode("ascii")


def _key_pem(key: Key) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode("ascii")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    with (folder / "lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield

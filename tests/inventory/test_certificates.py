import hashlib
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509

from gpuledger_agent.wire import SERVER_IDENTITY
from inventory.enrolment import certificates
from inventory.enrolment.certificates import Authority

NODE = "abc.node.gpuledger.invalid"


@pytest.fixture
def authority(tmp_path):
    return Authority.open(tmp_path / "tls")


def context(protocol, authority, *files):
    made = ssl.SSLContext(protocol)
    made.verify_flags |= ssl.VERIFY_X509_STRICT
    made.load_verify_locations(cadata=authority.certificate_pem)
    if files:
        made.load_cert_chain(*files)
    return made


def node_context(protocol, authority, folder):
    (folder / "node.pem").write_text("".join(authority.issue_node(NODE)))
    made = context(protocol, authority, folder / "node.pem")
    made.verify_mode = ssl.CERT_REQUIRED
    return made


def shake_hands(client, server, name):
    """Returns the client's certificate as the server saw it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=name), server.wrap_bio(up, down, True)
    for end in ends * 3:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[1].getpeercert()


def test_racing_first_starts_agree_on_one_authority(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        pins = {made.pin for made in pool.map(Authority.open, [tmp_path / "tls"] * 8)}
    der = ssl.PEM_cert_to_DER_cert(Authority.open(tmp_path / "tls").certificate_pem)
    assert pins == {hashlib.sha256(der).hexdigest()}


def test_only_the_owner_can_read_keys(authority, tmp_path):
    authority.polling_context()
    authority.web_certificate([])
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.glob("tls/*.pem")}
    assert modes == {"authority.pem": 0o600, "polling.pem": 0o600, "web.pem": 0o600}


def test_the_server_and_a_node_know_each_other(authority, tmp_path):
    node = node_context(ssl.PROTOCOL_TLS_SERVER, authority, tmp_path)
    peer = shake_hands(authority.polling_context(), node, NODE)
    assert peer["subjectAltName"] == (("DNS", SERVER_IDENTITY),)


@pytest.mark.parametrize("name", [SERVER_IDENTITY, "other.node.gpuledger.invalid"])
def test_a_node_cannot_answer_for_anyone_else(authority, tmp_path, name):
    node = node_context(ssl.PROTOCOL_TLS_SERVER, authority, tmp_path)
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        shake_hands(authority.polling_context(), node, name)


def test_a_node_cannot_poll(authority, tmp_path):
    client = node_context(ssl.PROTOCOL_TLS_CLIENT, authority, tmp_path)
    server = node_context(ssl.PROTOCOL_TLS_SERVER, authority, tmp_path)
    with pytest.raises(ssl.SSLCertVerificationError, match="purpose"):
        shake_hands(client, server, NODE)


@pytest.mark.parametrize("name", [SERVER_IDENTITY, "ledger.example", "192.0.2.1", "::1"])
def test_the_web_certificate_is_good_for_each_name(authority, name):
    files = authority.web_certificate(["Ledger.example", "192.0.2.1", "[::1]"])
    server = context(ssl.PROTOCOL_TLS_SERVER, authority, *files)
    assert shake_hands(context(ssl.PROTOCOL_TLS_CLIENT, authority), server, name) is None


def web_certificate(authority, *names):
    return x509.load_pem_x509_certificate(authority.web_certificate(names)[0].read_bytes())


def test_the_web_certificate_suits_browsers_and_slow_clocks(authority):
    made = web_certificate(authority)
    assert made.not_valid_after_utc - made.not_valid_before_utc < timedelta(days=398)
    assert made.not_valid_before_utc < datetime.now(UTC) - timedelta(days=1)


def test_the_web_certificate_is_kept_until_its_names_change(authority):
    first = web_certificate(authority, "a.example", "b.example")
    assert web_certificate(authority, "b.example", "a.example") == first
    assert web_certificate(authority, "a.example") != first


def test_the_polling_certificate_is_renewed_in_a_running_process(authority, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "SERVER_LIFE", timedelta(days=-1))
        expired = authority.polling_context()
    node = node_context(ssl.PROTOCOL_TLS_SERVER, authority, tmp_path)
    with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
        shake_hands(expired, node, NODE)
    renewed = authority.polling_context()
    assert shake_hands(renewed, node, NODE)
    assert authority.polling_context() is renewed


def test_the_web_certificate_is_renewed_near_its_end(authority, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(certificates, "SERVER_LIFE", timedelta(days=5))
        old = web_certificate(authority)
    assert web_certificate(authority).not_valid_after_utc > old.not_valid_after_utc

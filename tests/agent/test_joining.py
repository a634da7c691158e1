from pathlib import Path

import pytest

from gpuledger_agent.errors import AgentError
from gpuledger_agent.options import Options
from gpuledger_agent.transport import Endpoint
from gpuledger_agent.wire import Labels, PollReply
from inventory.enrolment.certificates import Authority
from tests.agent.registrar import FakeRegistrar


@pytest.fixture
def other_authority(tmp_path):
    return Authority.open(tmp_path / "other")


def test_a_node_joins_on_loopback_and_keeps_its_key_private(start, registrar, tmp_path):
    agent = start(labels=Labels(pool="train"))
    [enrolment] = registrar.enrolments
    assert (enrolment.port, enrolment.labels.pool) == (agent.state.port, "train")
    assert agent.state.listen == "127.0.0.1"
    assert registrar.tokens_seen == [f"Bearer {registrar.token}"] * 2
    assert registrar.poll() == PollReply("test")
    state = tmp_path / "state/agent.json"
    assert state.stat().st_mode & 0o777 == 0o600
    assert registrar.token not in state.read_text()


def test_an_installer_outlasts_a_busy_server_with_one_key(start, registrar, monkeypatch):
    monkeypatch.setattr("gpuledger_agent.agent.RETRY_SECONDS", (0, 0))
    registrar.answers = {"healthz": [(503, "")], "enrol": [(504, "")]}
    assert start(hands_over=True).state.credentials.ticket.startswith("n1-1.")
    assert registrar.poll() == PollReply("test")


def test_https_is_trusted_through_the_pin(start, authority, cleanup):
    secure = cleanup(FakeRegistrar(authority, authority.web_certificate([])))
    start(server=secure.url)
    assert secure.poll() == PollReply("test")


def test_https_is_trusted_through_the_systems_authorities(
    start, authority, other_authority, cleanup, tmp_path, monkeypatch
):
    (tmp_path / "system.pem").write_text(other_authority.certificate_pem)
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "system.pem"))
    proxy = cleanup(FakeRegistrar(authority, other_authority.web_certificate(["127.0.0.1"])))
    start(server=proxy.url)
    assert proxy.poll() == PollReply("test")


def test_showing_the_pinned_authority_without_its_key_earns_no_token(
    start, authority, other_authority, cleanup
):
    impostor = cleanup(FakeRegistrar(authority, other_authority.web_certificate(["127.0.0.1"])))
    with pytest.raises(AgentError, match="the token was not sent"):
        start(server=impostor.url)
    assert impostor.tokens_seen == []


def test_an_authority_appended_to_the_pinned_one_earns_no_token(
    start, authority, other_authority, cleanup
):
    impostor = cleanup(FakeRegistrar(authority, other_authority.web_certificate([])))
    both = authority.certificate_pem + other_authority.certificate_pem
    impostor.answers["healthz"] = [(200, {"ca_certificate": both})]
    with pytest.raises(AgentError):
        start(server=impostor.url)
    assert impostor.tokens_seen == []


def test_another_servers_token_is_never_sent(start, registrar, other_authority):
    with pytest.raises(AgentError, match="not the server that made this token"):
        start(token=f"secret.{other_authority.pin}")
    assert registrar.tokens_seen == []


@pytest.mark.parametrize(
    ("action", "status", "body", "message"),
    [
        ("healthz", 302, {}, "follows no redirects"),
        ("healthz", 200, "a web page", "not as a ready gpuledger server"),
        ("join", 307, {}, "follows no redirects"),
        ("join", 409, {"detail": "That name is taken."}, "^That name is taken.$"),
        ("enrol", 409, {"detail": "Open that port."}, "^Open that port.$"),
    ],
)
def test_a_failed_join_says_why_and_leaves_nothing(
    start, registrar, tmp_path, action, status, body, message
):
    registrar.answers[action] = [(status, body)]
    with pytest.raises(AgentError, match=message):
        start()
    assert not (tmp_path / "state/agent.json").exists()
    assert start(name="n2").state.is_enrolled


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": ""}, "give --server and --token"),
        ({"token": "cut.abc"}, "not a whole join token"),
    ],
)
def test_joining_needs_a_whole_token(start, options, message):
    with pytest.raises(AgentError, match=message):
        start(**options)


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("http://ledger.invalid", "Use https for ledger.invalid"),
        ("http://127.0.0.1.invalid", "Plain http"),
        ("ledger.invalid:8000", "not a server's URL"),
        ("https://ledger.invalid:port", "not a server's URL"),
    ],
)
def test_an_unsafe_or_broken_url_is_refused(url, message):
    with pytest.raises(AgentError, match=message):
        Endpoint.parse(url)


@pytest.mark.parametrize(
    ("server", "flags", "listen", "advertise"),
    [
        ("http://localhost", {}, "::1", ""),
        ("https://ledger.invalid", {}, "", ""),
        ("http://localhost", {"advertise": "n1.invalid"}, "", "n1.invalid"),
        ("http://localhost", {"advertise": "localhost"}, "127.0.0.1", "localhost"),
        ("http://localhost", {"listen": "0.0.0.0"}, "0.0.0.0", ""),
        ("https://ledger.invalid", {"listen": "192.0.2.1"}, "192.0.2.1", "192.0.2.1"),
    ],
)
def test_the_agent_listens_beyond_loopback_only_when_it_must(server, flags, listen, advertise):
    options = Options(Path(), **flags)
    assert options.listen_address(server, local_address="::1") == listen
    assert options.advertised_address() == advertise

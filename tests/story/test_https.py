"""HTTPS, and agents that join over it. Everything here stays on loopback."""

import ipaddress
import socket
import ssl

import httpx
import pytest

from gpuledger.up.address import Address
from gpuledger.up.command import needs_https
from inventory.enrolment.certificates import Authority
from tests.story.clients import Browser, HttpApi, http_client


def trusting(**where):
    return ssl.create_default_context(**where)


def test_an_agent_joins_over_https_by_the_pin_in_its_token(site, four_cards):
    server = site.up("--tls-name", "ledger.example.com")
    server.wait_for(f"Have browsers trust {site.data}/ca.crt")
    trust = trusting(cafile=site.data / "ca.crt")
    token = site.token("root", "admin")

    wrong_pin = site.join("gpu-1", f"{token.partition('.')[0]}.{'0' * 64}", **four_cards)
    assert wrong_pin.wait() == 1
    assert "is not the server that made this token" in wrong_pin.output

    site.join("gpu-1", token, **four_cards).wait_for("with 4 GPUs")
    assert site.url.startswith("https://127.0.0.1:")
    HttpApi(site.url, token, verify=trust).wait_for_node("gpu-1", "ready")

    browser = Browser(site.url, verify=trust).sign_in("admin", site.password)
    assert {cookie.secure for cookie in browser.client.cookies.jar} == {True}
    with socket.create_connection(("127.0.0.1", site.port)) as connection:
        trust.wrap_socket(connection, server_hostname="ledger.example.com").close()
    with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
        http_client(site.url).get("/healthz")


def test_the_operators_own_certificate_is_served(site, tmp_path):
    issuer = Authority.open(tmp_path / "issuer")
    chain, key = issuer.web_certificate(["127.0.0.1"])
    (tmp_path / "junk.pem").write_text("not a key")

    refusal = site.run(
        "up", "--port", 0, "--tls-cert", chain, "--tls-key", tmp_path / "junk.pem", status=1
    )
    assert "Cannot serve HTTPS with" in refusal

    site.up("--tls-cert", chain, "--tls-key", key)
    client = http_client(site.url, verify=trusting(cadata=issuer.certificate_pem))
    assert client.get("/healthz").json()["status"] == "ok"


def test_behind_a_proxy_it_serves_http_and_links_to_https(site):
    site.up(GPULEDGER_BEHIND_PROXY="1")
    api = site.api()
    api.add_node(gpus=2)
    api.client.headers.update({"Host": "ledger.example.com", "X-Forwarded-Proto": "https"})

    assert site.url.startswith("http://")
    assert api.get("/gpus?limit=1")["next"].startswith("https://ledger.example.com/api/v1/gpus?")


def test_an_agent_that_cannot_be_reached_fails_to_join_with_advice(site, four_cards):
    site.up()
    token = site.token("root", "admin")

    agent = site.join(
        "gpu-1", token, "--listen", "127.0.0.1", "--advertise", "127.0.0.2", **four_cards
    )

    assert agent.wait() == 1
    assert "The agent at 127.0.0.2" in agent.output
    assert "give an address that it can reach with --advertise" in agent.output
    assert HttpApi(site.url, token).items("/nodes") == []


@pytest.mark.parametrize(
    ("ip", "behind_proxy", "expected"),
    [
        ("127.0.0.1", "0", False),
        ("::1", "0", False),
        ("0.0.0.0", "0", True),
        ("192.0.2.7", "0", True),
        ("192.0.2.7", "1", False),
    ],
)
def test_beyond_loopback_only_a_proxy_excuses_https(monkeypatch, ip, behind_proxy, expected):
    monkeypatch.setenv("GPULEDGER_BEHIND_PROXY", behind_proxy)

    assert needs_https(Address(ip, ipaddress.ip_address(ip), 8000)) is expected

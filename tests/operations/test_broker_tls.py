"""rediss://, against a real Redis that speaks TLS."""

import shutil
from contextlib import ExitStack

import pytest

from gpuledger import environment
from inventory.enrolment.certificates import Authority
from tests.story.processes import Process, free_port, until


@pytest.fixture
def redis_named(tmp_path):
    """redis_named(HOST) is the URL of a Redis on 127.0.0.1 whose certificate names that host."""
    program = shutil.which("redis-server") or pytest.skip("needs redis-server on PATH")
    authority = Authority.open(tmp_path / "issuer")
    (tmp_path / "ca.pem").write_text(authority.certificate_pem)

    def start(host):
        (chain, key), port = authority.web_certificate([host]), free_port()
        command = [program, "--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--save", ""]
        command += ["--tls-cert-file", chain, "--tls-key-file", key, "--tls-auth-clients", "no"]
        server = Process(command, tmp_path / "redis.log", cwd=tmp_path)
        cleanup.callback(server.kill)
        server.wait_for("Ready to accept connections")
        return f"rediss://127.0.0.1:{port}/0"

    with ExitStack() as cleanup:
        yield start


def test_an_unknown_issuer_is_refused_by_the_server_and_by_workers(redis_named, used):
    used.environment["GPULEDGER_BROKER_URL"] = redis_named("127.0.0.1")
    server, worker = used.start("up", "--port", 0), used.celery("worker")
    until(lambda: "cannot be used" in server.output or "is up at" in server.output)
    assert "certificate verify failed" in server.output
    worker.wait_for("certificate verify failed")


def test_a_certificate_for_another_host_is_refused(redis_named, used, tmp_path):
    url = f"{redis_named('redis.example.com')}?ssl_ca_certs={tmp_path}/ca.pem"
    assert "mismatch" in used.run("up", "--port", 0, status=1, GPULEDGER_BROKER_URL=url)


def test_a_private_issuer_can_be_named(redis_named, used, tmp_path):
    url = f"{redis_named('127.0.0.1')}?ssl_ca_certs={tmp_path}/ca.pem"
    used.environment["GPULEDGER_BROKER_URL"] = url
    assert "insecure" not in used.up().output
    used.celery("worker")
    used.celery("beat")
    until(lambda: used.start("doctor").wait() == 0)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("rediss://host?ssl_cert_reqs=yes", "ssl_cert_reqs"),
        ("rediss://host?ssl_ca_cert=/ca.pem", "ssl_ca_cert="),
        ("redis://host?ssl_ca_certs=/absent/ca.pem", "/absent/ca.pem"),
    ],
)
def test_a_wrong_tls_option_is_named(monkeypatch, url, cause):
    monkeypatch.setenv("GPULEDGER_BROKER_URL", url)
    with pytest.raises(SystemExit, match=cause):
        environment.broker_url()

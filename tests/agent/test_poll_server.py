import socket
import ssl
import subprocess
import sys

import pytest

from gpuledger_agent import poll_server
from gpuledger_agent.poll_server import MAX_CONNECTIONS, PollServer, listen, serving_context
from gpuledger_agent.wire import Credentials, PollReply
from inventory.enrolment import certificates
from inventory.enrolment.certificates import Authority
from tests.agent.registrar import connect, poll_over

NODE = "n1.node.gpuledger.invalid"


@pytest.fixture
def replies():
    return [PollReply("first"), PollReply("second"), PollReply("third")]


@pytest.fixture
def server(authority, tmp_path, cleanup, replies):
    credentials = Credentials("", authority.certificate_pem, *authority.issue_node(NODE))
    context = serving_context(credentials, tmp_path)
    return cleanup(PollServer(listen("127.0.0.1", 0), context, lambda: replies.pop(0)))


@pytest.fixture
def connection(server, authority, cleanup):
    return cleanup(connect(authority.polling_context(), NODE, server.port))


def test_one_connection_serves_many_polls(connection):
    assert [poll_over(connection).agent_version for _ in range(2)] == ["first", "second"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/", 404),
        ("POST", "/v1/poll", 501),
        ("PUT", "/v1/drain?reason=fans", 404),  # it has no --drain-slurm
        ("DELETE", "/v1/drain", 404),
    ],
)
def test_the_agent_takes_no_other_request(connection, method, path, status):
    connection.request(method, path)
    assert connection.getresponse().status == status


def test_the_nvml_child_is_spared_the_memory_of_openssl():
    loaded = "import sys, gpuledger_agent.nvidia.child; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", loaded], text=True).split()
    assert {"gpuledger_agent.wire", "hashlib", "ssl"} & set(modules) == {"gpuledger_agent.wire"}


def test_a_bug_in_the_agent_becomes_an_error_reply(connection, replies):
    replies.clear()
    assert "The agent failed with IndexError" in poll_over(connection).error


@pytest.fixture(params=["nobody", "a node", "another client", "another server"])
def stranger(request, authority, tmp_path, monkeypatch):
    context = ssl.create_default_context()
    if request.param == "a node":
        (tmp_path / "node.pem").write_text("".join(authority.issue_node("n2.invalid")))
        context.load_cert_chain(tmp_path / "node.pem")
    elif request.param == "another client":
        monkeypatch.setattr(certificates, "SERVER_IDENTITY", "other.gpuledger.invalid")
        context = authority.polling_context()
    elif request.param == "another server":
        context = Authority.open(tmp_path / "other").polling_context()
    context.load_verify_locations(cadata=authority.certificate_pem)
    return context


def test_only_its_own_server_can_poll(server, stranger, cleanup, replies):
    with pytest.raises((ssl.SSLError, ConnectionError)):
        poll_over(cleanup(connect(stranger, NODE, server.port)))
    assert len(replies) == 3


def test_stalled_handshakes_are_bounded_and_block_no_poll(
    server, connection, authority, cleanup, monkeypatch
):
    poll_over(connection)
    monkeypatch.setattr(poll_server, "HANDSHAKE_SECONDS", 600)
    address = ("127.0.0.1", server.port)
    stalled = [cleanup(socket.create_connection(address, 20)) for _ in range(MAX_CONNECTIONS + 5)]
    assert stalled[0].recv(1) == b""
    assert poll_over(connection).agent_version == "second"
    newcomer = cleanup(connect(authority.polling_context(), NODE, server.port))
    assert poll_over(newcomer).agent_version == "third"


def test_a_stalled_handshake_is_dropped(server, cleanup, monkeypatch):
    monkeypatch.setattr(poll_server, "HANDSHAKE_SECONDS", 0.01)
    assert cleanup(socket.create_connection(("127.0.0.1", server.port), 20)).recv(1) == b""


def test_closing_ends_kept_connections_and_frees_the_port(server, connection):
    poll_over(connection)
    server.close()
    with pytest.raises((ssl.SSLError, ConnectionError)):
        poll_over(connection)
    listen("127.0.0.1", server.port).close()

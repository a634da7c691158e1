"""Clients that stall, for a server that the test itself started on loopback."""

import socket
import ssl
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

# With this cookie, Django reads the body of a sign-in form to find the token that goes with it.
SIGN_IN_FORM = {
    "Cookie": f"csrftoken={'a' * 32}",
    "Content-Type": "application/x-www-form-urlencoded",
    "Referer": "https://127.0.0.1/",
}


def connect(url):
    """Its receive buffer is small, so that the kernel does not read a download for it."""
    where, connection = urlsplit(url), socket.socket()
    assert where.hostname in ("127.0.0.1", "localhost")
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(90)
    connection.connect(("127.0.0.1", where.port))
    if where.scheme == "http":
        return connection
    unverified = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    unverified.check_hostname, unverified.verify_mode = False, ssl.CERT_NONE
    return unverified.wrap_socket(connection)


def head(method, path, headers):
    lines = (f"{name}: {value}\r\n" for name, value in {"Host": "127.0.0.1", **headers}.items())
    return f"{method} {path} HTTP/1.1\r\n{''.join(lines)}\r\n".encode()


@contextmanager
def stalled(url, count, sent):
    """Connections that have each sent these bytes, and then send and read nothing."""
    with ExitStack() as cleanup:
        connections = [cleanup.enter_context(connect(url)) for _ in range(count)]
        for connection in connections:
            with suppress(ConnectionError):  # the server has refused it already
                connection.sendall(sent)
        yield connections


def unfinished_bodies(url, count, path="/login", headers=SIGN_IN_FORM):
    """Each promises 100 bytes and sends 10."""
    return stalled(url, count, head("POST", path, {**headers, "Content-Length": 100}) + b"a" * 10)


def unread_downloads(url, count, path, headers):
    return stalled(url, count, head("GET", path, headers))


def is_dropped(connection):
    """Whether the server's end is closed. To read would be progress, so this asks the kernel."""
    try:
        ours, theirs = connection.getsockname()[1], connection.getpeername()[1]
    except OSError:
        return True
    established = f":{theirs:04X} 0100007F:{ours:04X} 01 "
    return established not in Path("/proc/net/tcp").read_text()

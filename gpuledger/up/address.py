"""Where the server listens."""

import argparse
import errno
import ipaddress
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

DEFAULT_HOST = "127.0.0.1"
DEFAULT_PORT = 8000


@dataclass(frozen=True)
class Address:
    host: str  # as the user gave it
    ip: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int

    @classmethod
    def claim(cls, host: str, port: int) -> tuple[Self, socket.socket]:
        """Holds the port with a plain socket, as granian's would share it with another server."""
        host = host.strip("[]")
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
            family, *_, where = min(found, key=lambda each: each[0] != socket.AF_INET)
            holder = socket.create_server(where, family=family)
        except (OSError, UnicodeError) as error:
            raise SystemExit(f"Cannot listen on port {port} of {host}. {_advice(error)}") from None
        ip, port, *_ = holder.getsockname()
        return cls(host, ipaddress.ip_address(ip), port), holder

    @property
    def public_host(self) -> str:
        return socket.gethostname() if self.ip.is_unspecified else self.host

    @property
    def local_host(self) -> str:
        """How a program on this machine reaches the server."""
        if self.ip.is_unspecified:
            return "::1" if self.ip.version == 6 else DEFAULT_HOST
        return self.host

    def names(self) -> list[str]:
        """The names by which people may reach the server, for its certificate."""
        names = [self.public_host, self.local_host]
        if not self.ip.is_unspecified:
            return [*names, str(self.ip)]
        with suppress(OSError):
            full_name, aliases, addresses = socket.gethostbyname_ex(self.public_host)
            names += [full_name, *aliases, *addresses]
        return [*names, "localhost"]


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def port_number(text: str) -> int:
    if not (text.isdecimal() and int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def _advice(error: OSError | UnicodeError) -> str:
    match getattr(error, "errno", None):
        case errno.EADDRINUSE:
            return "It is in use. Stop what uses it, or choose another --port."
        case errno.EACCES:
            return "Only root may use it. Choose a --port above 1023."
    return "Give --host a name or an address of this machine, with no port, or 0.0.0.0 for all."

"""JSON requests to the server: no proxies from the environment, and no redirects."""

from __future__ import annotations

import json
import socket
import ssl
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException, HTTPResponse
from typing import Any
from urllib.parse import urlsplit

from gpuledger_agent.errors import AgentError, RefusedError
from gpuledger_agent.trust import is_loopback

CONNECT_SECONDS = 10.0
ANSWER_SECONDS = 60.0  # an enrolment waits while the server calls back
_MAX_ANSWER_BYTES = 2**20


@dataclass(frozen=True)
class Endpoint:
    url: str
    host: str
    port: int
    prefix: str
    is_secure: bool

    @classmethod
    def parse(cls, url: str) -> Endpoint:
        problem = f"{url!r} is not a server's URL. Give the one that `gpuledger up` prints."
        try:
            parts = urlsplit(url)
            port = parts.port or (443 if parts.scheme == "https" else 80)
            host = (parts.hostname or "").encode("idna").decode("ascii")
        except ValueError:
            raise AgentError(problem) from None
        if parts.scheme not in ("http", "https") or not host or not parts.path.isascii():
            raise AgentError(problem)
        if parts.scheme == "http" and not is_loopback(host):
            raise AgentError(
                f"Plain http would show the token and this node's key to the network. Use "
                f"https for {host}: `gpuledger up --host ADDRESS` serves it."
            )
        return cls(url, host, port, parts.path.rstrip("/"), parts.scheme == "https")

    def connect(self, tls: ssl.SSLContext | None, name: str) -> socket.socket:
        """`name` is the one that the server's certificate must bear."""
        connection = socket.create_connection((self.host, self.port), CONNECT_SECONDS)
        return tls.wrap_socket(connection, server_hostname=name) if tls else connection

    def request(
        self, connection: socket.socket, path: str, body: object = None, token: str = ""
    ) -> dict[str, Any]:
        """A GET, or with a body a POST. It uses up the connection."""
        headers = {"Accept": "application/json", "Content-Type": "application/json"}
        if token:
            headers["Authorization"] = f"Bearer {token}"
        content = None if body is None else json.dumps(body, default=vars).encode()
        connection.settimeout(ANSWER_SECONDS)
        try:
            with closing(connection), closing(HTTPConnection(self.host, self.port)) as http:
                http.sock, http.default_port = connection, 443 if self.is_secure else 80
                http.request("POST" if content else "GET", self.prefix + path, content, headers)
                with http.getresponse() as response:
                    return self._answer(response, path)
        except (OSError, HTTPException) as error:
            raise self.unreachable(error) from None

    def unreachable(self, error: Exception) -> AgentError:
        cause = error if isinstance(error, OSError) else "its answer was not whole HTTP"
        return AgentError(
            f"Cannot reach {self.url}: {cause}. Check that the server is up, and that this is "
            "the URL that it prints, http or https included."
        )

    def _answer(self, response: HTTPResponse, path: str) -> dict[str, Any]:
        try:
            answer = json.loads(response.read(_MAX_ANSWER_BYTES))
        except (ValueError, RecursionError):
            answer = None
        if isinstance(answer, dict):
            if response.status // 100 == 2:
                return answer
            if response.status // 100 == 4 and "detail" in answer:
                raise RefusedError(response.status, str(answer["detail"]))
        if response.status // 100 == 3:
            raise AgentError(
                f"{self.url} redirects to {response.getheader('Location')!r}, and the agent "
                "follows no redirects. Give --server the final URL."
            )
        raise AgentError(
            f"{self.url} answered {path} with status {response.status}, and not as a ready "
            "gpuledger server does. Check the URL and the server's log."
        )

"""The agent's side of joining. The token goes only to a server that has proved who it is."""

from __future__ import annotations

import socket
import ssl
from dataclasses import fields

from gpuledger_agent.errors import AgentError
from gpuledger_agent.transport import Endpoint
from gpuledger_agent.trust import pin_of_token, pinned_certificate
from gpuledger_agent.wire import SERVER_IDENTITY, Credentials, EnrolRequest, JoinRequest

JOIN_PATH = "/api/v1/agents/join"
ENROL_PATH = "/api/v1/agents/enrol"


class Registrar:
    """A server whose certificate authority is the one that the token pins."""

    def __init__(self, endpoint: Endpoint, token: str) -> None:
        self._endpoint, self._token, self._pin = endpoint, token, pin_of_token(token)
        # This first request carries no secret, and its answer is held against the pin.
        connection = self._connect(_unverified_context() if endpoint.is_secure else None)
        self.local_address: str = connection.getsockname()[0]
        health = endpoint.request(connection, "/healthz")
        self._authority = self._pinned(health.get("ca_certificate"))

    def join(self, name: str) -> Credentials:
        answer = self._post(JOIN_PATH, JoinRequest(name))
        self._pinned(answer.get("ca_certificate"))
        values = {field.name: answer.get(field.name) for field in fields(Credentials)}
        if not all(isinstance(value, str) for value in values.values()):
            raise AgentError("The server's answer holds no credentials. Upgrade the agent.")
        return Credentials(**{name: str(value) for name, value in values.items()})

    def enrol(self, request: EnrolRequest) -> None:
        self._post(ENROL_PATH, request)

    def _post(self, path: str, body: object) -> dict[str, object]:
        connection = self._connect_verified() if self._endpoint.is_secure else self._connect(None)
        return self._endpoint.request(connection, path, body, self._token)

    def _pinned(self, pem: object) -> bytes:
        if certificate := pinned_certificate(pem, self._pin):
            return certificate
        raise AgentError(
            f"{self._endpoint.url} is not the server that made this token: its certificate "
            "authority differs. Check the URL, or make a token on that server."
        )

    def _connect(self, tls: ssl.SSLContext | None) -> socket.socket:
        try:
            return self._endpoint.connect(tls, self._endpoint.host)
        except OSError as error:
            raise self._endpoint.unreachable(error) from None

    def _connect_verified(self) -> socket.socket:
        try:
            pinned = ssl.create_default_context(cadata=self._authority)
            return self._endpoint.connect(pinned, SERVER_IDENTITY)
        except OSError:  # the operator's own certificate, or a proxy that knows no such name
            return self._connect_by_public_name()

    def _connect_by_public_name(self) -> socket.socket:
        try:
            return self._endpoint.connect(ssl.create_default_context(), self._endpoint.host)
        except ssl.SSLCertVerificationError as error:
            raise AgentError(
                f"The certificate of {self._endpoint.url} is trusted neither by the token nor by "
                f"this machine ({error.verify_message}), so the token was not sent. Check the "
                "URL and this machine's clock, or name the issuer's file in SSL_CERT_FILE."
            ) from None
        except OSError as error:
            raise self._endpoint.unreachable(error) from None


def _unverified_context() -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context

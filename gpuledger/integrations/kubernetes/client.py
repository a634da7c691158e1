"""Requests to a Kubernetes API server. They go to one address, and follow no redirect.

Replies are read raw, because the library takes many times longer to build its models.
"""

import os
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgspec
import urllib3
from kubernetes.client import ApiClient, ApiException, Configuration

from gpuledger.integrations.kubernetes import replies
from gpuledger.integrations.mirrors.endpoints import TIMEOUT_SECONDS, Endpoint
from gpuledger.integrations.mirrors.errors import MirrorError

T = TypeVar("T")
MAX_REPLY_BYTES = 256 * 2**20
CHUNK_BYTES = 2**18
MAX_QUOTED = 300
JSON, MERGE_PATCH = "application/json", "application/merge-patch+json"
UNREADABLE = (msgspec.MsgspecError, UnicodeError, RecursionError)
BROKEN = (urllib3.exceptions.HTTPError, ApiException, OSError, ValueError)


class KubernetesError(MirrorError):
    pass


class Reply(NamedTuple):
    status: int
    body: bytes

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def failure(self) -> replies.Status:
        try:
            return msgspec.json.decode(self.body, type=replies.Status)
        except UNREADABLE:
            return replies.Status()


@contextmanager
def connect(endpoint: Endpoint, keepalive: Callable[[], None] = lambda: None) -> Iterator["Client"]:
    """`keepalive` is called before each request, so that a long sync can renew its lease."""
    configuration = Configuration(
        host=endpoint.url,
        ca_cert_data=endpoint.ca_certificate or None,
        tls_server_name=endpoint.tls_server_name or None,
        retries=urllib3.Retry(total=False),  # which also follows no redirect
        proxy="",  # or it would take one from the environment
    )
    with ExitStack() as cleanup:
        if endpoint.client_certificate:  # ssl takes only a path
            file = cleanup.enter_context(tempfile.NamedTemporaryFile("w", encoding="ascii"))
            file.write(endpoint.client_certificate)
            file.flush()
            configuration.cert_file = file.name
        api = cleanup.enter_context(ApiClient(configuration))
        api.user_agent = "gpuledger"
        if endpoint.token:
            api.set_default_header("Authorization", f"Bearer {endpoint.token}")
        yield Client(endpoint, api, keepalive)


@dataclass(frozen=True)
class Client:
    """Where a method takes `what`, that completes "The mirror may not ..."."""

    endpoint: Endpoint
    api: ApiClient
    keepalive: Callable[[], None]

    def get(self, path: str, **query: str) -> Reply:
        return self.read(self.open(path, **query))

    def open(self, path: str, **query: str) -> urllib3.HTTPResponse:
        """Sends a GET, and returns before the reply's body is read."""
        return self._send("GET", path, query)

    def write(
        self, right: str, method: str, path: str, body: Mapping[str, Any] | None = None
    ) -> Reply:
        """A PATCH is a JSON merge patch."""
        self.endpoint.require(right)
        return self.read(self._send(method, path, {}, body))

    def read(self, response: urllib3.HTTPResponse) -> Reply:
        body, deadline = bytearray(), time.monotonic() + TIMEOUT_SECONDS
        with response, self.failures_explained():
            while chunk := response.read1(CHUNK_BYTES):
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise self.error(f"sent a reply over the limit of {MAX_REPLY_BYTES >> 20} MiB")
                if time.monotonic() > deadline:
                    raise TimeoutError
        return Reply(response.status, bytes(body))

    def decoded(self, reply: Reply, shape: type[T], what: str) -> T:
        try:
            return msgspec.json.decode(self.checked(reply, what).body, type=shape)
        except UNREADABLE:
            raise self.not_kubernetes() from None

    def checked(self, reply: Reply, what: str) -> Reply:
        if reply.is_success:
            return reply
        if reply.status == 401:
            has_any = self.endpoint.token or self.endpoint.client_certificate
            cause = "refused the credential" if has_any else "needs a token"
            raise self.error(f"{cause}. Give the mirror a service account's valid token")
        if reply.status == 403:
            raise self.error(f"does not let the mirror {what}. Add that to its ClusterRole")
        if 300 <= reply.status < 400:
            raise self.error("answered with a redirect, which is not followed. Give the final URL")
        if reply.status == 404 and not reply.failure.message:
            raise self.not_kubernetes()
        raise self.error(f"answered with HTTP status {reply.status}{self.said(reply)}")

    def said(self, reply: Reply) -> str:
        """Quotes the server's one-line error, unless that repeats the token."""
        message = reply.failure.message
        text = message[:MAX_QUOTED].strip().rstrip(".")
        has_token = self.endpoint.token and self.endpoint.token in message
        return f": {text}" if text and text.isprintable() and not has_token else ""

    def error(self, cause: str) -> KubernetesError:
        return KubernetesError(f"Kubernetes at {self.endpoint.url} {cause}.")

    def not_kubernetes(self) -> KubernetesError:
        return self.error("did not answer as an API server does. Check the URL")

    @contextmanager
    def failures_explained(self) -> Iterator[None]:
        try:
            yield
        except BROKEN as error:
            raise self.error(_cause(error)) from None

    def _send(
        self,
        method: str,
        path: str,
        query: Mapping[str, str],
        body: Mapping[str, Any] | None = None,
    ) -> urllib3.HTTPResponse:
        self.keepalive()
        headers = {"Accept": f"{JSON}, */*"}  # /openid/v1/jwks has a media type of its own
        if body is not None:
            headers["Content-Type"] = MERGE_PATCH if method == "PATCH" else JSON
        request = self.api.param_serialize(
            method, path, query_params=list(query.items()), header_params=headers, body=body
        )
        with self.failures_explained():
            sent = self.api.call_api(*request, _request_timeout=TIMEOUT_SECONDS)
        response: urllib3.HTTPResponse = sent.response
        return response


def _cause(error: BaseException) -> str:
    causes = list(_chain(error))
    for each in causes:
        if isinstance(each, ssl.SSLCertVerificationError):
            return (
                f"showed a certificate that is not trusted ({each.verify_message.rstrip('.')}). "
                "Check the mirror's CA certificate and TLS server name"
            )
    if isinstance(error, urllib3.exceptions.NewConnectionError):
        why = "no such host"
        with suppress(StopIteration):
            numbers = (each.errno or 0 for each in causes if isinstance(each, OSError))
            why = os.strerror(next(number for number in numbers if number > 0))
        return f"could not be reached ({why})"
    if isinstance(error, TimeoutError | urllib3.exceptions.TimeoutError):
        return f"did not answer within {TIMEOUT_SECONDS} seconds"
    if any(isinstance(each, ssl.SSLError) for each in causes):
        return "did not complete a TLS handshake. Check that it serves HTTPS"
    return "broke off the request"


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__

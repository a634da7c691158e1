"""Nomad's HTTP API. The client talks to one address, and follows no redirect.

Only `Client.write` sends anything but a GET, and only what a right of the mirror covers.
"""

import asyncio
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
import msgspec
from yarl import URL

from gpuledger.integrations.mirrors.endpoints import TIMEOUT_SECONDS, Endpoint, tls_context
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_common import bulk

PAGE_SIZE = 1000
AT_ONCE = 8
MAX_REPLY_BYTES = 256 * 2**20
MAX_DETAIL_BYTES = 16 * 2**20
MAX_ITEMS = 1_000_000
MAX_QUOTED = 500
TOO_LARGE = 413
POLICY = 'node { policy = "read" } and namespace "*" { capabilities = ["read-job"] }'
# By right: the requests that it covers, and what they need in the token's policy.
WRITES: dict[str, str] = {
    Mirror.Right.PLACE: (
        r"POST /v1/(jobs|jobs/parse|validate/job|job/[^/]+/plan)|DELETE /v1/job/[^/]+"
    ),
    Mirror.Right.CORDON: r"POST /v1/node/[^/]+/eligibility",
    Mirror.Right.STOP: r"POST /v1/(allocation/[^/]+/stop|client/allocation/[^/]+/restart)",
}
NEEDS: dict[str, str] = {
    Mirror.Right.PLACE: 'the capability "submit-job" in the job\'s namespace',
    Mirror.Right.CORDON: 'node { policy = "write" }',
    Mirror.Right.STOP: 'the capability "alloc-lifecycle" in the job\'s namespace',
}


class NomadError(MirrorError):
    pass


class Response(NamedTuple):
    status: int
    body: bytes
    raft_index: str
    next_token: str


def segment(name: str) -> str:
    """An id as one part of a path."""
    return quote(name, safe="")


@contextmanager
def connect(endpoint: Endpoint, keepalive: Callable[[], None] = lambda: None) -> Iterator["Client"]:
    """`keepalive` is called before each wait for Nomad, so that a long sync can renew its lease."""

    async def open_session() -> aiohttp.ClientSession:
        is_tls = endpoint.url.startswith("https:")
        tls = tls_context(endpoint.ca_certificate, endpoint.client_certificate) if is_tls else True
        headers = {"X-Nomad-Token": endpoint.token} if endpoint.token else None
        return aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=tls), headers=headers)

    with asyncio.Runner() as runner:
        session = runner.run(open_session())
        try:
            yield Client(endpoint, runner, session, keepalive)
        finally:
            runner.run(session.close())


@dataclass(frozen=True)
class Client:
    endpoint: Endpoint
    runner: asyncio.Runner
    session: aiohttp.ClientSession
    keepalive: Callable[[], None]

    def get(self, path: str, **query: str) -> Response:
        self.keepalive()
        return self.runner.run(self._get(path, query, MAX_REPLY_BYTES))

    def write(
        self, right: str, method: str, path: str, body: object = None, **query: str
    ) -> Response:
        """Sends `body` as JSON, or as it is if it is bytes.

        After a NomadError, the write may or may not have happened.
        """
        self.endpoint.require(right)
        is_covered = re.fullmatch(WRITES[right], f"{method} {path}")
        if not is_covered or {".", ".."} & set(path.split("/")):
            raise ValueError(f"The right to {right} does not cover {method} {path}.")
        data = body if body is None or isinstance(body, bytes) else msgspec.json.encode(body)
        self.keepalive()
        return self.runner.run(self._send(method, path, query, MAX_DETAIL_BYTES, data))

    def get_each(self, paths: Sequence[str]) -> Iterator[Response]:
        async def get_all(some: Sequence[str]) -> list[Response]:
            query = {"namespace": "*"}
            return await asyncio.gather(*(self._get(p, query, MAX_DETAIL_BYTES) for p in some))

        for some in bulk.chunks(paths, AT_ONCE):
            self.keepalive()
            yield from self.runner.run(get_all(some))

    def indexes(self, known: dict[str, str], wait_seconds: float = 0) -> dict[str, str]:
        """Each list's Raft index. With a wait, this blocks until one differs from `known`."""

        async def index_of(path: str) -> tuple[str, str]:
            query = {"namespace": "*", "per_page": "1"}
            if wait_seconds:
                query |= {"index": known[path], "wait": f"{round(wait_seconds * 1000)}ms"}
            return path, self.checked(await self._get(path, query, MAX_REPLY_BYTES)).raft_index

        async def first_change() -> dict[str, str]:
            tasks = [asyncio.create_task(index_of(path)) for path in known]
            found = dict(known)
            try:
                for task in asyncio.as_completed(tasks):
                    found.update([await task])
                    if wait_seconds and found != known:
                        break
            finally:
                for each in tasks:
                    each.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)
            return found

        self.keepalive()
        return self.runner.run(first_change())

    def items(self, path: str, **query: str) -> Iterator[msgspec.Raw]:
        """A whole list, in all namespaces. An item can come twice."""
        query |= {"namespace": "*", "per_page": str(PAGE_SIZE)}
        tokens, count = set(), 0
        while True:
            response = self.checked(self.get(path, **query))
            try:
                page = msgspec.json.decode(response.body, type=list[msgspec.Raw])
            except (msgspec.MsgspecError, UnicodeError, RecursionError):
                raise self.error(f"did not answer {path} with a list. Check the URL") from None
            if (count := count + max(len(page), PAGE_SIZE)) > MAX_ITEMS:
                raise self.error(f"lists more than {MAX_ITEMS:,} items in {path}, the limit")
            yield from page
            if not response.next_token:
                return
            if query["per_page"] == "0":
                raise self.error(f"sends pages of {path} that never end. Check the URL")
            if response.next_token in tokens:
                # Older versions compare tokens as text, so that page 1000 leads back to page 20.
                query |= {"per_page": "0", "next_token": ""}
            else:
                query["next_token"] = response.next_token
            tokens.add(response.next_token)

    def checked(self, response: Response) -> Response:
        """Returns the response to a list request, or raises NomadError if it is not a valid one."""
        if response.status in (401, 403):
            what = "refused the token" if self.endpoint.token else "needs a token"
            raise self.error(f"{what}. Give the mirror a valid one whose policy has {POLICY}")
        self._check_status(response)
        if not (response.raft_index.isdecimal() and len(response.raft_index) <= 18):
            raise self.error("did not answer as Nomad's API does. Check the URL")
        return response

    def accepted(self, response: Response, right: str) -> Response:
        """Returns the response to a write, or raises NomadError if Nomad refused the write."""
        if response.status in (401, 403):
            raise self.error(
                f"does not let the mirror {right}. Give it a valid token whose policy has "
                f"{NEEDS[right]}"
            )
        self._check_status(response)
        return response

    def _check_status(self, response: Response) -> None:
        if 300 <= response.status < 400:
            raise self.error("answered with a redirect, which is not followed. Give the final URL")
        if response.status == TOO_LARGE:
            raise self.error(f"sent a reply over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        if response.status != 200:
            quoted = f": {said}" if (said := self.said(response)) else ""
            raise self.error(f"answered with HTTP status {response.status}{quoted}")

    def error(self, cause: str) -> NomadError:
        return NomadError(f"Nomad at {self.endpoint.url} {cause}.")

    def said(self, response: Response) -> str:
        """The start of Nomad's error, but not of a proxy's page that repeats the token."""
        text = " ".join(response.body[:MAX_QUOTED].decode(errors="replace").split()).rstrip(".")
        has_token = self.endpoint.token and self.endpoint.token.encode() in response.body
        return text if text.isprintable() and not (has_token or text.startswith("<")) else ""

    async def _get(self, path: str, query: dict[str, str], max_bytes: int) -> Response:
        return await self._send("GET", path, query, max_bytes, None)

    async def _send(
        self, method: str, path: str, query: dict[str, str], max_bytes: int, body: bytes | None
    ) -> Response:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._fetch(method, path, query, max_bytes, body)
        except TimeoutError:
            cause = f"did not answer within {TIMEOUT_SECONDS} seconds"
        except aiohttp.ClientConnectorCertificateError as error:
            why = getattr(error.certificate_error, "verify_message", "").rstrip(".")
            cause = f"showed a certificate that is not trusted ({why}). Check the mirror's CA "
            cause += "certificate and TLS server name"
        except aiohttp.ClientSSLError:
            cause = "did not complete a TLS handshake. Check that it serves HTTPS"
        except aiohttp.ClientConnectorError as error:
            is_system_error = (error.errno or 0) > 0
            why = os.strerror(error.errno or 0) if is_system_error else "no such host"
            cause = f"could not be reached ({why})"
        except (aiohttp.ClientError, OSError, ValueError):
            cause = "broke off the request"
            if self.endpoint.url.startswith("https:"):
                cause += ". If it verifies HTTPS clients, check the mirror's client certificate"
        raise self.error(cause)

    async def _fetch(
        self, method: str, path: str, query: dict[str, str], max_bytes: int, data: bytes | None
    ) -> Response:
        async with self.session.request(
            method,
            URL(self.endpoint.url + path, encoded=True),
            params=query,
            data=data,
            headers={"Content-Type": "application/json"} if data else None,
            allow_redirects=False,
            server_hostname=self.endpoint.tls_server_name or None,
        ) as reply:
            body = bytearray()
            async for chunk in reply.content.iter_any():
                body += chunk
                if len(body) > max_bytes:
                    return Response(TOO_LARGE, b"", "", "")
            headers = (reply.headers.get(f"X-Nomad-{name}", "") for name in ("Index", "NextToken"))
            return Response(reply.status, bytes(body), *headers)

"""Reading Nomad's HTTP API. It sends GETs only, to one address, and follows no redirect."""

import asyncio
import os
import ssl
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import aiohttp
import msgspec

from gpuledger_common import bulk

TIMEOUT_SECONDS = 20
PAGE_SIZE = 1000
AT_ONCE = 8
MAX_REPLY_BYTES = 256 * 2**20
MAX_DETAIL_BYTES = 16 * 2**20
MAX_ITEMS = 1_000_000
MAX_QUOTED = 200
TOO_LARGE = 413
POLICY = 'node { policy = "read" } and namespace "*" { capabilities = ["read-job"] }'


class NomadError(Exception):
    """Nomad could not be read. The message gives the cause and the fix."""


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(default="", repr=False)
    ca_certificate: str = ""
    client_certificate: str = field(default="", repr=False)  # with its key
    tls_server_name: str = ""


class Response(NamedTuple):
    status: int
    body: bytes
    raft_index: str
    next_token: str


def tls_context(ca_certificate: str, client_certificate: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if ca_certificate:
        context.load_verify_locations(cadata=ca_certificate)
    else:
        context.load_default_certs()
    if client_certificate:
        with tempfile.NamedTemporaryFile("w", encoding="ascii") as file:  # ssl takes only a path
            file.write(client_certificate)
            file.flush()
            context.load_cert_chain(file.name, password="")  # or OpenSSL would prompt for one
    return context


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
        if 300 <= response.status < 400:
            raise self.error("answered with a redirect, which is not followed. Give the final URL")
        if response.status == TOO_LARGE:
            raise self.error(f"sent a reply over the limit of {MAX_REPLY_BYTES >> 20} MiB")
        if response.status != 200:
            raise self.error(f"answered with HTTP status {response.status}{self._said(response)}")
        if not (response.raft_index.isdecimal() and len(response.raft_index) <= 18):
            raise self.error("did not answer as Nomad's API does. Check the URL")
        return response

    def error(self, cause: str) -> NomadError:
        return NomadError(f"Nomad at {self.endpoint.url} {cause}.")

    def _said(self, response: Response) -> str:
        """Quotes Nomad's one-line error, but not a proxy's page that may repeat the token."""
        text = response.body[:MAX_QUOTED].decode(errors="replace").strip().rstrip(".")
        has_token = self.endpoint.token and self.endpoint.token.encode() in response.body
        return f": {text}" if text and text.isprintable() and not has_token else ""

    async def _get(self, path: str, query: dict[str, str], max_bytes: int) -> Response:
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                return await self._fetch(path, query, max_bytes)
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

    async def _fetch(self, path: str, query: dict[str, str], max_bytes: int) -> Response:
        async with self.session.get(
            self.endpoint.url + path,
            params=query,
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

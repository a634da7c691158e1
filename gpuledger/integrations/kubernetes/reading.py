"""Listing the cluster's objects, and then watching them from where the lists left off."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import msgspec
import urllib3

from gpuledger.integrations.kubernetes import objects, replies
from gpuledger.integrations.kubernetes.client import (
    BROKEN,
    CHUNK_BYTES,
    UNREADABLE,
    Client,
    KubernetesError,
    Reply,
)

DRA = "/apis/resource.k8s.io"
PAGE_SIZE = 500
MAX_ITEMS = 1_000_000
MAX_EVENT_BYTES = 16 * 2**20
ABSENT = "absent"  # in place of the version of a list that the cluster does not serve
GONE = 410
# One change brings others, as to a pod and its claim, and they are best applied together.
QUIET_SECONDS, MOST_LINGER_SECONDS = 0.2, 2


@dataclass(frozen=True)
class Resource:
    name: str
    group: str
    shape: Any
    kept_as: type[objects.Kept]
    keep: Callable[[Any], objects.Kept | None]
    selector: str = ""

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}"

    @property
    def is_optional(self) -> bool:
        return self.group.startswith(DRA)

    def key_of(self, metadata: replies.Metadata) -> str:
        return metadata.uid if self is PODS else objects.key_of(metadata)


NODES = Resource("nodes", "/api/v1", replies.Node, objects.Node, objects.node_of)
SLICES = Resource(
    *("resourceslices", f"{DRA}/v1", replies.ResourceSlice, objects.Slice, objects.slice_of),
    selector=f"spec.driver={objects.DRIVER}",
)
CLAIMS = Resource(
    "resourceclaims", f"{DRA}/v1", replies.ResourceClaim, objects.Claim, objects.claim_of
)
PODS = Resource("pods", "/api/v1", replies.Pod, objects.Pod, objects.pod_of, "spec.nodeName!=")
# Claims come after pods, so that a listed pod's claims are in their list.
RESOURCES = (NODES, SLICES, PODS, CLAIMS)


class Expired(KubernetesError):
    """The cluster no longer has the changes since that version."""


class Update(NamedTuple):
    key: str
    object: objects.Kept | None  # None if there is nothing to keep of it
    is_deleted: bool = False

    @property
    def is_over(self) -> bool:
        return self.is_deleted or not self.object or self.object.has_ended


@dataclass
class Feed:
    """One resource's updates, oldest first, and the version that they bring it to."""

    version: str
    updates: list[Update] = field(default_factory=list)
    is_whole: bool = False  # it is a list, so whatever it lacks has gone


Feeds = dict[Resource, Feed]


def list_all(client: Client) -> Feeds:
    # Without this, a role that may list but not watch would have every turn list again.
    served = [each for each in RESOURCES if _may_watch(client, each)]
    return {each: _list(client, each) if each in served else Feed(ABSENT) for each in RESOURCES}


def _may_watch(client: Client, resource: Resource) -> bool:
    response = _open_watch(client, resource, "0", 1, selector="metadata.name=gpuledger-check")
    if response:
        response.close()
    return bool(response)


def _list(client: Client, resource: Resource) -> Feed:
    updates: list[Update] = []
    query = {"limit": str(PAGE_SIZE), "fieldSelector": resource.selector}
    for _ in range(MAX_ITEMS // PAGE_SIZE):
        reply = client.get(resource.path, **query)
        page = client.decoded(reply, replies.Page[resource.shape], f"list {resource.name}")  # type: ignore[name-defined]
        updates += [Update(e.key, e) for e in map(resource.keep, page.items or ()) if e]
        if not page.metadata.next_page:
            return Feed(page.metadata.resource_version, updates, is_whole=True)
        query["continue"] = page.metadata.next_page
    raise client.error(f"lists more than {MAX_ITEMS:,} {resource.name}, the limit")


IsNews = Callable[[Resource, Sequence[Update]], bool]


def watch(
    client: Client, versions: Mapping[str, str], is_news: IsNews, seconds: float = 0
) -> Feeds:
    """The updates since these versions. It waits up to `seconds`, or 1, for one that is news."""
    seconds = max(1, round(seconds))
    feeds = {each: Feed(versions[each.name]) for each in RESOURCES}
    news = threading.Event()
    watches: list[_Watch] = []
    with ExitStack() as cleanup:
        for resource, feed in feeds.items():
            if feed.version == ABSENT:
                if _may_watch(client, resource):
                    feeds[resource] = _list(client, resource)
            elif response := _open_watch(client, resource, feed.version, seconds):
                watches.append(_Watch(client, resource, response, feed, news))
                watches[-1].start()
                cleanup.callback(watches[-1].stop)
            else:
                feed.version = ABSENT
        if not any(feed.is_whole for feed in feeds.values()):
            _wait_for_news(watches, news, is_news, seconds)
        _linger(watches)
    for each in watches:
        if each.failure:
            raise each.failure
    return feeds


def _wait_for_news(
    watches: list["_Watch"], woken: threading.Event, is_news: IsNews, seconds: float
) -> None:
    """A large cluster sends several heartbeats a second, and none of them is worth a turn."""
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and woken.wait(left):
        woken.clear()
        if any(each.has_ended or each.has_news(is_news) for each in watches):
            return


def _linger(watches: list["_Watch"]) -> None:
    deadline, before = time.monotonic() + MOST_LINGER_SECONDS, None
    while (count := sum(each.heard for each in watches)) != before and time.monotonic() < deadline:
        before = count
        time.sleep(QUIET_SECONDS)


def _open_watch(
    client: Client, resource: Resource, version: str, seconds: int, selector: str = ""
) -> urllib3.HTTPResponse | None:
    """None if the cluster does not serve the resource."""
    response = client.open(
        resource.path,
        watch="true",
        resourceVersion=version,
        allowWatchBookmarks="true",
        timeoutSeconds=str(seconds),
        fieldSelector=selector or resource.selector,
    )
    if response.status == 200:
        return response
    reply = client.read(response)
    if reply.status == 404 and resource.is_optional:
        return None
    raise _refusal(client, resource, reply)


def _refusal(client: Client, resource: Resource, reply: Reply) -> KubernetesError:
    if reply.status == GONE:
        return Expired(f"The watch of {resource.name} had expired.")
    try:
        client.checked(reply, f"watch {resource.name}")
    except KubernetesError as error:
        return error
    return client.not_kubernetes()


class _Watch(threading.Thread):
    """Adds a stream's events to a feed. The library's requests block, so each needs a thread."""

    def __init__(
        self,
        client: Client,
        resource: Resource,
        response: urllib3.HTTPResponse,
        feed: Feed,
        news: threading.Event,
    ) -> None:
        super().__init__(daemon=True)
        self._client, self._resource, self._response = client, resource, response
        self._feed, self._news = feed, news
        self.heard = self._checked = 0
        self.has_ended = False
        self.failure: KubernetesError | None = None

    def run(self) -> None:
        try:
            for line in self._lines():
                self._take(msgspec.json.decode(line, type=replies.WatchEvent))
        except UNREADABLE:
            self.failure = self._client.not_kubernetes()
        except KubernetesError as failure:
            self.failure = failure
        finally:
            self.has_ended = True
            self._news.set()

    def has_news(self, is_news: IsNews) -> bool:
        updates = self._feed.updates[self._checked :]
        self._checked += len(updates)
        return bool(updates) and is_news(self._resource, updates)

    def stop(self) -> None:
        with suppress(OSError, ValueError, RuntimeError):  # it has ended already
            self._response.shutdown()
        self.join()
        self._response.close()

    def _lines(self) -> Iterator[bytes]:
        """A stream that breaks off loses nothing, since the next goes on from the last event."""
        rest = b""
        with suppress(*BROKEN):
            while chunk := self._response.read1(CHUNK_BYTES):
                *lines, rest = (rest + chunk).split(b"\n")
                yield from filter(None, lines)
                if len(rest) > MAX_EVENT_BYTES:
                    raise self._client.error(f"sent an event over {MAX_EVENT_BYTES >> 20} MiB")

    def _take(self, event: replies.WatchEvent) -> None:
        resource = self._resource
        if event.type == "ERROR":
            body = bytes(event.object)
            raise _refusal(self._client, resource, Reply(Reply(0, body).failure.code, body))
        is_bookmark = event.type == "BOOKMARK"
        found = msgspec.json.decode(
            event.object, type=replies.Versioned if is_bookmark else resource.shape
        )
        kept = None if is_bookmark else resource.keep(found)
        # A pod that is of no interest never was. A claim may just have been given up.
        if kept or (resource is CLAIMS and not is_bookmark):
            key = resource.key_of(found.metadata)
            self._feed.updates.append(Update(key, kept, event.type == "DELETED"))
            self._news.set()
        self._feed.version = found.metadata.resource_version
        self.heard += 1

"""Asks a cluster about single objects as they are now, where the last sync would be too old."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, field

from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.models import Mirror

if TYPE_CHECKING:
    from gpuledger.integrations.kubernetes.client import Client


class _Metadata(Struct, rename="camel"):
    name: str
    uid: str
    deletion_timestamp: str | None = None


class _Address(Struct):
    address: str


class _NodeStatus(Struct):
    addresses: list[_Address] = []


class Node(Struct):
    metadata: _Metadata
    status: _NodeStatus = field(default_factory=_NodeStatus)


class _PodSpec(Struct, rename="camel"):
    node_name: str = ""


class _Pod(Struct):
    metadata: _Metadata
    spec: _PodSpec


# The kind is checked, so that a proxy's empty answer cannot pass for a node that has gone.
class _Nodes(Struct):
    kind: Literal["NodeList"]
    items: list[Node]


class _Pods(Struct):
    kind: Literal["PodList"]
    items: list[_Pod]


def signing_keys(mirror: Mirror) -> dict[str, Any]:
    with _connect(mirror) as client:
        return client.decoded(client.get("/openid/v1/jwks"), dict, "get /openid/v1/jwks")


def node_of_pod(mirror: Mirror, namespace: str, name: str, uid: str) -> Node | None:
    with _connect(mirror) as client:
        reply = client.get(f"/api/v1/namespaces/{namespace}/pods", **_named(name))
        for pod in client.decoded(reply, _Pods, "list pods").items:
            if pod.metadata.uid == uid and pod.spec.node_name:
                is_ending = pod.metadata.deletion_timestamp
                return None if is_ending else _node(client, pod.spec.node_name)
    return None


def missing_nodes(mirror: Mirror, names: Iterable[str]) -> set[str]:
    with _connect(mirror) as client:
        return {name for name in names if not _node(client, name)}


def _node(client: "Client", name: str) -> Node | None:
    nodes = client.decoded(client.get("/api/v1/nodes", **_named(name)), _Nodes, "list nodes")
    return next((each for each in nodes.items if each.metadata.name == name), None)


def _named(name: str) -> dict[str, str]:
    """A list of one object needs no right beyond those that a sync has."""
    return {"fieldSelector": f"metadata.name={name}"}


def _connect(mirror: Mirror) -> AbstractContextManager["Client"]:
    # The library is slow to import, and most sites never need it.
    from gpuledger.integrations.kubernetes.client import connect

    return connect(endpoint_of(mirror))

"""Cordoning a node, and telling our cordon from a person's.

Ours has an annotation whose random value is in the memo. A person who lifts it and cordons the node
anew leaves that annotation behind, but becomes the manager of `spec.unschedulable`.
"""

import secrets
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any, TypedDict

from gpuledger.integrations.kubernetes import replies
from gpuledger.integrations.kubernetes.client import Client, KubernetesError
from gpuledger.integrations.mirrors.models import Mirror
from scheduling.acting.clusters import Memo, Standing

NODES = "/api/v1/nodes"
MARK, REASON = "gpuledger/cordon", "gpuledger/reason"
MANAGER = "gpuledger"  # which the API server takes from our User-Agent
NOTE = "cordon"


class NodeChanged(KubernetesError):
    """The node was written between our read and our write, which therefore did nothing."""


class Note(TypedDict):
    mark: str
    seen_on: str  # the node's UID, once the cordon is known to be in place
    is_void: bool  # a person has lifted it or taken it over


class Manager(replies.Shape):
    manager: str = ""
    fields_v1: dict[str, Any] = {}


class Metadata(replies.NodeMetadata):
    annotations: dict[str, str] = {}
    managed_fields: list[Manager] = []


class Node(replies.Node):
    metadata: Metadata


def read_node(client: Client, name: str) -> Node | None:
    reply = client.get(NODES, fieldSelector=f"metadata.name={name}")
    found = client.decoded(reply, replies.Page[Node], "list nodes").items or ()
    return next((each for each in found if each.metadata.name == name), None)


def standing(node: Node, memo: Memo) -> Standing:
    """Whose the node's state is. The memo is brought up to date."""
    note: Note | None = memo.get(NOTE)
    is_cordoned = node.spec.unschedulable
    if note and not note["is_void"]:
        is_marked = _is_marked(node, note)
        if is_cordoned and is_marked and not _is_cordoned_by_others(node):
            note["seen_on"] = node.metadata.uid
            return Standing.OURS
        if is_marked or note["seen_on"] == node.metadata.uid:
            note["is_void"] = True
            return Standing.THEIRS if is_cordoned else Standing.PUT_BACK
    return Standing.THEIRS if is_cordoned else Standing.IN_SERVICE


def cordon(client: Client, node: Node, memo: Memo, reason: str) -> None:
    note: Note | None = memo.get(NOTE)
    # A request that timed out may yet take effect, so its mark is used again.
    mark = note["mark"] if note and not note["is_void"] else secrets.token_hex(8)
    memo[NOTE] = note = Note(mark=mark, seen_on="", is_void=False)
    memo.save()
    _patch(client, node, {MARK: mark, REASON: reason}, {"unschedulable": True})
    note["seen_on"] = node.metadata.uid


def lift(client: Client, node: Node, memo: Memo) -> Standing:
    """Lifts the cordon if it is ours, and removes our annotations in any case."""
    found = standing(node, memo)
    if (note := memo.get(NOTE)) and _is_marked(node, note):
        note["seen_on"] = ""  # or, after a crash, this would pass for a person's doing
        memo.save()
        spec = {"unschedulable": None} if found == Standing.OURS else {}
        _patch(client, node, {MARK: None, REASON: None}, spec)
    memo.pop(NOTE, None)
    return Standing.THEIRS if found == Standing.THEIRS else Standing.IN_SERVICE


def _is_marked(node: Node, note: Note) -> bool:
    return node.metadata.annotations.get(MARK) == note["mark"]


def _is_cordoned_by_others(node: Node) -> bool:
    others = (each for each in node.metadata.managed_fields if each.manager != MANAGER)
    return any("f:unschedulable" in each.fields_v1.get("f:spec", ()) for each in others)


def _patch(
    client: Client, node: Node, annotations: Mapping[str, object], spec: Mapping[str, object]
) -> None:
    # With the version that was read, the write cannot undo what a person did meanwhile.
    metadata = {"resourceVersion": node.metadata.resource_version, "annotations": annotations}
    path, name = f"{NODES}/{node.metadata.name}", node.metadata.name
    reply = client.write(Mirror.Right.CORDON, "PATCH", path, {"metadata": metadata, "spec": spec})
    if reply.status == HTTPStatus.CONFLICT:
        raise NodeChanged(f"The node {name} was changed in Kubernetes at the same moment.")
    client.checked(reply, "patch nodes")

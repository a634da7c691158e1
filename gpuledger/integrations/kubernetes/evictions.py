"""Stopping a pod by eviction, which honours its grace period and any disruption budget."""

from http import HTTPStatus

from gpuledger.integrations.kubernetes import replies
from gpuledger.integrations.kubernetes.client import Client
from gpuledger.integrations.mirrors.models import Mirror
from scheduling.acting.clusters import Refused

# On the API's copy of a static pod: the UID that the pod has on its node.
STATIC_UID = "kubernetes.io/config.mirror"


class Metadata(replies.Metadata):
    annotations: dict[str, str] = {}


class Pod(replies.Shape):
    metadata: Metadata


def running_pod(client: Client, node: str, uid: str) -> Metadata | None:
    """Found by its UID, since a later pod can have the same name."""
    running = f"spec.nodeName={node},status.phase!=Succeeded,status.phase!=Failed"
    reply = client.get("/api/v1/pods", fieldSelector=running)
    for pod in client.decoded(reply, replies.Page[Pod], "list pods").items or ():
        static_uid = pod.metadata.annotations.get(STATIC_UID)
        if static_uid and uid in (static_uid, pod.metadata.uid):
            raise Refused(
                f"{pod.metadata.name} is a static pod. Remove its manifest from {node} instead."
            )
        if pod.metadata.uid == uid and not pod.metadata.deletion_timestamp:
            return pod.metadata
    return None


def evict(client: Client, pod: Metadata) -> None:
    eviction = {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": pod.name, "namespace": pod.namespace},
        "deleteOptions": {"preconditions": {"uid": pod.uid}},
    }
    path = f"/api/v1/namespaces/{pod.namespace}/pods/{pod.name}/eviction"
    reply = client.write(Mirror.Right.STOP, "POST", path, eviction)
    if reply.status == HTTPStatus.TOO_MANY_REQUESTS:
        raise client.error(f"will not evict {pod.name} yet{client.said(reply)}")
    client.checked(reply, "create pods/eviction")

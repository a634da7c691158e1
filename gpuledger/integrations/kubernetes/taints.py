"""Keeping new claims off single devices, with a DeviceTaintRule for each.

Our rules have a label whose random value is in the memo. A rule that a person has edited is theirs:
it stays, but may no longer keep work off its device, so that gets a new one.
"""

import secrets
from collections.abc import Mapping
from hashlib import sha256
from http import HTTPStatus
from typing import NamedTuple

from msgspec import field

from gpuledger.integrations.kubernetes import replies
from gpuledger.integrations.kubernetes.client import Client
from gpuledger.integrations.kubernetes.cordons import REASON
from gpuledger.integrations.kubernetes.objects import DRIVER
from gpuledger.integrations.mirrors.models import Mirror
from scheduling.acting.clusters import Memo

# Where Kubernetes 1.37, 1.36 and 1.33 put the rules.
VERSIONS = ("resource.k8s.io/v1", "resource.k8s.io/v1beta2", "resource.k8s.io/v1alpha3")
LABEL, GPU, TAINT = "gpuledger/removal", "gpuledger/gpu", "gpuledger/out-of-service"
MARK, SEEN = "taint_mark", "taints_seen"


class Device(NamedTuple):
    pool: str
    name: str


class Selector(replies.Shape):
    pool: str = ""
    device: str = ""


class Spec(replies.Shape):
    device_selector: Selector = field(default_factory=Selector)


class Metadata(replies.Metadata):
    annotations: dict[str, str] = {}
    generation: int = 1


class Rule(replies.Shape):
    metadata: Metadata
    spec: Spec

    @property
    def device(self) -> Device:
        return Device(self.spec.device_selector.pool, self.spec.device_selector.device)

    @property
    def gpu(self) -> str:
        return self.metadata.annotations.get(GPU, "")

    @property
    def created(self) -> float:
        return made.timestamp() if (made := self.metadata.creation_timestamp) else 0

    @property
    def is_edited(self) -> bool:
        return self.metadata.generation > 1


class Taints:
    """The rules of one removal, as they are now. Reading them brings the memo up to date."""

    def __init__(self, client: Client, memo: Memo) -> None:
        self._client, self._memo, self._version = client, memo, ""
        self.obstacle = ""  # why no rule can be added
        listed = self._list()
        self.rules = {each.device: each for each in listed if not each.is_edited}
        self.edited = sorted(each.metadata.name for each in listed if each.is_edited)
        names = {each.metadata.name for each in listed}
        self.was_one_deleted = not (self.obstacle or names.issuperset(memo.get(SEEN, ())))
        self._note()

    def add(self, devices: Mapping[Device, str], reason: str) -> None:
        """Each device is mapped to the UUID that it is tainted for."""
        for device, uuid in devices.items():
            if not (self.obstacle or device in self.rules):
                self._add(device, uuid, reason)

    def keep_only(self, devices: Mapping[Device, str]) -> None:
        for rule in [e for e in self.rules.values() if e.device not in devices]:
            del self.rules[rule.device]
            self._note()  # or, after a crash, this would pass for a person's doing
            self._memo.save()
            path, metadata = f"{self._path}/{rule.metadata.name}", rule.metadata
            as_read = {"uid": metadata.uid, "resourceVersion": metadata.resource_version}
            body = {"preconditions": as_read}
            reply = self._client.write(Mirror.Right.CORDON, "DELETE", path, body)
            if reply.status != HTTPStatus.NOT_FOUND:
                self._client.checked(reply, "delete devicetaintrules")

    @property
    def _path(self) -> str:
        return f"/apis/{self._version}/devicetaintrules"

    def _list(self) -> list[Rule]:
        for self._version in VERSIONS:
            reply = self._client.get(self._path, labelSelector=selector(self._memo))
            if reply.status == HTTPStatus.FORBIDDEN and not self._memo.get(SEEN):
                self.obstacle = "the mirror may not list DeviceTaintRules"
                return []
            if reply.status != HTTPStatus.NOT_FOUND:
                page = self._client.decoded(reply, replies.Page[Rule], "list devicetaintrules")
                return page.items or []
        self.obstacle = "the cluster does not serve DeviceTaintRules"
        return []

    def _add(self, device: Device, uuid: str, reason: str) -> None:
        mark = self._memo.setdefault(MARK, secrets.token_hex(8))
        self._memo.save()
        digest = sha256("/".join([mark, *device, *self.edited]).encode()).hexdigest()[:10]
        rule = {
            "apiVersion": self._version,
            "kind": "DeviceTaintRule",
            "metadata": {
                "name": f"gpuledger-{device.name}-{digest}",
                "labels": {LABEL: mark},
                "annotations": {GPU: uuid, REASON: reason},
            },
            "spec": {
                "deviceSelector": {"driver": DRIVER, "pool": device.pool, "device": device.name},
                "taint": {"key": TAINT, "effect": "NoSchedule"},
            },
        }
        reply = self._client.write(Mirror.Right.CORDON, "POST", self._path, rule)
        if reply.status in (
            HTTPStatus.FORBIDDEN,
            HTTPStatus.CONFLICT,
            HTTPStatus.UNPROCESSABLE_ENTITY,
        ):
            self.obstacle = f"Kubernetes refused a DeviceTaintRule{self._client.said(reply)}"
        else:
            self.rules[device] = self._client.decoded(reply, Rule, "create devicetaintrules")
            self._note()

    def _note(self) -> None:
        # An API server that is starting, or of another version, may not serve the rules just now.
        if self.rules or not self.obstacle:
            self._memo[SEEN] = sorted(each.metadata.name for each in self.rules.values())


def selector(memo: Mapping[str, object]) -> str:
    return f"{LABEL}={memo.get(MARK, 'none')}"

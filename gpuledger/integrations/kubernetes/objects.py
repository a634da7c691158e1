"""What the mirror keeps of each node, ResourceSlice, ResourceClaim and pod.

An object's `key` is how other objects name it. Nothing here changes with a mere heartbeat.
"""

import re
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from kubernetes.utils import parse_quantity
from msgspec import Struct

from gpuledger.integrations.kubernetes import replies
from gpuledger_agent.schedulers.kubernetes import may_be_gpus
from gpuledger_agent.uuids import normalise_uuid

DRIVER = "gpu.nvidia.com"
PASSED_THROUGH = "vfio"  # a device for a virtual machine, which NVML does not see
# The driver names a slice for its card, its profile's name and id, and its first memory slice.
_SLICE_NAME = re.compile(r"gpu-\d+-mig-.+-(\d{1,9})-(\d{1,9})")
ZONE, INSTANCE_TYPE = "topology.kubernetes.io/zone", "node.kubernetes.io/instance-type"


class Kept(Struct, frozen=True, omit_defaults=True):
    key: str
    uid: str
    node: str

    @property
    def has_ended(self) -> bool:
        return False


class Node(Kept, frozen=True):
    created: int = 0
    is_ready: bool = False
    is_cordoned: bool = False
    has_plugin_gpus: bool = False
    memory_mib: int = 0
    disk_mib: int = 0
    zone: str = ""
    instance_type: str = ""


class Device(Struct, frozen=True, omit_defaults=True):
    name: str
    uuid: str = ""  # empty for a MIG slice that is cut on demand
    parent: str = ""
    model: str = ""
    profile: str = ""  # of a MIG slice
    memory_mib: int | None = None
    pci_bus_id: str | None = None
    compute_capability: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    is_passed_through: bool = False

    @property
    def place(self) -> "Place | None":
        """Where the driver will cut it, if it is cut on demand."""
        found = _SLICE_NAME.fullmatch(self.name) if self.parent and not self.uuid else None
        return Place(self.parent, int(found[1]), int(found[2])) if found else None


class Place(NamedTuple):
    card: str
    profile_id: int
    start: int


class Slice(Kept, frozen=True):
    pool: str
    generation: int
    slices_in_pool: int
    devices: tuple[Device, ...] = ()


class Result(Struct, frozen=True, omit_defaults=True):
    request: str
    pool: str
    device: str
    is_admin: bool = False
    is_share: bool = False
    tolerates_taints: bool = False


class Claim(Kept, frozen=True):
    """An allocated claim. Its `node` is only the name of a pool, which is usually a node's."""

    results: tuple[Result, ...] = ()  # only those of NVIDIA's driver
    pods: tuple[str, ...] = ()  # the UIDs of those that it is reserved for
    is_for_a_group: bool = False
    other_driver: str = ""  # of some of its devices, if those may be GPUs

    def is_reserved_for(self, pod: "Pod") -> bool:
        return self.is_for_a_group or pod.uid in self.pods


class Use(Struct, frozen=True):
    container: str
    claim: str  # its key
    request: str  # empty for all of the claim's


class Pod(Kept, frozen=True):
    name: str
    namespace: str
    scheduled: int = 0  # Unix time
    claims: tuple[str, ...] = ()  # their keys; empty text for one that has yet to be made
    uses: tuple[Use, ...] = ()
    has_plugin_gpus: bool = False
    is_stopping: bool = False
    exit_code: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.exit_code is not None


def key_of(metadata: replies.Metadata) -> str:
    return f"{metadata.namespace}/{metadata.name}" if metadata.namespace else metadata.name


def node_of(node: replies.Node) -> Node:
    metadata, capacity = node.metadata, node.status.capacity
    return Node(
        *(metadata.name, metadata.uid, metadata.name),
        created=_seconds(metadata.creation_timestamp),
        is_ready=any((e.type, e.status) == ("Ready", "True") for e in node.status.conditions),
        is_cordoned=node.spec.unschedulable,
        has_plugin_gpus=bool(_gpu_resources(capacity)),
        memory_mib=_mib(capacity.get("memory")) or 0,
        disk_mib=_mib(capacity.get("ephemeral-storage")) or 0,
        zone=metadata.labels.get(ZONE, ""),
        instance_type=metadata.labels.get(INSTANCE_TYPE, ""),
    )


def slice_of(found: replies.ResourceSlice) -> Slice | None:
    metadata, spec = found.metadata, found.spec
    if spec.driver != DRIVER or not spec.node_name:
        return None
    return Slice(
        *(metadata.name, metadata.uid, spec.node_name),
        *(spec.pool.name, spec.pool.generation, spec.pool.resource_slice_count),
        tuple(map(_device, spec.devices)),
    )


def claim_of(claim: replies.ResourceClaim) -> Claim | None:
    """Claims of other drivers are kept too, to tell them from claims that have yet to be read."""
    if not (allocation := claim.status.allocation):
        return None
    results = tuple(
        Result(
            *(each.request, each.pool, each.device),
            *(bool(each.admin_access), bool(each.share_id), bool(each.tolerations)),
        )
        for each in allocation.devices.results
        if each.driver == DRIVER
    )
    consumers = claim.status.reserved_for
    others = (each.driver for each in allocation.devices.results if each.driver != DRIVER)
    return Claim(
        *(key_of(claim.metadata), claim.metadata.uid, results[0].pool if results else ""),
        results,
        tuple(each.uid for each in consumers if each.resource == "pods"),
        any(each.resource != "pods" for each in consumers),
        next(filter(may_be_gpus, others), ""),
    )


def pod_of(pod: replies.Pod) -> Pod | None:
    """None unless the pod is on a node, and has claims."""
    metadata, spec = pod.metadata, pod.spec
    extended = pod.status.extended_resource_claim_status
    if not (spec.node_name and (spec.resource_claims or extended)):
        return None
    by_claim = {each.resource_name for each in extended.request_mappings} if extended else set()
    containers = [*spec.init_containers, *spec.containers]
    has_plugin_gpus = any(_gpu_resources(each.resources.limits) - by_claim for each in containers)
    keys = _claim_keys(pod)
    claims = list(keys.values())
    uses = [
        Use(container.name, keys[each.name], each.request)
        for container in containers
        for each in container.resources.claims
        if each.name in keys
    ]
    if extended:
        claims.append(key := f"{metadata.namespace}/{extended.resource_claim_name}")
        uses += [Use(e.container_name, key, e.request_name) for e in extended.request_mappings]
    scheduled = (e.last_transition_time for e in pod.status.conditions if e.type == "PodScheduled")
    return Pod(
        *(metadata.uid, metadata.uid, spec.node_name, metadata.name, metadata.namespace),
        scheduled=_seconds(next(scheduled, None) or metadata.creation_timestamp),
        claims=tuple(dict.fromkeys(claims)),
        uses=tuple(uses),
        has_plugin_gpus=has_plugin_gpus,
        is_stopping=metadata.deletion_timestamp is not None,
        exit_code=_exit_code(pod.status),
    )


def _claim_keys(pod: replies.Pod) -> dict[str, str]:
    """By the pod's own name for each claim. A status with no name means that none is needed."""
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    names = {
        each.name: each.resource_claim_name or made.get(each.name, "")
        for each in pod.spec.resource_claims
    }
    namespace = pod.metadata.namespace
    return {own: name and f"{namespace}/{name}" for own, name in names.items() if name is not None}


def _exit_code(status: replies.PodStatus) -> int | None:
    if status.phase == "Failed":
        states = (e.state for e in (*status.container_statuses, *status.init_container_statuses))
        return next(filter(None, (e.terminated.exit_code for e in states if e.terminated)), 1)
    return 0 if status.phase == "Succeeded" else None


def _gpu_resources(amounts: dict[str, str]) -> set[str]:
    return {name for name, count in amounts.items() if count != "0" and may_be_gpus(name)}


def _device(device: replies.Device) -> Device:
    # The driver's own domain may be left out of a name.
    texts = {
        name.removeprefix(f"{DRIVER}/"): each.string or each.version
        for name, each in device.attributes.items()
    }
    address = _bus_id(texts.get("resource.kubernetes.io/pciBusID") or texts.get("pcieBusID"))
    if texts.get("type") == PASSED_THROUGH:
        return Device(device.name, pci_bus_id=address, is_passed_through=True)
    memory = device.capacity.get("memory") or device.capacity.get(f"{DRIVER}/memory")
    return Device(
        device.name,
        normalise_uuid(texts.get("uuid") or "") or "",
        normalise_uuid(texts.get("parentUUID") or "") or "",
        texts.get("productName") or "NVIDIA GPU",
        texts.get("profile") or "",
        _mib(memory.value if memory else None),
        address,
        _major_and_minor(texts.get("cudaComputeCapability")),
        _driver_version(texts.get("driverVersion")),
        _major_and_minor(texts.get("cudaDriverVersion")),
    )


def _seconds(moment: datetime | None) -> int:
    return int(moment.timestamp()) if moment else 0


def _bus_id(address: str | None) -> str | None:
    """As NVML writes it."""
    return address and address.upper().rjust(len("00000000:00:00.0"), "0")


def _driver_version(semantic: str | None) -> str | None:
    """As NVML writes it: 580.82.07 for 580.82.7, and 550.120 for 550.120.0."""
    if not semantic:
        return None
    return ".".join(part.zfill(2) for part in semantic.removesuffix(".0").split("."))


def _major_and_minor(version: str | None) -> str | None:
    return version and ".".join(version.split(".")[:2])


def _mib(quantity: str | None) -> int | None:
    with suppress(ValueError, ArithmeticError):
        mib = parse_quantity(quantity or "") / 2**20  # type: ignore[no-untyped-call]
        # A bound, so that a quantity such as 1e999999 is never worked out as an integer.
        return int(max(-1, min(mib, 2**31)))
    return None

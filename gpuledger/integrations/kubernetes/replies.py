"""The parts of Kubernetes' objects that are read. All else in a reply is skipped."""

from datetime import datetime
from typing import Annotated, Generic, TypeVar

from msgspec import Meta, Raw, Struct, field

T = TypeVar("T")
# An API server allows no more than these do, so they can be stored and shown as they are.
Name = Annotated[str, Meta(pattern=r"\A[!-~]{0,253}\Z")]
Uid = Annotated[str, Meta(pattern=r"\A[!-~]{0,64}\Z")]


class Shape(Struct, rename="camel", kw_only=True):
    pass


class Metadata(Shape):
    name: Name = ""
    namespace: Name = ""
    uid: Uid = ""
    resource_version: Uid = ""
    creation_timestamp: datetime | None = None
    deletion_timestamp: datetime | None = None


class Versioned(Shape):
    metadata: Metadata


class ListMetadata(Shape):
    resource_version: Uid
    next_page: str = field(default="", name="continue")


class Page(Shape, Generic[T]):
    metadata: ListMetadata
    items: list[T] | None


class WatchEvent(Shape):
    type: str
    object: Raw


class Cause(Shape):
    reason: str = ""


class Details(Shape):
    causes: list[Cause] = []


class Status(Shape):
    code: int = 0
    message: str = ""
    details: Details | None = None


class Condition(Shape):
    type: str
    status: str = ""
    last_transition_time: datetime | None = None


class NodeMetadata(Metadata):
    labels: dict[str, str] = {}


class NodeSpec(Shape):
    unschedulable: bool = False


class NodeStatus(Shape):
    capacity: dict[str, str] = {}
    conditions: list[Condition] = []


class Node(Shape):
    metadata: NodeMetadata
    spec: NodeSpec = field(default_factory=NodeSpec)
    status: NodeStatus = field(default_factory=NodeStatus)


class Attribute(Shape):
    string: str | None = None
    version: str | None = None


class Capacity(Shape):
    value: str = ""


class Device(Shape):
    name: Name
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}


class Pool(Shape):
    name: Name
    generation: int = 0
    resource_slice_count: int = 1


class SliceSpec(Shape):
    driver: Name
    pool: Pool
    node_name: Name = ""
    devices: list[Device] = []


class ResourceSlice(Versioned):
    spec: SliceSpec


class Result(Shape):
    request: str
    driver: Name
    pool: Name
    device: Name
    admin_access: bool | None = None
    share_id: str | None = field(default=None, name="shareID")
    tolerations: list[Raw] = []


class Results(Shape):
    results: list[Result] = []


class ClaimAllocation(Shape):
    devices: Results = field(default_factory=Results)


class Consumer(Shape):
    resource: str
    uid: Uid


class ClaimStatus(Shape):
    allocation: ClaimAllocation | None = None
    reserved_for: list[Consumer] = []


class ResourceClaim(Versioned):
    status: ClaimStatus = field(default_factory=ClaimStatus)


class ContainerClaim(Shape):
    name: Name
    request: str = ""


class Resources(Shape):
    claims: list[ContainerClaim] = []
    limits: dict[str, str] = {}


class Container(Shape):
    name: Name
    resources: Resources = field(default_factory=Resources)


class PodClaim(Shape):
    name: Name
    resource_claim_name: Name | None = None


class PodSpec(Shape):
    node_name: Name = ""
    containers: list[Container] = []
    init_containers: list[Container] = []
    resource_claims: list[PodClaim] = []


class RequestMapping(Shape):
    container_name: Name
    resource_name: str
    request_name: str


class ExtendedResourceClaim(Shape):
    """The claim that the scheduler makes where a DRA driver stands behind `nvidia.com/gpu`."""

    resource_claim_name: Name
    request_mappings: list[RequestMapping] = []


class Termination(Shape):
    exit_code: int = 0


class ContainerState(Shape):
    terminated: Termination | None = None


class ContainerStatus(Shape):
    state: ContainerState = field(default_factory=ContainerState)


class PodStatus(Shape):
    phase: str = ""
    conditions: list[Condition] = []
    container_statuses: list[ContainerStatus] = []
    init_container_statuses: list[ContainerStatus] = []
    resource_claim_statuses: list[PodClaim] = []
    extended_resource_claim_status: ExtendedResourceClaim | None = None


class Pod(Versioned):
    spec: PodSpec = field(default_factory=PodSpec)
    status: PodStatus = field(default_factory=PodStatus)

"""The parts of Nomad's replies that are read. The rest, a job's secrets included, is never decoded.

Nomad writes an empty list or map as null.
"""

import re
from collections.abc import Iterable
from typing import Annotated

from msgspec import Meta, Struct, field

from inventory.readers.validation import MAX_ENTRIES
from scheduling.spec.nomad.api import json_key

Id = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9_-]{0,63}\Z")]
Index = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Nanoseconds = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]  # of Unix time
Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"\A[^\x00-\x1f\x7f]*\Z")]
GPU = "gpu"
ENDED = ("complete", "failed", "lost")
# An index, a device file or a PCI address: every other node has a GPU of that name too.
_SLOT = re.compile(r"[a-z/]*[0-9]{1,3}|([0-9a-f]+:){1,2}[0-9a-f]+\.[0-9]", re.IGNORECASE)


def _are_unique(ids: Iterable[str]) -> bool:
    return not any(_SLOT.fullmatch(each[:64]) for each in ids)


class Reply(Struct, rename=json_key, omit_defaults=True):
    pass


class Identified(Reply):
    id: Id


class Attribute(Reply):
    integer: int | None = field(name="Int", default=None)
    string: str | None = None
    unit: str | None = None


class Locality(Reply):
    pci_bus_id: str | None = None


class Instance(Reply):
    id: str
    healthy: bool = True
    health_description: str | None = None
    locality: Locality | None = None


class DeviceGroup(Reply):
    vendor: str
    type: str
    name: str
    instances: list[Instance] | None = None
    attributes: dict[str, Attribute | None] | None = None

    @property
    def is_kept(self) -> bool:
        return self.type == GPU and _are_unique(each.id for each in self.instances or ())


class Amount(Reply):
    cpu_shares: int = field(name="CpuShares", default=0)
    memory_mb: int = 0
    disk_mb: int = 0


class NodeResources(Reply):
    cpu: Amount | None = field(name="Cpu", default=None)
    memory: Amount | None = None
    disk: Amount | None = None
    devices: list[DeviceGroup] | None = None


class Driver(Reply):
    healthy: bool = False


class Node(Identified):
    """As listed, or in full: the list lacks `attributes` and `meta`."""

    name: str
    status: str
    modify_index: Index = 0
    scheduling_eligibility: str = "eligible"
    datacenter: str | None = None
    node_pool: str | None = None
    node_class: str | None = None
    node_resources: NodeResources | None = None
    reserved_resources: NodeResources | None = None
    drivers: dict[str, Driver | None] | None = None
    attributes: dict[str, str] | None = None
    meta: dict[str, str] | None = None

    @property
    def gpu_groups(self) -> list[DeviceGroup]:
        groups = self.node_resources.devices if self.node_resources else None
        return [group for group in groups or () if group.type == GPU and group.instances]


class GivenDevices(Reply):
    """What one device block got."""

    vendor: str
    type: str
    name: str
    ids: Annotated[list[Name], Meta(max_length=MAX_ENTRIES)] | None = field(
        name="DeviceIDs", default=None
    )

    @property
    def is_kept(self) -> bool:
        return self.type == GPU and _are_unique(self.ids or ())


class TaskResources(Reply):
    cpu: Amount | None = field(name="Cpu", default=None)
    memory: Amount | None = None
    devices: Annotated[list[GivenDevices], Meta(max_length=MAX_ENTRIES)] | None = None


class AllocatedResources(Reply):
    tasks: Annotated[dict[Name, TaskResources], Meta(max_length=MAX_ENTRIES)] | None = None
    shared: Amount | None = None


class Allocation(Identified):
    node_id: Id
    job_id: Name
    task_group: Name
    client_status: str
    namespace: Name = "default"
    name: str = ""  # JOB.GROUP[INSTANCE]
    desired_status: str = "run"
    eval_id: str = ""
    job_version: Index = 0
    create_index: Index = 0
    create_time: Nanoseconds = 0
    modify_time: Nanoseconds = 0
    allocated_resources: AllocatedResources | None = None

    @property
    def gpus(self) -> dict[str, list[GivenDevices]]:
        """By task, in the order of its device blocks."""
        tasks = self.allocated_resources.tasks if self.allocated_resources else None
        return {
            name: [each for each in task.devices or () if each.is_kept]
            for name, task in (tasks or {}).items()
        }

    @property
    def has_gpus(self) -> bool:
        return any(each.ids for task in self.gpus.values() for each in task)

    @property
    def has_ended(self) -> bool:
        """Its GPUs stay taken until its client says so, whatever the servers want."""
        return self.client_status in ENDED

    @property
    def is_stopping(self) -> bool:
        return self.desired_status in ("stop", "evict")


class Constraint(Reply):
    left: str = ""
    operand: str = ""
    right: str = ""


class Device(Reply):
    name: str
    count: int | None = None
    constraints: list[Constraint] | None = None


class Resources(Reply):
    cpu: int | None = None
    cores: int | None = None
    memory_mb: int | None = None
    devices: list[Device] | None = None


class Task(Reply):
    name: str
    driver: str = ""
    resources: Resources | None = None
    constraints: list[Constraint] | None = None


class Group(Reply):
    name: str
    count: int | None = None
    tasks: list[Task] | None = None
    constraints: list[Constraint] | None = None


class Job(Reply):
    id: str
    namespace: str | None = None
    type: str | None = None
    priority: int | None = None
    datacenters: list[str] | None = None
    node_pool: str | None = None
    task_groups: list[Group] | None = None
    constraints: list[Constraint] | None = None


class AllocationInFull(Reply):
    job: Job


class TaskEvent(Reply):
    type: str = ""
    exit_code: Annotated[int, Meta(ge=-(2**31), lt=2**31)] = 0


class TaskState(Reply):
    failed: bool = False
    events: list[TaskEvent] | None = None


class Outcome(Reply):
    """Of an allocation in full."""

    task_states: dict[str, TaskState] | None = None

    @property
    def exit_code(self) -> int:
        failed = (task for task in (self.task_states or {}).values() if task.failed)
        codes = (event.exit_code for task in failed for event in reversed(task.events or ()))
        return next(filter(None, codes), 0)

    @property
    def failure(self) -> str:
        """Nomad's name for what last went wrong, such as "Driver Failure"."""
        failed = (task for task in (self.task_states or {}).values() if task.failed)
        types = (event.type for task in failed for event in reversed(task.events or ()))
        return next((each for each in types if "Fail" in each), "")

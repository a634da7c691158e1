"""The JobSpec: one shape for a job, whichever form it was written in.

A JobSpec is stored as JSON with its job, so every new field needs a default. It holds only what
affects placement, and never a job's environment.
"""

from typing import Literal

from msgspec import Struct

from gpuledger_common.errors import Invalid

Form = Literal["nomad", "arvados", "short"]
Level = Literal["job", "group", "task", "device"]


class SpecError(Invalid, ValueError):
    """A job is refused. The message names the cause, its place and the fix."""


class Rule(Struct, frozen=True):
    """A constraint. Either side is a literal or a target such as ``${meta.rack}``."""

    left: str
    operator: str
    right: str = ""

    def __str__(self) -> str:
        return " ".join(part for part in (self.left, self.operator, self.right) if part)


class Affinity(Struct, frozen=True):
    rule: Rule
    weight: int = 50


class Spread(Struct, frozen=True):
    attribute: str
    weight: int = 50
    targets: tuple[tuple[str, int], ...] = ()  # (value, percent) pairs; empty to spread evenly


class DeviceRequest(Struct, frozen=True, omit_defaults=True):
    """One device block. An empty vendor, type or model matches any."""

    count: int = 1
    vendor: str = ""
    type: str = ""
    model: str = ""
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Affinity, ...] = ()
    one_model: bool = True  # ignored if the allow-lists name exactly `count` cards
    # With "named", a MIG slice is given only if an allow-list on ${device.ids} names it.
    slices: Literal["any", "named", "never"] = "any"
    memory_mib: int | None = None  # a share of one card's memory; None for whole cards
    nvlink: bool = False  # NVLink must join every two of its cards


class Task(Struct, frozen=True, omit_defaults=True):
    name: str
    driver: str = ""  # empty if the task needs no driver
    cpu_mhz: int = 0
    memory_mib: int = 0
    devices: tuple[DeviceRequest, ...] = ()
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Affinity, ...] = ()


class Group(Struct, frozen=True, omit_defaults=True):
    name: str
    tasks: tuple[Task, ...]
    count: int = 1
    disk_mib: int = 0
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Affinity, ...] = ()
    spreads: tuple[Spread, ...] = ()


class Demand(Struct, frozen=True, omit_defaults=True, cache_hash=True):
    """The part of a job that the engine reads. Jobs with equal demands share cached work."""

    groups: tuple[Group, ...]
    system: bool = False  # one instance of each group on every node that it suits
    all_at_once: bool = False
    datacenters: tuple[str, ...] = ()  # patterns with *; empty for all datacenters
    pool: str = "all"
    constraints: tuple[Rule, ...] = ()
    affinities: tuple[Affinity, ...] = ()
    spreads: tuple[Spread, ...] = ()
    start_nodes: tuple[str, ...] | None = None  # if set, only these nodes can start the job

    @property
    def nvlink(self) -> bool:
        tasks = (task for group in self.groups for task in group.tasks)
        return any(device.nvlink for task in tasks for device in task.devices)


class JobSpec(Struct, frozen=True):
    form: Form
    name: str
    demand: Demand
    # The SHA-256 of everything that the request says, ignoring its layout. For an Arvados request,
    # the digest covers only the fields that decide reuse.
    digest: str
    namespace: str = "default"
    priority: float = 50
    team: str = ""
    use_existing: bool = False  # an Arvados request that may reuse a job of the same digest
    warnings: tuple[str, ...] = ()  # what was accepted, but may not do what its author meant
    named_uuids: tuple[str, ...] = ()  # the UUIDs in a short job, which must all be known
    start_within: int | None = None  # seconds, from submission
    time_limit: int | None = None  # seconds, from the job's first allocation
    private: bool = False  # the spec uses a supplied variable, which may be a secret
    preemptible: bool = False  # it may be evicted, and then returns to the queue

"""What runs on a node's GPUs: the part of a poll's reply that is evidence.

It holds nothing that varies by itself, and is sorted, so that an unchanged node sends the same
bytes. As in `wire`, new fields need defaults, and None means "could not be read".
"""

from __future__ import annotations

from dataclasses import dataclass, field

ALLOCATION_VARIABLE = "GPULEDGER_ALLOCATION"
TASK_VARIABLE = "GPULEDGER_TASK"

NOMAD, KUBERNETES, SLURM = SCHEDULERS = ("nomad", "kubernetes", "slurm")
# A job's cgroup fences it as a container's does, so a Slurm job counts as one.
CONTAINER, HOST = "container", "host"
COMPUTE, GRAPHICS = "compute", "graphics"


@dataclass(frozen=True)
class Process:
    """One process on one GPU, from NVML's lists."""

    pid: int
    gpu: str  # the slice, on a card that is split
    kind: str = COMPUTE  # a process on both lists computes, and so does a client of MPS
    name: str = ""  # of its program, with no arguments
    user: str = ""


@dataclass(frozen=True)
class Workload:
    """A container, or processes of the host that belong together."""

    id: str  # the same for as long as it lives, and never used again
    kind: str = CONTAINER
    runtime: str = ""  # docker, podman, containerd, cri-o, slurm; empty for the host
    name: str = ""  # of a pod's container: NAMESPACE/POD/CONTAINER
    image: str = ""
    user: str = ""
    started: int = 0  # of a container: it differs after a restart, which keeps the id

    allocation: str = ""  # ours, from ALLOCATION_VARIABLE
    scheduler: str = ""
    scheduler_id: str = ""  # a Nomad allocation's id, a pod's UID or a Slurm job's id
    task: str = ""  # from TASK_VARIABLE, or Nomad's task, or the pod's container
    is_opaque: bool = False  # its environment could not be read, so it may have an allocation

    # Use.
    processes: tuple[Process, ...] = ()
    # Access: GPUs that it has a device file for and that its cgroup allows. A card that is split
    # is never listed, only those of its slices whose capability devices are allowed too.
    access: tuple[str, ...] | None = None
    denied: tuple[str, ...] = ()  # it has the device file, but its cgroup refuses
    access_error: str = ""  # why a container's access is None
    # Request: it only explains.
    requested: tuple[str, ...] | None = None  # UUIDs, where the request resolves to them
    request: str = ""  # as it was made, such as NVIDIA_VISIBLE_DEVICES=all


@dataclass(frozen=True)
class Assignment:
    """GPUs that another scheduler gave to something that is live on this node."""

    scheduler: str
    id: str  # as in Workload.scheduler_id
    name: str
    gpus: dict[str, tuple[str, ...]]  # by task, as in Workload.task
    namespace: str = ""
    account: str = ""
    user: str = ""
    shared: bool = False  # others may be given the same cards by design, as in time-slicing
    stopping: bool = False  # it has been told to stop, and its GPUs may be another's already
    started: int = 0  # Unix time, by its scheduler's clock; 0 if that is unknown


@dataclass(frozen=True)
class Watch:
    """Another scheduler hands out this node's GPUs."""

    scheduler: str
    assignments: tuple[Assignment, ...] | None = None
    error: str = ""  # why they are None, or why some of its workloads are `excused`
    excused: tuple[str, ...] = ()  # ids of workloads whose assignment cannot be known
    node_name: str = ""  # what that scheduler calls this node, where it is known


@dataclass(frozen=True)
class Observation:
    # Those that use, reach or request a GPU, or are bound to an allocation of any scheduler.
    workloads: tuple[Workload, ...] = ()
    # False if a container or process may be there and yet be left out, or lack its binding.
    complete: bool = True
    blind_spots: tuple[str, ...] = ()  # sentences: what cannot be seen, why, and the fix
    unlisted: dict[str, str] = field(default_factory=dict)  # GPU -> why its processes are unknown
    watches: tuple[Watch, ...] = ()

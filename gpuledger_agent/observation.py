"""What runs on a node's GPUs: the part of a poll's reply that is evidence.

It holds nothing that varies by itself, and is sorted, so that an unchanged node sends the same
bytes. As in `wire`, new fields need defaults, and None means "could not be read".
"""

from __future__ import annotations

from dataclasses import dataclass, field

ALLOCATION_VARIABLE = "GPULEDGER_ALLOCATION"
TASK_VARIABLE = "GPULEDGER_TASK"

NOMAD, KUBERNETES, SLURM = SCHEDULERS = ("nomad", "kubernetes", "slurm")
# A Slurm job counts as a container, since its cgroup restricts its devices in the same way.
CONTAINER, HOST = "container", "host"
COMPUTE, GRAPHICS = "compute", "graphics"
STARTING_OR_ENDING = "It is starting or ending."  # as an `access_error`


@dataclass(frozen=True)
class Process:
    """One process on one GPU, from NVML's lists."""

    pid: int
    gpu: str  # the slice, on a card that is split
    kind: str = COMPUTE  # also for a process on both lists, and for an MPS client
    name: str = ""  # of its program, with no arguments
    user: str = ""
    also_graphics: bool = False  # it is on both lists, as many a desktop program is


@dataclass(frozen=True)
class Workload:
    """A container, or processes of the host that belong together."""

    id: str  # the same for as long as it lives, and never used again
    kind: str = CONTAINER
    runtime: str = ""  # docker, podman, containerd, cri-o, slurm; empty for the host
    name: str = ""  # of a pod's container: NAMESPACE/POD/CONTAINER
    image: str = ""
    user: str = ""
    started: int = 0  # a container's start time, which shows a restart under the same id

    allocation: str = ""  # ours, from ALLOCATION_VARIABLE
    scheduler: str = ""
    scheduler_id: str = ""  # a Nomad allocation's id, a pod's UID or a Slurm job's id or SLUID
    task: str = ""  # from TASK_VARIABLE, or Nomad's task, or the pod's container
    is_opaque: bool = False  # its environment could not be read, so it may have an allocation

    # Use: its processes that NVML lists on a GPU.
    processes: tuple[Process, ...] = ()
    # Access: GPUs that it has a device file for and that its cgroup allows. A card that is split
    # is never listed, only those of its slices whose capability devices are allowed too.
    access: tuple[str, ...] | None = None
    denied: tuple[str, ...] = ()  # it has the device file, but its cgroup or `obstacle` stops it
    access_error: str = ""  # why a container's access is None
    # Request: the GPUs that it asked its runtime for. This explains a verdict, and decides none.
    requested: tuple[str, ...] | None = None  # UUIDs, where the request resolves to them
    request: str = ""  # as it was made, such as NVIDIA_VISIBLE_DEVICES=all

    is_unfenced: bool = False  # a Slurm job whose cgroup keeps it from no GPU; `access` is None
    # What keeps it from GPUs that its cgroup allows, as a clause, and how to put that right.
    obstacle: str = ""
    remedy: str = ""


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
    command_id: str = ""  # what its scheduler's commands take for it alone, if that is not `id`


@dataclass(frozen=True)
class Watch:
    """Says that another scheduler hands out this node's GPUs, and what it has assigned."""

    scheduler: str
    assignments: tuple[Assignment, ...] | None = None
    error: str = ""  # why `assignments` is None, or why some of its workloads are `excused`
    excused: tuple[str, ...] = ()  # ids of workloads whose assignment cannot be known
    node_name: str = ""  # what that scheduler calls this node, where it is known
    gpus: tuple[str, ...] = ()  # the GPUs that it hands out; empty if that is not known
    # By GPU, the other cards that CUDA may use when a job is given that one. This is so where the
    # scheduler numbers the cards otherwise than CUDA does, and hides none from its jobs.
    mistaken_for: dict[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Observation:
    # The workloads that use, can open or request a GPU, or belong to any scheduler's allocation.
    workloads: tuple[Workload, ...] = ()
    # False if a container or process may be there and yet be left out, or lack its allocation.
    complete: bool = True
    blind_spots: tuple[str, ...] = ()  # sentences: what cannot be seen, why, and the fix
    unlisted: dict[str, str] = field(default_factory=dict)  # GPU -> why its processes are unknown
    watches: tuple[Watch, ...] = ()

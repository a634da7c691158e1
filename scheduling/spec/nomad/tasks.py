"""One task of a Nomad job, with its resources and device blocks."""

from scheduling.spec.limits import MAX_AMOUNT, MAX_GPUS_PER_ALLOCATION
from scheduling.spec.messages import quoted, suggestion
from scheduling.spec.nomad import api, preferences
from scheduling.spec.nomad.refusal import Refusal, name_in, number_in
from scheduling.spec.types import DeviceRequest, Task
from scheduling.spec.units import MHZ_PER_CORE

_DEFAULT_CPU_MHZ = 100
_DEFAULT_MEMORY_MIB = 300
_NO_MEMORY_MAX = (None, 0, -1)
_NUMA_AFFINITIES = ("none", "prefer", "require")


def read_task(task: api.Task) -> Task:
    name = name_in(task, "name", "A task's name")
    if "/" in name or "\\" in name or name == "alloc":
        message = f'A task cannot be named {quoted(name)}. Avoid slashes, and the word "alloc".'
        raise Refusal(task, "name", message)
    if not task.driver:
        raise Refusal(task, "driver", 'The task has no driver. Add one, such as "docker".')
    resources = task.resources or api.Resources()
    if resources.numa:
        _check_numa(resources.numa)
    return Task(
        name=name,
        driver=name_in(task, "driver", "The driver"),
        cpu_mhz=_cpu_mhz(resources),
        memory_mib=_memory_mib(resources),
        devices=tuple([_device(device) for device in resources.devices or ()]),
        constraints=preferences.constraints(task.constraints, "task"),
        affinities=preferences.affinities(task.affinities, "task"),
    )


def _cpu_mhz(resources: api.Resources) -> int:
    if resources.cores and resources.cpu:
        raise Refusal(resources, "cores", "The task asks for both cpu and cores. Keep one.")
    if resources.cores or (resources.cores == 0 and resources.cpu is None):
        most = MAX_AMOUNT // MHZ_PER_CORE
        return number_in(resources, "cores", "cores", 1, most, default=1) * MHZ_PER_CORE
    return number_in(resources, "cpu", "cpu, in MHz,", 1, MAX_AMOUNT, _DEFAULT_CPU_MHZ)


def _memory_mib(resources: api.Resources) -> int:
    memory = number_in(
        resources, "memory_mb", "memory, in MiB,", 10, MAX_AMOUNT, _DEFAULT_MEMORY_MIB
    )
    if resources.memory_max_mb not in _NO_MEMORY_MAX:
        number_in(resources, "memory_max_mb", "memory_max", memory, MAX_AMOUNT, default=0)
    # The secrets folder lives in memory, on top of the task's own.
    return memory + number_in(resources, "secrets_mb", "secrets", 0, memory, default=0)


def _check_numa(numa: api.Numa) -> None:
    if numa.affinity and numa.affinity not in _NUMA_AFFINITIES:
        advice = suggestion(numa.affinity, _NUMA_AFFINITIES)
        raise Refusal(numa, "affinity", f"Unknown numa affinity {quoted(numa.affinity)}. {advice}")


def _device(device: api.Device) -> DeviceRequest:
    if not device.name:
        raise Refusal(device, "name", 'The device has no name. Give one, such as "nvidia/gpu".')
    parts = name_in(device, "name", "The device's name").split("/", 2)
    vendor, kind, model = ("", parts[0], "") if len(parts) == 1 else (*parts, "")[:3]
    return DeviceRequest(
        count=number_in(device, "count", "The device count", 1, MAX_GPUS_PER_ALLOCATION, default=1),
        vendor=vendor,
        type=kind,
        model=model,
        constraints=preferences.constraints(device.constraints, "device"),
        affinities=preferences.affinities(device.affinities, "device"),
    )

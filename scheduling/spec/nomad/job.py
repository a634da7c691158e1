"""Validates an api.Job and turns it into a JobSpec, whether it was written as HCL or as JSON."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from scheduling.spec import limits
from scheduling.spec.limits import MAX_AMOUNT, MAX_GPUS_PER_ALLOCATION
from scheduling.spec.nomad import api, placement_rules
from scheduling.spec.nomad.api import Refusal, checked_literal, name_in, number_in
from scheduling.spec.nomad.placement_rules import (
    facility_count,
    facility_rules,
    facility_warnings,
    port_warnings,
    rules_between_groups,
    rules_within_group,
)
from scheduling.spec.nomad.unasked_gpus import unasked_gpu_warnings
from scheduling.spec.text import quoted, suggestion
from scheduling.spec.types import Demand, DeviceRequest, Group, JobSpec, Task
from scheduling.spec.units import MHZ_PER_CORE

_HOOKS = ("prestart", "poststart", "poststop")
_THROUGHOUT = "throughout"

_DEFAULT_CPU_MHZ = 100
_DEFAULT_MEMORY_MIB = 300
_NO_MEMORY_MAX = (None, 0, -1)
_NUMA_AFFINITIES = ("none", "prefer", "require")

_DEFAULT_DISK_MIB = 300
_DEFAULT_LOG_FILES = _DEFAULT_LOG_FILE_MIB = 10

_AT_ONCE = "the job is placed once, and at once"

_TYPES = ("service", "batch", "system", "sysbatch")
_SYSTEM = "A system job runs once on every node that suits it"
_Ruled = api.Job | api.Group | api.Task | api.Device


def job_spec(job: api.Job, digest: str) -> JobSpec:
    name = name_in(job, "id", "The job's ID", default=job.name or "")
    if " " in name:
        raise Refusal(job, "id", f"The job's ID {quoted(name)} has a space. Use - or _ instead.")
    _check_size(job)
    return JobSpec(
        form="nomad",
        name=name,
        demand=_demand(job),
        digest=digest,
        namespace=name_in(job, "namespace", "The namespace", default="default"),
        # Nomad treats a priority of 0 as not given.
        priority=number_in(job, "priority", "The priority", 1, 100, 50) if job.priority else 50,
        warnings=tuple(_job_warnings(job)),
    )


def _demand(job: api.Job) -> Demand:
    kind = "service" if job.type is None else job.type
    if kind not in _TYPES:
        raise Refusal(
            job, "type", f"There is no job type {quoted(kind)}. {suggestion(kind, _TYPES)}"
        )
    groups = _groups(job)
    system = kind in ("system", "sysbatch")
    if system:
        _check_one_per_node(job, groups)
    if kind == "system":  # Nomad accepts preferences in a sysbatch job, to no effect
        _check_no_preferences(job)
    return Demand(
        groups=groups,
        system=system,
        all_at_once=bool(job.all_at_once),
        datacenters=_datacenters(job),
        pool=name_in(job, "node_pool", "The node pool", default="default"),
        constraints=placement_rules.constraints(job.constraints, "job") + rules_between_groups(job),
        affinities=placement_rules.affinities(job.affinities, "job"),
        spreads=placement_rules.spreads(job.spreads),
    )


def _datacenters(job: api.Job) -> tuple[str, ...]:
    names = job.datacenters or []
    if len(names) > limits.MAX_LIST_ITEMS:
        message = f"The job lists over {limits.MAX_LIST_ITEMS:,} datacenters. Use a * pattern."
        raise Refusal(job, "datacenters", message)
    checked = tuple([checked_literal(job, "datacenters", name, "A datacenter") for name in names])
    return () if "*" in checked else checked


def _check_one_per_node(job: api.Job, groups: tuple[Group, ...]) -> None:
    for written, group in zip(job.task_groups or (), groups, strict=True):
        if group.count > 1:
            message = f"{_SYSTEM}, so count cannot be {group.count}. Remove it."
            raise Refusal(written, "count", message)


def _check_no_preferences(job: api.Job) -> None:
    for part in _ruled_parts(job):
        if part.affinities and not isinstance(part, api.Device):
            raise Refusal(part.affinities[0], "", f"{_SYSTEM}, so it takes no affinity. Remove it.")
        if isinstance(part, api.Job | api.Group) and part.spreads:
            raise Refusal(part.spreads[0], "", f"{_SYSTEM}, so it takes no spread. Remove it.")


def _check_size(job: api.Job) -> None:
    """Runs before any rule is compiled, so that an oversized job is refused quickly."""
    if len(job.task_groups or ()) > limits.MAX_GROUPS:
        message = f"The job has more than {limits.MAX_GROUPS} groups. Split it, or use count."
        raise Refusal(job, "task_groups", message)
    rules = sum(map(facility_count, job.task_groups or ()))
    for part in _ruled_parts(job):
        rules += len(part.constraints or ()) + len(part.affinities or ())
        for spread in getattr(part, "spreads", None) or ():
            rules += 1 + len(spread.spread_target or ())
    if rules > limits.MAX_RULES:
        message = f"The job has more than {limits.MAX_RULES:,} rules. Merge some into lists."
        raise Refusal(job, "", message)


def _ruled_parts(job: api.Job) -> Iterator[_Ruled]:
    yield job
    for group in job.task_groups or ():
        yield group
        for task in group.tasks or ():
            yield task
            if task.resources:
                yield from task.resources.devices or ()


def _groups(job: api.Job) -> tuple[Group, ...]:
    if not job.task_groups:
        raise Refusal(job, "task_groups", "The job has no group. Add a group with a task in it.")
    groups = tuple([_read_group(group) for group in job.task_groups])
    _check_distinct_names(job.task_groups, "group")
    if (total := sum(group.count for group in groups)) > limits.MAX_ALLOCATIONS:
        raise Refusal(
            job,
            "task_groups",
            f"The job asks for {total:,} allocations. Use {limits.MAX_ALLOCATIONS:,} at most.",
        )
    return groups


def _read_group(group: api.Group) -> Group:
    name = name_in(group, "name", "A group's name")
    return Group(
        name=name,
        tasks=_tasks(group),
        count=_count(group),
        disk_mib=_disk_mib(group),
        constraints=(
            *placement_rules.constraints(group.constraints, "group"),
            *facility_rules(group),
            *rules_within_group(group),
        ),
        affinities=placement_rules.affinities(group.affinities, "group"),
        spreads=placement_rules.spreads(group.spreads),
    )


def _check_distinct_names(parts: Sequence[api.Group | api.Task], what: str) -> None:
    seen = set()
    for part in parts:
        if part.name in seen:
            message = f"There is already a {what} named {quoted(part.name or '')}. Rename one."
            raise Refusal(part, "name", message)
        seen.add(part.name)


def _count(group: api.Group) -> int:
    if group.scaling is None:
        return number_in(group, "count", "count", 0, limits.MAX_ALLOCATIONS, default=1)
    low = number_in(group.scaling, "min", "scaling's min", 0, limits.MAX_ALLOCATIONS, default=0)
    default = 1 if group.scaling.min is None else low
    count = number_in(group, "count", "count", 0, limits.MAX_ALLOCATIONS, default)
    if count < low or (group.scaling.max is not None and count > group.scaling.max):
        message = f"count is {count}, outside the scaling block's min and max. Change one of them."
        raise Refusal(group, "count", message)
    return count


def _disk_mib(group: api.Group) -> int:
    disk = group.ephemeral_disk or api.EphemeralDisk()
    size = number_in(disk, "size_mb", "The disk", 10, limits.MAX_AMOUNT, _DEFAULT_DISK_MIB)
    for task in group.tasks or ():
        if (logs := _log_mib(task)) >= size:
            message = (
                f"The task's logs may take {logs:,} MiB, which must be less than the group's "
                f"disk of {size:,} MiB. Raise ephemeral_disk's size, or keep fewer logs."
            )
            raise Refusal(task, "log_config", message)
    return size


def _log_mib(task: api.Task) -> int:
    logs, most = task.log_config or api.Logs(), limits.MAX_AMOUNT
    try:
        files = number_in(logs, "max_files", "max_files", 1, most, _DEFAULT_LOG_FILES)
        each = number_in(logs, "max_file_size_mb", "max_file_size", 1, most, _DEFAULT_LOG_FILE_MIB)
    except Refusal as refusal:
        raise Refusal(task, "log_config", refusal) from None
    return files * each


def _tasks(group: api.Group) -> tuple[Task, ...]:
    if not group.tasks:
        raise Refusal(group, "tasks", "The group has no task. Add one.")
    _check_at_most(group, len(group.tasks), limits.MAX_TASKS_PER_GROUP, "tasks")
    tasks = [_read_task(task) for task in group.tasks]
    _check_distinct_names(group.tasks, "task")
    counts = [device.count for task in tasks for device in task.devices]
    _check_at_most(group, len(counts), limits.MAX_DEVICE_BLOCKS_PER_GROUP, "device blocks")
    _check_at_most(group, sum(counts), limits.MAX_GPUS_PER_ALLOCATION, "GPUs")
    return _at_peak(tasks, [task.lifecycle for task in group.tasks])


def _check_at_most(group: api.Group, found: int, limit: int, what: str) -> None:
    if found > limit:
        message = f"The group has {found:,} {what}, and the limit is {limit:,}. Split it."
        raise Refusal(group, "", message)


def _read_task(task: api.Task) -> Task:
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
        constraints=placement_rules.constraints(task.constraints, "task"),
        affinities=placement_rules.affinities(task.affinities, "task"),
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
        constraints=placement_rules.constraints(device.constraints, "device"),
        affinities=placement_rules.affinities(device.affinities, "device"),
    )


def _at_peak(tasks: list[Task], lifecycles: list[api.Lifecycle | None]) -> tuple[Task, ...]:
    """Zeroes the CPU and memory of tasks outside the busiest phase, so the sums are the peaks."""
    if not any(lifecycles):
        return tuple(tasks)
    phases = [_phase(lifecycle) for lifecycle in lifecycles]
    cpu = _in_busiest_phase([task.cpu_mhz for task in tasks], phases)
    memory = _in_busiest_phase([task.memory_mib for task in tasks], phases)
    return tuple(
        replace(task, cpu_mhz=mhz, memory_mib=mib)
        for task, mhz, mib in zip(tasks, cpu, memory, strict=True)
    )


def _phase(lifecycle: api.Lifecycle | None) -> str:
    if lifecycle is None:
        return "main"
    hook = lifecycle.hook or ""
    if hook not in _HOOKS:
        message = f"Unknown lifecycle hook {quoted(hook)}. {suggestion(hook, _HOOKS)}"
        raise Refusal(lifecycle, "hook", message)
    if hook == "prestart" and lifecycle.sidecar:
        return _THROUGHOUT
    return "main" if hook == "poststart" else hook


def _in_busiest_phase(amounts: list[int], phases: list[str]) -> list[int]:
    totals = Counter(main=0)
    for amount, phase in zip(amounts, phases, strict=True):
        if phase != _THROUGHOUT:
            totals[phase] += amount
    counted = (totals.most_common(1)[0][0], _THROUGHOUT)
    return [amount * (phase in counted) for amount, phase in zip(amounts, phases, strict=True)]


def _job_warnings(job: api.Job) -> Iterator[str]:
    """Warns of the parts of a validated job that are ignored or may not work as meant."""
    yield from _when_and_where(job)
    yield from port_warnings(job)
    for group in job.task_groups or ():
        yield from facility_warnings(group)
        for task in group.tasks or ():
            yield from unasked_gpu_warnings(task)
            if task.resources:
                yield from _of_cpus(task.resources)


def _when_and_where(job: api.Job) -> Iterator[str]:
    if job.periodic is not None:
        yield f"periodic is ignored: {_AT_ONCE}. Submit it again for each run."
    if job.parameterized_job is not None and not job.dispatched:
        yield f"parameterized is ignored: {_AT_ONCE}. Submit it again for each run."
    if job.multiregion is not None:
        yield f"multiregion is ignored, with its regions' counts and datacenters: {_AT_ONCE}."
    if job.stop:
        yield f"Stop is ignored: {_AT_ONCE}."
    if job.region not in (None, "", "global"):
        yield "region is ignored. Choose nodes with datacenters or node_pool."


def _of_cpus(resources: api.Resources) -> Iterator[str]:
    if resources.cores:
        yield f"cores counts as {MHZ_PER_CORE:,} MHz each. No particular cores are set aside."
    if resources.numa and resources.numa.affinity in ("prefer", "require"):
        yield "numa is ignored: gpuledger does not assign CPU cores."

"""One group of a Nomad job."""

from collections.abc import Sequence

from scheduling.spec import limits
from scheduling.spec.messages import quoted
from scheduling.spec.nomad import api, preferences
from scheduling.spec.nomad.facilities import facility_rules
from scheduling.spec.nomad.lifecycle import at_peak
from scheduling.spec.nomad.ports import rules_within_group
from scheduling.spec.nomad.refusal import Refusal, name_in, number_in
from scheduling.spec.nomad.tasks import read_task
from scheduling.spec.types import Group, Task

_DEFAULT_DISK_MIB = 300
_DEFAULT_LOG_FILES = _DEFAULT_LOG_FILE_MIB = 10


def read_group(group: api.Group) -> Group:
    name = name_in(group, "name", "A group's name")
    return Group(
        name=name,
        tasks=_tasks(group),
        count=_count(group),
        disk_mib=_disk_mib(group),
        constraints=(
            *preferences.constraints(group.constraints, "group"),
            *facility_rules(group),
            *rules_within_group(group),
        ),
        affinities=preferences.affinities(group.affinities, "group"),
        spreads=preferences.spreads(group.spreads),
    )


def check_distinct_names(parts: Sequence[api.Group | api.Task], what: str) -> None:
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
    tasks = [read_task(task) for task in group.tasks]
    check_distinct_names(group.tasks, "task")
    counts = [device.count for task in tasks for device in task.devices]
    _check_at_most(group, len(counts), limits.MAX_DEVICE_BLOCKS_PER_GROUP, "device blocks")
    _check_at_most(group, sum(counts), limits.MAX_GPUS_PER_ALLOCATION, "GPUs")
    return at_peak(tasks, [task.lifecycle for task in group.tasks])


def _check_at_most(group: api.Group, found: int, limit: int, what: str) -> None:
    if found > limit:
        message = f"The group has {found:,} {what}, and the limit is {limit:,}. Split it."
        raise Refusal(group, "", message)

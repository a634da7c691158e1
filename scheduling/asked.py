"""What a job asked of its GPUs, for people to read beside what it got."""

from msgspec import Struct

from scheduling.caching import cached
from scheduling.spec.rules.evaluation import listed_uuids
from scheduling.spec.types import DeviceRequest, Group


class Asked(Struct, frozen=True):
    """One device block."""

    task: str
    devices: str  # such as "2 x nvidia/gpu"
    rules: tuple[str, ...]  # other than the allow-lists
    uuids: tuple[str, ...] | None  # what the allow-lists leave, if it has any


@cached(8)
def asked_by(group: Group) -> tuple[Asked, ...]:
    return tuple(_block(task.name, device) for task in group.tasks for device in task.devices)


def _block(task: str, device: DeviceRequest) -> Asked:
    name = "/".join(part for part in (device.vendor, device.type or "gpu", device.model) if part)
    lists = {rule: listed_uuids(rule) for rule in device.constraints}
    allowed = [uuids for uuids in lists.values() if uuids is not None]
    share = f"{device.memory_mib:,} MiB of " if device.memory_mib else ""
    link = ", joined by NVLink" if device.nvlink else ""
    return Asked(
        task=task,
        devices=f"{share}{device.count} x {name}{link}",
        rules=tuple(str(rule) for rule, uuids in lists.items() if uuids is None),
        uuids=tuple(sorted(frozenset.intersection(*allowed))) if allowed else None,
    )

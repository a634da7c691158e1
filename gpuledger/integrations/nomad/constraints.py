"""Checks that an allocation's GPUs meet its job's device blocks. Doubtful cases pass."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

import msgspec

from gpuledger.integrations.nomad import replies
from gpuledger.integrations.nomad.descriptions import canonical
from gpuledger_agent.wire import Fingerprint, Gpu, Host, Labels, NodeDescription
from inventory.readers.reply import printable
from scheduling.engine.checker import block_violations
from scheduling.spec.rules.evaluation import device_value, required_uuids
from scheduling.spec.rules.language import targets_of
from scheduling.spec.types import DeviceRequest, JobSpec

MAX_VIOLATIONS = 20
MAX_SENTENCE = 1000


def allocated_gpus(allocation: replies.Allocation) -> dict[str, tuple[tuple[str, ...], ...]]:
    """By task, the UUIDs of each device block. A sidecar is listed with no blocks."""
    return {
        task: tuple(_uuids(each) for each in allocated)
        for task, allocated in allocation.gpus.items()
    }


def violations(spec: JobSpec, allocation: replies.Allocation, gpus: Mapping[str, Gpu]) -> list[str]:
    """`gpus` holds what is known of the node's GPUs as they were when it was placed."""
    groups = (group for group in spec.demand.groups if group.name == allocation.task_group)
    devices = allocation.gpus
    times = Counter(uuid for task in devices.values() for each in task for uuid in _uuids(each))
    found = [f"{uuid} was given to it {count} times" for uuid, count in times.items() if count > 1]
    for task in (task for group in groups for task in group.tasks):
        allocated = devices.get(task.name, [])
        # Nomad answers the blocks in order. With any other number, they cannot be paired.
        if len(allocated) == len(task.devices):
            for block, answer in zip(task.devices, allocated, strict=True):
                found += [printable(each, MAX_SENTENCE) for each in _block(block, answer, gpus)]
    return list(dict.fromkeys(found))[:MAX_VIOLATIONS]


def _block(
    block: DeviceRequest, allocated: replies.GivenDevices, known: Mapping[str, Gpu]
) -> Iterator[str]:
    uuids = _uuids(allocated)
    gpus = [
        replace(known.get(uuid) or Gpu(uuid, ""), vendor=allocated.vendor, model=allocated.name)
        for uuid in uuids
    ]
    rules = tuple(
        rule
        for rule in block.constraints
        if all(device_value(each, gpu) is not None for each in targets_of(rule) for gpu in gpus)
    )
    # A listed card that it did not get may have left the node since, which is no fault of Nomad's.
    others = {uuid for rule in rules for uuid in required_uuids(rule)} - set(uuids)
    fingerprint = Fingerprint(Host(0, 0, 0), (*gpus, *(Gpu(uuid, "") for uuid in others)))
    node = NodeDescription("", Labels(), fingerprint)
    return block_violations(msgspec.structs.replace(block, constraints=rules), node, uuids)


def _uuids(allocated: replies.GivenDevices) -> tuple[str, ...]:
    return tuple(map(canonical, allocated.ids or ()))

"""Says where Nomad alone would read a job's device blocks otherwise than gpuledger does.

These hold whatever is free at the moment. They name targets but never values, which may be secret.
"""

from collections.abc import Iterator

from scheduling.spec.documents import Document
from scheduling.spec.handover.parts import job_in
from scheduling.spec.nomad import api
from scheduling.spec.rules.evaluation import listed_uuids
from scheduling.spec.rules.language import (
    COMPARISONS,
    IDS,
    UNIT_OF,
    is_about_ids,
    is_target,
    targets_of,
)
from scheduling.spec.rules.values import items_of, parse_quantity
from scheduling.spec.text import quoted
from scheduling.spec.types import DeviceRequest, Group, JobSpec, Rule

_UNKNOWN_TO_NOMAD = ("${device.attr.compute_capability}", "${device.attr.cuda_version}")
_DRIVER = "${device.attr.driver_version}"


def misreadings(document: Document, spec: JobSpec) -> Iterator[str]:
    for written, group in zip(job_in(document).task_groups or (), spec.demand.groups, strict=True):
        for what in dict.fromkeys(_of_group(written, group)):
            yield f"In the group {quoted(group.name)}, Nomad alone {what}."


def _of_group(written: api.Group, group: Group) -> Iterator[str]:
    devices = [
        device
        for task in written.tasks or ()
        for device in (task.resources and task.resources.devices) or ()
    ]
    blocks = [block for task in group.tasks for block in task.devices]
    for device, block in zip(devices, blocks, strict=True):
        for as_written, rule in zip(device.constraints or (), block.constraints, strict=True):
            yield from _of_rule(as_written, rule)
        if any(is_about_ids(each.rule) for each in block.affinities):
            yield f"ignores an affinity on {IDS} when it chooses among cards of one model"
    if any(_is_listed(block) for block in blocks[_first_loose(blocks) :]):
        yield "may give an earlier device block the card that a later one names, and then wait"


def _of_rule(written: api.Constraint, rule: Rule) -> Iterator[str]:
    if is_about_ids(rule):
        yield from _of_ids(written, rule)
    for target in targets_of(rule):
        if target in _UNKNOWN_TO_NOMAD:
            yield f"takes {target} to be missing on every card"
    if rule.operator in COMPARISONS and not is_target(rule.right):
        if rule.left == _DRIVER and parse_quantity(rule.right):
            yield f"reads the value for {_DRIVER} as a number, and matches no card"
        elif rule.left == _DRIVER and rule.operator not in ("=", "!="):
            yield f"orders {_DRIVER} as text, and not as a version"
        elif rule.left in UNIT_OF and rule.right not in map(str.strip, _sides(written)):
            yield f"does not know the unit for {rule.left} in that spelling, and matches no card"


def _of_ids(written: api.Constraint, rule: Rule) -> Iterator[str]:
    if rule.operator == "!=":
        if "," in rule.right or rule.right not in _sides(written):
            yield f"may hand out cards that `{IDS} !=` excludes, as it reads one exact UUID there"
    elif written.left != IDS or rule.operator in ("=", "regexp"):
        yield f"tests this rule on {IDS} against all of a model's cards at once, so it may wait"
    elif listed_uuids(rule) not in (None, items_of(written.right or "")):
        yield "does not recognise the UUIDs as they are written"


def _sides(written: api.Constraint) -> tuple[str, str]:
    return written.left or "", written.right or ""


def _is_listed(block: DeviceRequest) -> bool:
    return any(listed_uuids(rule) is not None for rule in block.constraints)


def _first_loose(blocks: list[DeviceRequest]) -> int:
    return next((at for at, block in enumerate(blocks) if not _is_listed(block)), len(blocks))

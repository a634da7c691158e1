"""Reads a Nomad job file into the same api.Job that its JSON would give, for job.py to validate."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import product
from typing import Any, TypeVar

from msgspec.structs import replace

from scheduling.spec.documents import digest_of
from scheduling.spec.hcl.sections import Section, generated_type
from scheduling.spec.hcl.syntax import Block, outline, parse_file
from scheduling.spec.hcl.values import Value, as_bool, as_map, as_text, as_texts, as_whole, at_line
from scheduling.spec.hcl.variables import file_scope
from scheduling.spec.limits import MAX_JOB_BYTES
from scheduling.spec.nomad import api, unasked_gpus
from scheduling.spec.nomad.api import Refusal
from scheduling.spec.nomad.hcl_structure import check_labels, check_structure, kind_of
from scheduling.spec.nomad.job import job_spec
from scheduling.spec.text import check_storable, quoted
from scheduling.spec.types import JobSpec, SpecError

Built = TypeVar("Built", bound=api.Part)

# If a rule has several of these shorthands, the last one listed here wins, even over `operator`.
_SHORTHANDS = (
    "version",
    "semver",
    "regexp",
    "set_contains_any",
    "set_contains_all",
    "set_contains",
)
# The fields of api.py whose names in HCL differ.
_HCL_NAMES = {
    "memory_mb": "memory",
    "memory_max_mb": "memory_max",
    "secrets_mb": "secrets",
    "size_mb": "size",
    "value": "static",
    "log_config": "logs",
}


def read_nomad_hcl(text: str, variables: Mapping[str, str]) -> JobSpec:
    file, section = parse_job(text, variables)
    builder = Builder()
    job = builder.job(section)
    private = section.scope.supplied_reads.count > 0
    for task, written in builder.tasks_without_gpus:
        _add_ways_to_gpus(task, written)
    try:
        return replace(job_spec(job, digest_of([outline(file), dict(variables)])), private=private)
    except Refusal as refusal:
        block = builder.sources.get(id(refusal.part), section.block)
        raise at_line(_line_of(refusal.field, block), refusal) from None


def parse_job(text: str, variables: Mapping[str, str]) -> tuple[Block, Section]:
    """Returns the parsed file and its only job."""
    _check_supplied(variables)
    file = parse_file(text)
    check_structure(file)
    jobs = [block for block in file.blocks if block.type == "job"]
    if not jobs:
        raise SpecError('The file has no job. Add a job "name" { ... } block.')
    if len(jobs) > 1:
        raise at_line(jobs[1].line, "this is a second job. Send one job at a time.")
    return file, Section(jobs[0], file_scope(file, variables))


def _check_supplied(variables: Mapping[str, str]) -> None:
    if sum(map(len, variables.values())) > MAX_JOB_BYTES:
        raise SpecError(f"The variables are larger than {MAX_JOB_BYTES:,} bytes. Shorten them.")
    for name, value in variables.items():
        check_storable(value, f"The value of variable {quoted(name)}")


def _line_of(field: str, block: Block) -> int:
    name = _HCL_NAMES.get(field, field)
    if name in block.attributes:
        return block.attributes[name].line
    return next((each.line for each in block.blocks if generated_type(each) == name), block.line)


def _fields(section: Section, convert: Callable[[Any], object], *names: str) -> dict[str, Any]:
    return {name: section.read(_HCL_NAMES.get(name, name), convert) for name in names}


def _rule_fields(section: Section) -> dict[str, Any]:
    left, operand, right = (section.read(n, as_text) for n in ("attribute", "operator", "value"))
    for name in _SHORTHANDS:
        if value := section.read(name, as_text):  # an empty shorthand counts as absent
            operand, right = name, value
    if (apart := section.read("distinct_hosts", as_bool)) is not None:
        operand, right = "distinct_hosts", as_text(apart)
    if attribute := section.read("distinct_property", as_text):
        left, operand = attribute, "distinct_property"
    return {"left": left, "operand": operand, "right": right}


class Builder:
    """Builds each part of an api.Job, and records its block so that a refusal can name a line."""

    def __init__(self) -> None:
        self.sources: dict[int, Block] = {}
        self.tasks_without_gpus: list[tuple[api.Task, Section]] = []

    def job(self, section: Section) -> api.Job:
        lone_tasks = self._each(section, "task", self._task)
        return api.Job(
            id=section.read("id", as_text) or section.label,
            **_fields(section, as_text, "namespace", "type", "node_pool"),
            priority=section.read("priority", as_whole),
            all_at_once=section.read("all_at_once", as_bool),
            datacenters=section.read("datacenters", as_texts),
            task_groups=[
                *(api.Group(name=task.name, tasks=[task]) for task in lone_tasks),
                *self._each(section, "group", self._group),
            ],
            **self._rules(section),
            spreads=self._each(section, "spread", self._spread),
            region=_region(section),
            multiregion={} if section.children("multiregion") else None,
            parameterized_job={} if section.children("parameterized") else None,
            periodic={} if section.children("periodic") else None,
        )

    def _group(self, section: Section) -> api.Group:
        return api.Group(
            name=section.label,
            count=section.read("count", as_whole),
            tasks=self._each(section, "task", self._task),
            **self._rules(section),
            spreads=self._each(section, "spread", self._spread),
            ephemeral_disk=self._one(section, "ephemeral_disk", _disk),
            networks=self._each(section, "network", self._network),
            scaling=self._one(section, "scaling", _scaling),
            volumes={str(each.name): each for each in self._each(section, "volume", _volume)},
        )

    def _task(self, section: Section) -> api.Task:
        task = api.Task(
            name=section.label,
            driver=section.read("driver", as_text),
            resources=self._one(section, "resources", self._resources),
            lifecycle=self._one(section, "lifecycle", _lifecycle),
            log_config=_logs(section),
            **self._rules(section),
        )
        if not (task.resources and task.resources.devices):
            self.tasks_without_gpus.append((task, section))
        return task

    def _resources(self, section: Section) -> api.Resources:
        amounts = ("cpu", "cores", "memory_mb", "memory_max_mb", "secrets_mb")
        return api.Resources(
            **_fields(section, as_whole, *amounts),
            devices=self._each(section, "device", self._device),
            networks=self._each(section, "network", self._network),
            numa=self._one(section, "numa", lambda numa: api.Numa(numa.read("affinity", as_text))),
        )

    def _device(self, section: Section) -> api.Device:
        return api.Device(section.label, section.read("count", as_whole), **self._rules(section))

    def _network(self, section: Section) -> api.Network:
        return api.Network(
            self._each(section, "port", _port) + self._each(section, "reserved_ports", _port)
        )

    def _spread(self, section: Section) -> api.Spread:
        return api.Spread(
            attribute=section.read("attribute", as_text),
            weight=section.read("weight", as_whole),
            spread_target=self._each(section, "target", _target),
        )

    def _rules(self, section: Section) -> dict[str, Any]:
        return {
            "constraints": self._each(section, "constraint", _constraint),
            "affinities": self._each(section, "affinity", _affinity),
        }

    def _each(self, parent: Section, kind: str, build: Callable[[Section], Built]) -> list[Built]:
        return [self._built(section, build) for section in parent.children(kind)]

    def _one(self, parent: Section, kind: str, build: Callable[[Section], Built]) -> Built | None:
        section = parent.child(kind)
        return self._built(section, build) if section else None

    def _built(self, section: Section, build: Callable[[Section], Built]) -> Built:
        # Dynamic labels are known only now.
        check_labels(section.block, kind_of(section.block.type))
        part = build(section)
        self.sources[id(part)] = section.block
        return part


def _constraint(section: Section) -> api.Constraint:
    return api.Constraint(**_rule_fields(section))


def _affinity(section: Section) -> api.Affinity:
    return api.Affinity(**_rule_fields(section), weight=section.read("weight", as_whole))


def _target(section: Section) -> api.SpreadTarget:
    return api.SpreadTarget(section.label, section.read("percent", as_whole))


def _disk(section: Section) -> api.EphemeralDisk:
    return api.EphemeralDisk(section.read("size", as_whole))


def _scaling(section: Section) -> api.Scaling:
    return api.Scaling(**_fields(section, as_whole, "min", "max"))


def _lifecycle(section: Section) -> api.Lifecycle:
    return api.Lifecycle(section.read("hook", as_text), section.read("sidecar", as_bool))


def _volume(section: Section) -> api.Volume:
    return api.Volume(
        section.read("source", as_text), section.read("per_alloc", as_bool), name=section.label
    )


def _region(job: Section) -> str | None:
    try:
        return job.read("region", as_text)
    except SpecError:  # the region does not affect placement, so it need not have a value
        return None


def _logs(task: Section) -> api.Logs | None:
    try:
        if (logs := task.child("logs")) is None:
            return None
        return api.Logs(logs.read("max_files", as_whole), logs.read("max_file_size", as_whole))
    except SpecError:  # log settings need not have a value, so assume the smallest
        return api.Logs(1, 1)


def _add_ways_to_gpus(task: api.Task, section: Section) -> None:
    """Reads the settings that unasked_gpus.py warns of, and never refuses the job."""
    task.env = _some_of(section, "env", unasked_gpus.VARIABLES)
    task.config, task.templates = _some_of(section, "config", unasked_gpus.CONFIG), []
    with suppress(SpecError):
        for template in section.children("template"):
            with suppress(SpecError):
                if template.read("env", as_bool):
                    data = template.read("data", as_text)
                    task.templates.append({"Envvars": True, "EmbeddedTmpl": data})


def _some_of(task: Section, name: str, keys: Iterable[str]) -> dict[str, Value]:
    """Reads `keys` of a map written as an attribute or as blocks. A key with no value gets "?"."""
    found: dict[str, Value] = {}
    with suppress(SpecError):
        found |= task.read(name, as_map) or {}
    with suppress(SpecError):
        for block, key in product(task.children(name), keys):
            if key in block.block.attributes:
                found[key] = "?"
                with suppress(SpecError):
                    found[key] = block.read(key, lambda value: value)
            elif (path := unasked_gpus.HOST_PATHS.get(key)) and (inner := block.children(key)):
                found[key] = [each.read(path, as_text) for each in inner]
    return found


def _port(section: Section) -> api.Port:
    return api.Port(
        label=section.label,
        value=section.read("static", as_whole),
        host_network=section.read("host_network", as_text),
        ignore_collision=section.read("ignore_collision", as_bool),
    )

"""The way in: reads a job's text, in any form, into a JobSpec."""

from collections.abc import Iterable, Mapping
from itertools import chain
from types import MappingProxyType

from msgspec.structs import replace

from scheduling.spec.arvados import read_arvados
from scheduling.spec.documents import Document, parse_document
from scheduling.spec.limits import (
    MAX_ALLOCATIONS_WITH_NO_GPU,
    MAX_WARNINGS,
    MAX_WEIGHTLESS_ALLOCATIONS,
)
from scheduling.spec.nomad.from_json import read_nomad_json
from scheduling.spec.rules.validation import rule_warnings
from scheduling.spec.short import read_short
from scheduling.spec.text import job_text
from scheduling.spec.types import Demand, JobSpec, SpecError

_NOMAD_KEYS = frozenset({"Job", "ID", "Name", "TaskGroups"})
_ARVADOS_KEYS = frozenset(
    {"container_request", "runtime_constraints", "container_image", "output_path", "mounts"}
)


def read_job(text: str, variables: Mapping[str, str] = MappingProxyType({})) -> JobSpec:
    """Raises SpecError, and nothing else, for a job that cannot be accepted.

    `variables` are values for the `variable` blocks of an HCL job.
    """
    spec = _read_text(job_text(text), variables)
    _check_counts(spec.demand)
    return replace(spec, warnings=_bounded(chain(spec.warnings, rule_warnings(spec.demand))))


def _read_text(text: str, variables: Mapping[str, str]) -> JobSpec:
    opening = text.lstrip()[:1]
    if not opening:
        raise SpecError("The job is empty. Send Nomad HCL or JSON, or the short form.")
    if opening in '["':
        raise SpecError("The job is a JSON list or string. Send one JSON object, or HCL.")
    if opening != "{":
        # Imported here because loading the HCL parser takes longer than reading any JSON job.
        from scheduling.spec.nomad.from_hcl import read_nomad_hcl

        return read_nomad_hcl(text, variables)
    if variables:
        raise SpecError("Variables apply to HCL only, and this job is JSON. Send it without them.")
    return _read_document(parse_document(text))


def _read_document(document: Document) -> JobSpec:
    if not _NOMAD_KEYS.isdisjoint(document) and "name" not in document:
        return read_nomad_json(document)
    if not _ARVADOS_KEYS.isdisjoint(document):
        return read_arvados(document)
    if "job" in document:
        raise SpecError(
            'The key "job" is not one of Nomad\'s API, which spells it "Job". Send the HCL file '
            "itself, or the output of `nomad job run -output`."
        )
    return read_short(document)


def _check_counts(demand: Demand) -> None:
    no_gpu = [group for group in demand.groups if not any(task.devices for task in group.tasks)]
    weightless = [
        group
        for group in no_gpu
        if not (group.disk_mib or any(task.cpu_mhz or task.memory_mib for task in group.tasks))
    ]
    for groups, what, most in (
        (weightless, "GPU, CPU, memory or disk", MAX_WEIGHTLESS_ALLOCATIONS),
        (no_gpu, "GPU", MAX_ALLOCATIONS_WITH_NO_GPU),
    ):
        if (count := sum(group.count for group in groups)) > most:
            raise SpecError(
                f"count: the job asks for {count:,} allocations that take no {what}. "
                f"Use {most:,} at most."
            )


def _bounded(warnings: Iterable[str]) -> tuple[str, ...]:
    """Drops repeated warnings, and cuts the list off at MAX_WARNINGS."""
    kept: list[str] = []
    for warning in warnings:
        if warning not in kept:
            if len(kept) == MAX_WARNINGS:
                return (*kept, "There are more warnings than these.")
            kept.append(warning)
    return tuple(kept)

"""Reads the short form of a job: a JSON object with a name and a few keys about the GPUs."""

import math
import re
from typing import Annotated

from msgspec import Meta, Struct, structs

from gpuledger_agent.uuids import normalise_uuid
from scheduling.spec import limits
from scheduling.spec.devices import with_nvlink
from scheduling.spec.documents import Document, digest_of, shaped
from scheduling.spec.rules.language import IDS
from scheduling.spec.rules.validation import checked_rule
from scheduling.spec.text import checked_name, quoted
from scheduling.spec.types import Demand, DeviceRequest, Group, JobSpec, Rule, SpecError, Task
from scheduling.spec.units import MHZ_PER_CORE, mib_in, seconds_in

_Uuids = Annotated[list[str], Meta(max_length=limits.MAX_LIST_ITEMS)]
_OTHER_VENDORS_ID = re.compile(r"[\w.:-]{1,200}", re.ASCII)
_MIG = re.compile(r"\bMIG\b", re.IGNORECASE)
_ONLY_GROUP = _ONLY_TASK = "main"
# Keys for which the nearest valid name means something else.
_NOT_IN_THIS_FORM = (
    (
        "start start_at start_after start_time starts_at begin not_before at delay schedule",
        "A job cannot be given a time to start. Submit it when it should start. (start_within "
        "only limits how long it may wait.)",
    ),
    (
        "mem max_memory ram vram",
        "Use memory for the host's memory, min_memory for the least that each GPU must have, or "
        "gpu_memory for a share of one GPU.",
    ),
    ("cpu cores", "Use cpus, a number of cores."),
    ("node nodes host hostname", "To choose the node, submit the job with --node, or ?node=."),
    ("time timeout duration walltime max_time", "Use time_limit, such as 8h."),
    ("include", "Name the GPUs to use in uuids."),
)


class ShortJob(Struct, forbid_unknown_fields=True, omit_defaults=True):
    name: str
    gpus: Annotated[int, Meta(ge=0, le=limits.MAX_GPUS_PER_ALLOCATION)] | None = None
    model: str = ""
    min_memory: str | int | float = ""  # a bare number gets the advice to add a unit
    uuids: _Uuids = []
    exclude: _Uuids = []
    count: Annotated[int, Meta(ge=1, le=limits.MAX_ALLOCATIONS)] = 1
    priority: Annotated[int, Meta(ge=1, le=100)] = 50
    team: str = ""
    image: str = ""
    command: list[str] | str = []
    start_within: str | int = ""
    time_limit: str | int = ""
    gpu_memory: str | int | float = ""
    preemptible: bool = False
    cpus: Annotated[float, Meta(gt=0, le=100_000)] | None = None
    memory: str | int | float = ""
    nvlink: bool = False


def read_short(document: Document) -> JobSpec:
    job = short_job(document)
    job.name, job.team = job.name.strip(), job.team.strip()
    job.uuids, job.exclude = _uuids(job.uuids, "uuids"), _uuids(job.exclude, "exclude")
    gpus = (len(job.uuids) or 1) if job.gpus is None else job.gpus
    _check_consistent(job, gpus)
    task = Task(
        _ONLY_TASK,
        cpu_mhz=math.ceil((job.cpus or 0) * MHZ_PER_CORE),
        memory_mib=mib_in(job.memory, "memory") or 0,
        devices=(_device(job, gpus),) if gpus else (),
    )
    spec = JobSpec(
        form="short",
        name=checked_name(job.name, "name"),
        demand=Demand(groups=(Group(_ONLY_GROUP, (task,), count=job.count),)),
        digest=digest_of(structs.replace(job, gpus=gpus)),
        priority=job.priority,
        team=job.team and checked_name(job.team, "team"),
        named_uuids=(*job.uuids, *job.exclude),
        start_within=seconds_in(job.start_within, "start_within"),
        time_limit=seconds_in(job.time_limit, "time_limit"),
        preemptible=job.preemptible,
    )
    return with_nvlink(spec, True) if job.nvlink else spec


def short_job(document: Document) -> ShortJob:
    given = {key: value for key, value in document.items() if value is not None}
    for key in given.keys() - ShortJob.__struct_fields__:
        for names, advice in _NOT_IN_THIS_FORM:
            if key.lower().replace("-", "_") in names.split():
                raise SpecError(f"The job: unknown key {quoted(key)}. {advice}")
    return shaped(given, ShortJob, strict=False)


def _uuids(texts: list[str], key: str) -> list[str]:
    uuids = set()
    for index, text in enumerate(texts):
        uuid = normalise_uuid(text.strip()) or text.strip()
        if not normalise_uuid(uuid) and not _OTHER_VENDORS_ID.fullmatch(uuid):
            raise SpecError(
                f"{key}[{index}]: {quoted(text)} is not a GPU's UUID. Write one to an item, "
                "in full, as `nvidia-smi -L` prints it: GPU-... or MIG-..."
            )
        if uuid in uuids:
            raise SpecError(f"{key}[{index}]: {uuid} is listed twice. Remove or correct one.")
        uuids.add(uuid)
    return sorted(uuids)


def _check_consistent(job: ShortJob, gpus: int) -> None:
    if both := set(job.uuids) & set(job.exclude):
        raise SpecError(f"exclude: {min(both)} is also in uuids. Remove it from one of them.")
    if job.uuids and gpus > len(job.uuids):
        raise SpecError(
            f"gpus: the job wants {gpus} GPUs, but uuids names only {len(job.uuids)}. "
            "Name more, or leave gpus out."
        )
    if gpus == 0 and (job.uuids or job.model or job.min_memory or job.gpu_memory != ""):
        raise SpecError(
            "gpus: the job wants no GPU, yet describes one. "
            "Raise gpus, or remove uuids, model, min_memory and gpu_memory."
        )


def _device(job: ShortJob, gpus: int) -> DeviceRequest:
    # If every listed card is needed, all must be on one node. Otherwise they may be on several.
    allow = "set_contains" if len(job.uuids) == gpus else "set_contains_any"
    rules = {
        "model": Rule("${device.model}", "has_words", job.model),
        "min_memory": Rule("${device.attr.memory}", ">=", str(job.min_memory)),
        "uuids": Rule(IDS, allow, ",".join(job.uuids)),
        "exclude": Rule(IDS, "!=", ",".join(job.exclude)),
    }
    return DeviceRequest(
        count=gpus,
        constraints=tuple(_checked(rule, key) for key, rule in rules.items() if rule.right),
        one_model=False,
        slices="any" if _MIG.search(job.model) else "named",
        memory_mib=mib_in(job.gpu_memory, "gpu_memory"),
    )


def _checked(rule: Rule, key: str) -> Rule:
    if rule.left == IDS:  # admission checks these UUIDs against the fleet instead
        return rule
    try:
        return checked_rule(rule, "device")
    except SpecError as error:
        raise SpecError(f"{key}: {error}") from None

"""Refuses a job that would not run as it was written, once it is split and pinned."""

from collections.abc import Iterator

import msgspec

from scheduling.spec.documents import Document
from scheduling.spec.handover.parts import details_of, job_in, keys_set, tasks_of
from scheduling.spec.nomad import api
from scheduling.spec.nomad.launching import NANOSECONDS
from scheduling.spec.text import quoted
from scheduling.spec.types import JobSpec, SpecError

MAX_INSTANCES = 500
MAX_PINNED_MIB = 4
_MOST_NAMED = 10

_ONCE = "gpuledger places a job once, so submit it for each run"
_REPLACES = "gpuledger replaces a lost instance, and Nomad must not"
_NO_DEPLOYMENT = "a changed job is placed anew, with no deployment"
_DEFAULT_MIGRATE = {
    "MaxParallel": 1,
    "HealthCheck": "checks",
    "MinHealthyTime": 10 * NANOSECONDS,
    "HealthyDeadline": 300 * NANOSECONDS,
}


def check_faithful(document: Document, spec: JobSpec) -> None:
    if found := list(dict.fromkeys(_unfaithful(job_in(document), spec))):
        raise SpecError(
            f"This job cannot be handed over to Nomad faithfully: {'; '.join(found[:_MOST_NAMED])}."
            " Change that, or run the job with Nomad alone."
        )
    _check_size(document, spec)


def check_no_share(spec: JobSpec) -> None:
    tasks = (task for group in spec.demand.groups for task in group.tasks)
    if any(block.memory_mib for task in tasks for block in task.devices):
        raise SpecError(
            "A share of a GPU cannot be handed over, because Nomad gives out only whole cards. "
            "Leave out gpu_memory."
        )


def handover_warnings(document: Document) -> Iterator[str]:
    job = job_in(document)
    groups = job.task_groups or []
    if job.update or any(group.update for group in groups):
        yield f"update is turned off in Nomad: {_NO_DEPLOYMENT}."
    policies = (job.reschedule, *(group.reschedule_policy for group in groups))
    if any(isinstance(each, dict) and keys_set(each) for each in policies):
        yield "reschedule is turned off in Nomad: only gpuledger places an instance again."
    text = msgspec.json.encode(document)
    if b"NOMAD_JOB_ID" in text or b"nomad/jobs/" in text:
        yield (
            "The job gets a new ID in Nomad, so NOMAD_JOB_ID differs, and Nomad's variables under "
            "its old ID are closed to it. NOMAD_JOB_NAME is unchanged."
        )


def _unfaithful(job: api.Job, spec: JobSpec) -> Iterator[str]:
    yield from _of_job(job, spec)
    for group, read in zip(job.task_groups or (), spec.demand.groups, strict=True):
        yield from _of_group(group)
        if any(block.type not in ("", "gpu") for task in read.tasks for block in task.devices):
            yield "a device that is not a GPU (gpuledger does not know which nodes have it)"
        if read.count > 1:
            yield from _of_splitting(group, job)
    for task in tasks_of(job):
        yield from _of_task(task)


def _of_job(job: api.Job, spec: JobSpec) -> Iterator[str]:
    if spec.demand.system:
        yield f"type {job.type} (Nomad itself chooses the nodes of a system job)"
    if job.periodic is not None:
        yield f"periodic ({_ONCE})"
    if job.parameterized_job is not None or job.dispatched or job.payload:
        yield f"parameterized ({_ONCE})"
    if job.multiregion is not None:
        yield "multiregion (a mirror is one region)"
    if job.parent_id:
        yield "ParentID (it would give the job another job's identity)"
    if job.stop:
        yield "Stop (the job would not start)"
    yield from _of_updates(details_of(job).update)


def _of_updates(update: Document | None) -> Iterator[str]:
    for key, name in ("Canary", "canary"), ("AutoRevert", "auto_revert"):
        if key in keys_set(update):
            yield f"update's {name} ({_NO_DEPLOYMENT})"


def _of_group(group: api.Group) -> Iterator[str]:
    details, disk = details_of(group), group.ephemeral_disk
    yield from _of_updates(details.update)
    if group.scaling is not None:
        yield "scaling (Nomad would add instances that gpuledger has not placed)"
    if disk and (disk.sticky or disk.migrate):
        yield "a sticky or migrating ephemeral_disk (an instance that is placed again starts empty)"
    if any(volume.sticky for volume in (group.volumes or {}).values()):
        yield "a sticky volume (gpuledger does not know which node has it)"
    disconnect = details.disconnect or {}
    asked = keys_set(disconnect, Replace=True, Reconcile="best_score")
    if disconnect.get("Replace") is False or set(asked) - {"StopOnClientAfter"}:
        yield f"disconnect, except for stop_on_client_after ({_REPLACES})"
    if group.max_client_disconnect or group.prevent_reschedule_on_lost:
        yield f"max_client_disconnect or prevent_reschedule_on_lost ({_REPLACES})"
    for service in details.services or ():
        sidecar = service.connect.sidecar_task if service.connect else None
        if sidecar and sidecar.resources and sidecar.resources.devices:
            yield "a device in sidecar_task (it could not be pinned)"


def _of_splitting(group: api.Group, job: api.Job) -> Iterator[str]:
    split = f"each instance of {quoted(group.name or '')} becomes a group of its own"
    if any(volume.per_alloc for volume in (group.volumes or {}).values()):
        yield f"per_alloc ({split}, so all would get the first volume)"
    if any(keys_set(details_of(part).migrate, **_DEFAULT_MIGRATE) for part in (job, group)):
        yield f"migrate ({split}, so a drain would not move them in turn)"


def _of_task(task: api.Task) -> Iterator[str]:
    if task.scaling_policies:
        yield "scaling (Nomad would change resources that gpuledger has counted)"
    if task.dispatch_payload:
        yield f"dispatch_payload ({_ONCE})"


def _check_size(document: Document, spec: JobSpec) -> None:
    counts = [group.count for group in spec.demand.groups]
    if not 0 < sum(counts) <= MAX_INSTANCES:
        raise SpecError(
            f"count: the job has {sum(counts):,} instances, and each becomes a group in Nomad. "
            f"Use 1 to {MAX_INSTANCES}."
        )
    sizes = (len(msgspec.json.encode(group)) for group in document["TaskGroups"])
    if sum(size * count for size, count in zip(sizes, counts, strict=True)) > MAX_PINNED_MIB << 20:
        raise SpecError(
            f"With a group for each instance, the job would be over {MAX_PINNED_MIB} MiB. "
            "Shorten its templates, or lower its count."
        )

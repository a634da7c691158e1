"""Changes to all of a job's device blocks at once, whichever form the job was written in."""

from collections.abc import Callable

from msgspec.structs import replace

from scheduling.spec.documents import digest_of
from scheduling.spec.types import DeviceRequest, JobSpec, SpecError, Task


def with_devices(spec: JobSpec, changed: Callable[[DeviceRequest], DeviceRequest]) -> JobSpec:
    def of_task(task: Task) -> Task:
        return replace(task, devices=tuple(map(changed, task.devices)))

    groups = (replace(each, tasks=tuple(map(of_task, each.tasks))) for each in spec.demand.groups)
    return replace(spec, demand=replace(spec.demand, groups=tuple(groups)))


def with_nvlink(spec: JobSpec, nvlink: bool | None) -> JobSpec:
    """Sets whether NVLink must join the cards of each block. None leaves the job as it is."""
    if nvlink is None or nvlink == spec.demand.nvlink:
        return spec
    spec = with_devices(spec, lambda each: replace(each, nvlink=nvlink and each.count > 1))
    if nvlink and not spec.demand.nvlink:
        raise SpecError(
            "nvlink: it joins the GPUs of one request, and the job has no request for several. "
            "Ask for two or more GPUs together, or leave nvlink out."
        )
    return replace(spec, digest=digest_of([spec.digest, "nvlink", nvlink]))

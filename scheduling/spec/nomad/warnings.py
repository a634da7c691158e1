"""What a valid Nomad job says that gpuledger does not do as Nomad would."""

from collections.abc import Iterator

from scheduling.spec.nomad import api
from scheduling.spec.nomad.facilities import facility_warnings
from scheduling.spec.nomad.ports import port_warnings
from scheduling.spec.nomad.unasked_gpus import unasked_gpu_warnings
from scheduling.spec.units import MHZ_PER_CORE

_AT_ONCE = "the job is placed once, and at once"


def job_warnings(job: api.Job) -> Iterator[str]:
    """Expects a job that has passed validation."""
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

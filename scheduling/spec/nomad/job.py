"""The one validator of Nomad jobs, however they were written: api.Job -> JobSpec."""

from collections.abc import Iterator

from scheduling.spec import limits
from scheduling.spec.messages import quoted, suggestion
from scheduling.spec.nomad import api, preferences
from scheduling.spec.nomad.facilities import facility_count
from scheduling.spec.nomad.groups import check_distinct_names, read_group
from scheduling.spec.nomad.ports import rules_between_groups
from scheduling.spec.nomad.refusal import Refusal, checked_literal, name_in, number_in
from scheduling.spec.nomad.warnings import job_warnings
from scheduling.spec.types import Demand, Group, JobSpec

_TYPES = ("service", "batch", "system", "sysbatch")
_SYSTEM = "A system job runs once on every node that suits it"
_Ruled = api.Job | api.Group | api.Task | api.Device


def job_spec(job: api.Job, digest: str) -> JobSpec:
    name = name_in(job, "id", "The job's ID", default=job.name or "")
    if " " in name:
        raise Refusal(job, "id", f"The job's ID {quoted(name)} has a space. Use - or _ instead.")
    _check_size(job)
    return JobSpec(
        form="nomad",
        name=name,
        demand=_demand(job),
        digest=digest,
        namespace=name_in(job, "namespace", "The namespace", default="default"),
        # Nomad reads a priority of 0 as "not said".
        priority=number_in(job, "priority", "The priority", 1, 100, 50) if job.priority else 50,
        warnings=tuple(job_warnings(job)),
    )


def _demand(job: api.Job) -> Demand:
    kind = "service" if job.type is None else job.type
    if kind not in _TYPES:
        raise Refusal(
            job, "type", f"There is no job type {quoted(kind)}. {suggestion(kind, _TYPES)}"
        )
    groups = _groups(job)
    system = kind in ("system", "sysbatch")
    if system:
        _check_one_per_node(job, groups)
    if kind == "system":  # Nomad lets a sysbatch job keep its idle preferences
        _check_no_preferences(job)
    return Demand(
        groups=groups,
        system=system,
        all_at_once=bool(job.all_at_once),
        datacenters=_datacenters(job),
        pool=name_in(job, "node_pool", "The node pool", default="default"),
        constraints=preferences.constraints(job.constraints, "job") + rules_between_groups(job),
        affinities=preferences.affinities(job.affinities, "job"),
        spreads=preferences.spreads(job.spreads),
    )


def _groups(job: api.Job) -> tuple[Group, ...]:
    if not job.task_groups:
        raise Refusal(job, "task_groups", "The job has no group. Add a group with a task in it.")
    groups = tuple([read_group(group) for group in job.task_groups])
    check_distinct_names(job.task_groups, "group")
    if (total := sum(group.count for group in groups)) > limits.MAX_ALLOCATIONS:
        raise Refusal(
            job,
            "task_groups",
            f"The job asks for {total:,} allocations. Use {limits.MAX_ALLOCATIONS:,} at most.",
        )
    return groups


def _datacenters(job: api.Job) -> tuple[str, ...]:
    names = job.datacenters or []
    if len(names) > limits.MAX_LIST_ITEMS:
        message = f"The job lists over {limits.MAX_LIST_ITEMS:,} datacenters. Use a * pattern."
        raise Refusal(job, "datacenters", message)
    checked = tuple([checked_literal(job, "datacenters", name, "A datacenter") for name in names])
    return () if "*" in checked else checked


def _check_one_per_node(job: api.Job, groups: tuple[Group, ...]) -> None:
    for written, group in zip(job.task_groups or (), groups, strict=True):
        if group.count > 1:
            message = f"{_SYSTEM}, so count cannot be {group.count}. Remove it."
            raise Refusal(written, "count", message)


def _check_no_preferences(job: api.Job) -> None:
    for part in _ruled_parts(job):
        if part.affinities and not isinstance(part, api.Device):
            raise Refusal(part.affinities[0], "", f"{_SYSTEM}, so it takes no affinity. Remove it.")
        if isinstance(part, api.Job | api.Group) and part.spreads:
            raise Refusal(part.spreads[0], "", f"{_SYSTEM}, so it takes no spread. Remove it.")


def _check_size(job: api.Job) -> None:
    """Before any rule is compiled, so that an oversized job is refused quickly."""
    if len(job.task_groups or ()) > limits.MAX_GROUPS:
        message = f"The job has more than {limits.MAX_GROUPS} groups. Split it, or use count."
        raise Refusal(job, "task_groups", message)
    rules = sum(map(facility_count, job.task_groups or ()))
    for part in _ruled_parts(job):
        rules += len(part.constraints or ()) + len(part.affinities or ())
        for spread in getattr(part, "spreads", None) or ():
            rules += 1 + len(spread.spread_target or ())
    if rules > limits.MAX_RULES:
        message = f"The job has more than {limits.MAX_RULES:,} rules. Merge some into lists."
        raise Refusal(job, "", message)


def _ruled_parts(job: api.Job) -> Iterator[_Ruled]:
    yield job
    for group in job.task_groups or ():
        yield group
        for task in group.tasks or ():
            yield task
            if task.resources:
                yield from task.resources.devices or ()

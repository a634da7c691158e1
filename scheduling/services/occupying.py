"""What is on GPUs that it does not hold: its findings, and keeping those GPUs off offer."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from django.db.models import Q

from audit import bulk, trail
from gpuledger_agent.observation import CONTAINER, NOMAD, Workload
from inventory.events import GpuEvent
from scheduling.drift import strays
from scheduling.drift.readings import bindings, computed_on
from scheduling.drift.types import Problem, Severity
from scheduling.drift.wording import called
from scheduling.models import Allocation, Finding, Occupation
from scheduling.selectors import allocations_with_jobs
from scheduling.services.scenes import Scene


def review(scene: Scene) -> list[Problem]:
    bound, unbound = scene.bound_workloads()
    holders = scene.holders
    left = [strays.beyond_doubt(scene.allowed.remainder(each), holders) for each in unbound]
    left = [each for each in left if each.processes or each.access]
    ended = _ended_allocations(scene, left)
    accused = [each for each in left if each.id in ended or not _is_excused(scene, each)]
    # Where nothing is placed, what is excused must not count as unmanaged use either.
    occupants = {
        uuid: called(workload)
        for workload in reversed(accused if scene.node.watched_by else left)
        for uuid in computed_on(workload)
    }
    for allocation in scene.allocations:
        own = {*allocation.uuids, *(scene.parents.get(uuid) for uuid in allocation.uuids)}
        for workload in bound.get(allocation.id, ()):
            for uuid in computed_on(workload) - own:
                occupants[uuid] = f"{called(workload)}, of {allocation.job.name}"
    _set_occupants(scene, occupants)
    return list(_problems(scene, accused, ended))


def undecided(scene: Scene, findings: Iterable[Finding]) -> Iterator[str]:
    """The keys of those whose cause this poll could not look for."""
    workloads = scene.observation.workloads if scene.observation else ()
    unread = {each.id for each in workloads if each.kind == CONTAINER and each.access is None}
    in_doubt = scene.in_doubt
    for finding in findings:
        is_of_access = finding.workload in unread and finding.severity == Severity.NOTICE
        if is_of_access or (finding.workload and in_doubt.intersection(finding.gpus)):
            yield finding.key


def _is_excused(scene: Scene, workload: Workload) -> bool:
    assert scene.observation
    mirrored = NOMAD if scene.node.mirror else ""
    return strays.is_excused(workload, scene.observation, mirrored=mirrored)


def _ended_allocations(scene: Scene, workloads: Sequence[Workload]) -> dict[str, Allocation]:
    """By workload: the last allocation on this node that it belonged to."""
    found: dict[str, Allocation] = {}
    for keys in bulk.chunks([key for each in workloads for key in bindings(each)], 400):
        theirs = Q(id__in=keys) | (Q(binding__in=keys) & ~Q(binding=""))
        ids = Allocation.objects.filter(theirs).values("id")
        for each in allocations_with_jobs().filter(id__in=ids).order_by("number"):
            if each.node_id == scene.node.name:
                found[each.id] = found[each.binding] = each
    return {each.id: found[key] for each in workloads for key in bindings(each) if key in found}


def _problems(
    scene: Scene, workloads: Sequence[Workload], ended: Mapping[str, Allocation]
) -> Iterator[Problem]:
    holders = scene.holders
    for workload in workloads:
        former = ended.get(workload.id)
        if former and former.review_at and not scene.observed_after(former.review_at):
            continue  # the poll is from when it still had its allocation
        if former and workload.processes:
            yield strays.leftover(former.given, workload, holders)
        elif problem := strays.unmanaged(scene.node.name, workload, holders):
            yield problem


def _set_occupants(scene: Scene, occupants: Mapping[str, str]) -> None:
    name = scene.node.name
    unlisted = scene.observation.unlisted if scene.observation else {}
    for uuid, old in scene.occupations.items():
        if uuid not in scene.present or (uuid not in occupants and uuid not in unlisted):
            old.ended_at = trail.now()
            old.save(update_fields=["ended_at"])
            summary = f"{uuid} is no longer in use by {old.occupant}"
            trail.record(GpuEvent.VACATED, summary, actor=trail.SYSTEM, node=name, gpus=[uuid])
    for uuid in sorted(occupants.keys() & scene.present):
        row = scene.occupations.get(uuid)
        if not row or row.occupant != occupants[uuid]:
            row = row or Occupation(gpu_id=uuid, node_id=name, started_at=trail.now())
            row.occupant = occupants[uuid]
            row.save()
            summary = f"{uuid} is in use by {row.occupant}, which does not hold it"
            trail.record(GpuEvent.OCCUPIED, summary, actor=trail.SYSTEM, node=name, gpus=[uuid])

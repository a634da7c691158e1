"""Workloads on GPUs that they do not hold. They get findings, and the GPUs go off offer."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from django.db.models import Q
from msgspec.structs import replace

from accounts.models import User
from audit import trail
from audit.kinds import Touches
from audit.models import Event
from gpuledger_agent.observation import CONTAINER, Workload
from gpuledger_common import bulk
from inventory.events import GpuEvent, NodeEvent
from inventory.local_users import people_on, person_of
from inventory.models import Node
from inventory.models.nodes import VOUCHED
from scheduling.external.mirrored import is_from_mirror
from scheduling.models import Allocation, Finding, Occupation
from scheduling.selectors import allocations_with_jobs
from scheduling.verification import findings
from scheduling.verification.node_state import NodeState
from scheduling.verification.rules import repeats, strays
from scheduling.verification.rules.readings import bindings, computed_on
from scheduling.verification.rules.types import Problem, Severity
from scheduling.verification.rules.wording import called

FLAPPING_AFTER = 3


def review(state: NodeState) -> list[Problem]:
    bound, unbound = state.bound_workloads()
    holders = state.holders
    left = [strays.without_doubtful_use(state.allowed.remainder(each), holders) for each in unbound]
    left = [each for each in left if each.processes or each.access]
    ended = ended_allocations(state, left)
    over = {id for id, former in ended.items() if not _was_lost_with_node(state, former)}
    unexcused = [each for each in left if each.id in over or not _is_excused(state, each)]
    each_alone = list(_problems(state, unexcused, ended))
    known = findings.about_strays(state.node.name) if each_alone else ()
    problems, descriptions = repeats.gather(
        each_alone, {each.id: each for each in unexcused}, known
    )
    occupants: dict[str, list[str]] = defaultdict(list)
    users: dict[str, set[str]] = defaultdict(set)
    # On a watched node the ledger places nothing, so excused workloads do not occupy GPUs.
    for workload in unexcused if state.node.watched_by else left:
        for uuid in computed_on(workload):
            occupants[uuid] += filter(None, (descriptions.get(workload.id), called(workload)))
            users[uuid].add(workload.user)
    for allocation in state.allocations:
        own = {*allocation.uuids, *(state.parents.get(uuid) for uuid in allocation.uuids)}
        for workload in bound.get(allocation.id, ()):
            for uuid in computed_on(workload) - own:
                occupants[uuid] = [f"{called(workload)}, of {allocation.job.name}"]
                users[uuid].add(workload.user)
    known_people = people_on(state.node, set().union(*users.values()))
    people = {
        uuid: {e: known_people.get(e, "") for e in sorted(its)} for uuid, its in users.items()
    }
    _set_occupants(state, occupants, people)
    return problems


def nodes_with_other_people() -> set[str]:
    """The nodes where unmanaged use is counted for another person than its Unix user now has."""
    live = list(Occupation.objects.filter(ended_at=None).values_list("node", "people"))
    names = {name for _, people in live for name in people}
    linked = dict(
        bulk.filter_in(User.objects.values_list("unix_name", "username"), "unix_name", names)
    )
    vouched = Node.objects.filter(VOUCHED).values_list("name", flat=True)
    believed = set(bulk.filter_in(vouched, "name", {node for node, _ in live} if linked else ()))
    return {
        node
        for node, people in live
        for name, person in people.items()
        if name and person != (linked.get(name, "") if node in believed else "")
    }


def gpus_to_adopt(state: NodeState, workload: Workload) -> set[str]:
    return strays.gpus_to_adopt(workload, state.present - state.split, state.holders)


def joinable(state: NodeState, workload: Workload) -> Allocation | None:
    """The allocation that the workload may have been started for, though it lacks our variable."""
    unstarted = [each for each in state.allocations if not _has_started(state, each)]
    if workload.allocation or not unstarted or not (uuids := gpus_to_adopt(state, workload)):
        return None
    holders = [each for each in unstarted if uuids.issubset(each.uuids)]
    if len(holders) > 1:  # shares of one card, which only their owners tell apart
        person = person_of(workload.user, state.node)
        holders = [each for each in holders if person and each.job.owner == person]
    is_clear = len(holders) == 1 and not ended_allocations(state, [workload])
    return holders[0] if is_clear else None


def _has_started(state: NodeState, allocation: Allocation) -> bool:
    is_seen = allocation.seen_at or allocation.binding or allocation.ever_drifted
    has_spoken = state.evidence[allocation.id] or allocation.progress is not None
    # `gpuledger run`, the agent and other schedulers start their own work, and mark it.
    job = allocation.job
    is_started_by_others = job.run_key or job.started_by_agent or job.is_run_externally
    return bool(is_seen or has_spoken or is_started_by_others or allocation.stopping_since)


def undecided(state: NodeState, open_ones: Iterable[Finding]) -> Iterator[str]:
    """The keys of the open findings whose cause this poll could not check."""
    workloads = state.observation.workloads if state.observation else ()
    unread = {each.id for each in workloads if each.kind == CONTAINER and each.access is None}
    in_doubt = state.in_doubt
    for finding in open_ones:
        is_of_access = finding.workload in unread and finding.severity == Severity.NOTICE
        if is_of_access or (finding.workload and in_doubt.intersection(finding.gpus)):
            yield finding.key


def _was_lost_with_node(state: NodeState, former: Allocation) -> bool:
    """A mirror ends a node's allocations when it loses the node, though their work may go on."""
    if not is_from_mirror(former):
        return False
    since = Event.objects.filter(node=state.node.name, number__gt=former.number)
    return not state.node.mirror or since.filter(kind=NodeEvent.MIRRORED).exists()


def _is_excused(state: NodeState, workload: Workload) -> bool:
    assert state.observation
    mirrored = state.node.mirror_kind
    return strays.is_excused(workload, state.observation, state.usable, mirrored=mirrored)


def ended_allocations(state: NodeState, workloads: Sequence[Workload]) -> dict[str, Allocation]:
    """By workload id, the last allocation on this node that the workload belonged to."""
    found: dict[str, Allocation] = {}
    for keys in bulk.chunks([key for each in workloads for key in bindings(each)], 400):
        theirs = Q(id__in=keys) | (Q(binding__in=keys) & ~Q(binding=""))
        ids = Allocation.objects.filter(theirs).values("id")
        for each in allocations_with_jobs().filter(id__in=ids).order_by("number"):
            if each.node_id == state.node.name:
                found[each.id] = found[each.binding] = each
    return {each.id: found[key] for each in workloads for key in bindings(each) if key in found}


def _problems(
    state: NodeState, workloads: Sequence[Workload], ended: Mapping[str, Allocation]
) -> Iterator[Problem]:
    holders = state.holders
    for workload in workloads:
        former = ended.get(workload.id)
        if former and former.review_at and not state.observed_after(former.review_at):
            continue  # the poll was taken while the allocation was still live
        if former and workload.processes:
            yield strays.leftover(former.allocated, workload, holders)
        elif problem := strays.unmanaged(state.node.name, workload, holders):
            if holder := joinable(state, workload):
                next_step = f"{problem.next_step} {strays.what_joining_does(holder.allocated)}"
                problem = replace(problem, joins=holder.id, next_step=next_step)
            yield problem


def _set_occupants(
    state: NodeState, occupants: Mapping[str, Sequence[str]], people: Mapping[str, dict[str, str]]
) -> None:
    """Starts and ends occupations. One goes on while its name is among the GPU's occupants.

    `people` has, by GPU, the person of each Unix user whose work is on it.
    """
    unlisted = state.observation.unlisted if state.observation else {}
    staying = set()
    for uuid, old in state.occupations.items():
        stays = old.occupant in occupants[uuid] if uuid in occupants else uuid in unlisted
        if stays and uuid in state.present:
            staying.add(uuid)
            _set_people(old, people.get(uuid, old.people))
        else:
            old.ended_at = trail.now()
            old.save(update_fields=["ended_at"])
            _record(GpuEvent.VACATED, old, f"{uuid} is no longer in use by {old.occupant}")
    for uuid in sorted((occupants.keys() & state.present) - staying):
        row = Occupation.objects.create(
            gpu_id=uuid,
            node_id=state.node.name,
            occupant=occupants[uuid][0],
            people=people[uuid],
            started_at=trail.now(),
            in_trail=not _is_flapping(uuid),
        )
        _record(GpuEvent.OCCUPIED, row, row.summary)


def _set_people(row: Occupation, people: dict[str, str]) -> None:
    """If the use counts for others from now on, a new row carries it on, with no event."""
    if people == row.people:
        return
    same = Occupation.objects.filter(pk=row.pk)
    if {*people.values()} == ({*row.people.values()} or {""}):
        same.update(people=people)
    else:
        same.update(ended_at=trail.now())
        kept = {name: getattr(row, name) for name in ("gpu_id", "node_id", "occupant", "in_trail")}
        Occupation.objects.create(**kept, people=people, started_at=trail.now())


def _is_flapping(uuid: str) -> bool:
    """Whether the GPU is occupied and vacated so often that the events would flood the trail."""
    latest = Occupation.objects.filter(gpu=uuid).order_by("-pk")[:FLAPPING_AFTER]
    lately = trail.now() - findings.QUIET_FOR
    return sum(at > lately for at in latest.values_list("started_at", flat=True)) == FLAPPING_AFTER


def _record(kind: GpuEvent, row: Occupation, summary: str) -> None:
    trail.touch(Touches.NODE, [row.node_id])
    if row.in_trail:
        trail.record(kind, summary, actor=trail.SYSTEM, node=row.node_id, gpus=[row.gpu_id])

"""Verdicts and findings for containers that were gone, or released, before a poll showed them.

A sighting is about the past. It holds no GPU and keeps none off offer, and what the node shows now
overrules it. Call `take` before the node is reviewed.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import NamedTuple

from audit import trail
from inventory.polling.news import Sighted
from scheduling.external import assignments
from scheduling.external.mirrored import replaces_agent
from scheduling.models import Allocation
from scheduling.verification import (
    early_sightings,
    findings,
    node_state,
    review,
    unmanaged_use,
    verdicts,
)
from scheduling.verification.node_state import NodeState
from scheduling.verification.rules import repeats
from scheduling.verification.rules import sightings as rules
from scheduling.verification.rules.readings import bindings, run_of, with_reading
from scheduling.verification.rules.types import Judgement, Reading, Verdict
from scheduling.verification.rules.wording import holder_names

# A container that is read this long after its allocation ended is a stray with an old id.
LATE = timedelta(seconds=1)


class _Case(NamedTuple):
    """One sighting, judged by itself."""

    sighted: Sighted
    readings: list[Reading]
    judgement: Judgement


@trail.requires_write
def take(news: Mapping[str, Sequence[Sighted]]) -> None:
    for state in node_state.load(sorted(news)):
        _take(state, news[state.node.name])


def _take(state: NodeState, news: Sequence[Sighted]) -> None:
    workloads = state.observation.workloads if state.observation else ()
    shown = {run_of(each) for each in workloads if each.access is not None}
    bound, strays = _by_allocation(state, news)
    for allocation, its in bound.items():
        if unjudged := _not_among(shown, its) if _is_reviewed(state, allocation) else its:
            _judge(state, allocation, unjudged)
    early_sightings.keep(state.node.name, [each for each in strays if _awaits_mirror(state, each)])
    _note_strays(state, _not_among(shown, strays))


def _is_reviewed(state: NodeState, allocation: Allocation) -> bool:
    """Whether the review that follows will judge the allocation's running containers."""
    return not allocation.ended_at and bool(state.observed_after(allocation.timers_start))


def _is_mirrored(state: NodeState, sighted: Sighted) -> bool:
    """Whether only the node's mirror can say what the workload was given."""
    watch, workload = sighted.sighting.watch, sighted.sighting.workload
    if not state.node.mirror or workload.scheduler != state.node.mirror_kind:
        return False
    is_unknown = not watch or watch.assignments is None or workload.id in watch.excused
    return is_unknown or replaces_agent(state.node, workload.scheduler)


def _awaits_mirror(state: NodeState, sighted: Sighted) -> bool:
    """Whether it is mirrored work to which its scheduler may have given a GPU."""
    watch, workload = sighted.sighting.watch, sighted.sighting.workload
    may_have_gpus = (watch.excused or watch.assignments != ()) if watch else workload.access
    return bool(may_have_gpus) and _is_mirrored(state, sighted)


def _not_among(runs: set[str], news: Sequence[Sighted]) -> list[Sighted]:
    return [each for each in news if run_of(each.sighting.workload) not in runs]


def _by_allocation(
    state: NodeState, news: Sequence[Sighted]
) -> tuple[dict[Allocation, list[Sighted]], list[Sighted]]:
    """The sightings of each allocation, live or ended, and those that have no allocation."""
    known = {key: each for each in state.allocations for key in (each.id, each.binding)}
    unknown = [e.sighting.workload for e in news if known.keys().isdisjoint(_keys(e))]
    ended = unmanaged_use.ended_allocations(state, unknown)
    bound: dict[Allocation, list[Sighted]] = defaultdict(list)
    strays: list[Sighted] = []
    for each in news:
        allocation = next((known[key] for key in _keys(each) if key in known), None)
        former = ended.get(each.sighting.workload.id)
        if not allocation and former and _was_in_time(state, each, former):
            allocation = former
        if not allocation and (allocation := _record_assignment(state, each)):
            known[allocation.binding] = allocation
        (bound[allocation] if allocation else strays).append(each)
    return bound, strays


def _was_in_time(state: NodeState, sighted: Sighted, former: Allocation) -> bool:
    """A mirror dates an allocation's end by its cluster's clock, and no id is used again."""
    is_before_end = former.ended_at and sighted.at <= former.ended_at + LATE
    return bool(is_before_end) or _is_mirrored(state, sighted)


def _keys(sighted: Sighted) -> list[str]:
    return bindings(sighted.sighting.workload)


def _record_assignment(state: NodeState, sighted: Sighted) -> Allocation | None:
    watch = sighted.sighting.watch
    return assignments.record_ended(state.node, watch, sighted.at) if watch else None


def _judge(state: NodeState, allocation: Allocation, news: Sequence[Sighted]) -> None:
    rows = list(allocation.evidence.order_by("pk"))
    kept = [row.reading for row in rows]
    unread = [each for each in news if not rules.is_read_in(kept, each.sighting.workload)]
    if not (cases := [_case(state, allocation, each) for each in unread]):
        return
    wrong = [each for each in cases if each.judgement.verdict == Verdict.DRIFT]
    review.note_seen(allocation, max(cases[0].sighted.at, allocation.started_at))
    if not allocation.ended_at:
        allocation.gone_since = None  # its grace period starts again
    allocation.ever_drifted |= bool(wrong)
    bound, _ = state.bound_workloads()
    running = bound.get(allocation.id, ()) if _is_reviewed(state, allocation) else ()
    is_settled = allocation.ended_at and allocation.verdict == Verdict.DRIFT
    if not (is_settled or any(each.access is not None for each in running)):
        # The wrong ones go last, so that a sound container in the same news does not clear them.
        for reading in (reading for each in (*cases, *wrong) for reading in each.readings):
            kept = with_reading(kept, reading)
        verdicts.store_evidence(allocation, rows, kept)
        _set_verdict(state, allocation, kept)
    allocation.save(update_fields=("seen_at", "gone_since", *verdicts.VERDICT_FIELDS))
    if wrong:
        last, allocated = wrong[-1], allocation.allocated
        holders = _holders_then(state, last.sighted)
        if problem := rules.mismatch(allocated, last.judgement, last.sighted.sighting, holders):
            findings.note_past(problem, times=len(wrong))


def _case(state: NodeState, allocation: Allocation, sighted: Sighted) -> _Case:
    (sighting, at), allocated = sighted, allocation.allocated
    readings = rules.readings_of(allocated, sighting, at, state.usable)
    judgement = rules.judge(allocated, readings, at, state.parents, state.usable)
    return _Case(sighted, readings, judgement)


def _set_verdict(state: NodeState, allocation: Allocation, readings: Sequence[Reading]) -> None:
    allocated = allocation.allocated
    judgement = rules.judge(allocated, readings, trail.now(), state.parents, state.usable)
    if judgement.verdict != Verdict.UNVERIFIED and not allocation.violations:
        verdicts.set_verdict(allocation, judgement, trail.SYSTEM)


def _holders_then(state: NodeState, sighted: Sighted) -> dict[str, str]:
    """A job that got a GPU after the sighting was not intruded on."""
    earlier = (each for each in state.allocations if each.started_at <= sighted.at)
    return holder_names((uuid, each.job.name) for each in earlier for uuid in each.uuids)


def _note_strays(state: NodeState, news: Sequence[Sighted]) -> None:
    left = {
        workload.id: (workload, each)
        for each in news
        if (workload := state.allowed.remainder(each.sighting.workload)).access
        and not rules.is_excused(each.sighting, state.usable, mirrored=state.node.mirror_kind)
    }
    if not left:
        return
    name = state.node.name
    # A poll may have shown a container before its sighting came. It keeps its id when it restarts.
    until = findings.when_strays_were_reported(name)
    left = {id: (one, e) for id, (one, e) in left.items() if id not in until or e.at > until[id]}
    known = findings.about_strays(name)
    problems = (rules.unmanaged(name, one, _holders_then(state, e)) for one, e in left.values())
    workloads = {id: workload for id, (workload, _) in left.items()}
    for problem in repeats.gather_past(list(filter(None, problems)), workloads, known):
        findings.note_past(problem, times=len(problem.workloads))

"""Why a job, or the rest of it, waits."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from scheduling.engine.capacity import View
from scheduling.engine.draft import Draft
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import Remains, gpus_wanted, group_requests, remains_of, view_for
from scheduling.engine.reasons.funnel import Removal, funnel
from scheduling.engine.reasons.outlook import BUSY, Diagnosis, diagnose
from scheduling.engine.reasons.wording import (
    about_attributes,
    about_pins,
    about_slices,
    clipped,
    counted,
)
from scheduling.engine.search import Attempt, GroupRequest, attempt, count_places, is_large
from scheduling.engine.types import Explanation, FunnelStep, Request, Reservation

NEVER_IN_QUOTA = "Can never fit in its quota."
NO_NODES = "Can never fit while there are no nodes: join an agent, or declare a fleet."

MAX_GROUPS = 3
MAX_STEPS = 12
MAX_NOTED_STEPS = 2
MAX_LENGTH = 3000


class Excess(Struct, frozen=True):
    for_good: bool  # even if the team held nothing
    sentence: str


def explain(
    fleet: Fleet, request: Request, reservation: Reservation | None = None
) -> Explanation | None:
    """None if `plan` would leave nothing waiting."""
    view, remains = view_for(fleet, reservation), remains_of(fleet, request)
    orders = group_requests(fleet, view, remains)
    excess = excess_of(request, orders)
    now = _shortage(fleet, view, remains, orders, must_wait=excess is not None)
    if not now.short and excess is None:
        return None
    if not fleet.roster.everyone:
        return Explanation("never", NO_NODES)
    diagnosis = diagnose(remains, now) if now.short else Diagnosis("capacity", BUSY, now)
    if excess and excess.for_good and diagnosis.outlook != "never":
        diagnosis = Diagnosis("never", NEVER_IN_QUOTA, diagnosis.evidence)
    sentences, steps = _describe(diagnosis.evidence, remains, reservation)
    opening = [diagnosis.headline, excess.sentence] if excess else [diagnosis.headline]
    reason = clipped(" ".join(opening + sentences), MAX_LENGTH)
    return Explanation(diagnosis.outlook, reason, tuple(steps))


def excess_of(request: Request, orders: Sequence[GroupRequest]) -> Excess | None:
    quota, wanted = request.quota, gpus_wanted(orders)
    if quota is None or wanted <= quota.left:
        return None
    at_once = wanted if request.demand.all_at_once else max(o.need.gpus.count for o in orders)
    team = f"Team {clipped(quota.team)} has a quota of {counted(quota.limit, 'GPU')}"
    if at_once > quota.limit:
        return Excess(True, f"{team}, and the job needs {at_once} at once.")
    sentence = f"{team} and holds {quota.held}; the job needs {wanted} more."
    if quota.claimed:
        sentence += (
            f" {counted(quota.claimed, 'GPU')} of the quota must be left for "
            f"{clipped(quota.claimant)}, which is ahead in the queue."
        )
    return Excess(False, sentence)


def _shortage(
    fleet: Fleet, view: View, remains: Remains, orders: Sequence[GroupRequest], must_wait: bool
) -> Attempt:
    """Without the quota, so that a job which lacks both quota and capacity is told of both."""
    if is_large(orders):
        counted = count_places(Draft(fleet, view, remains.live), orders)
        if counted.short or must_wait:
            return counted
    return attempt(fleet, view, orders, remains.live)


def _describe(
    evidence: Attempt, remains: Remains, reservation: Reservation | None
) -> tuple[list[str], list[FunnelStep]]:
    draft, short = evidence.draft, evidence.short
    sentences: list[str] = []
    steps: list[FunnelStep] = []
    for order, missing in short[:MAX_GROUPS]:
        need = order.need
        lasting, passing = funnel(evidence, remains, need, reservation)
        removals = lasting + passing
        steps += [FunnelStep(need.group.name, r.rule, r.nodes.bit_count()) for r in removals]
        sentences += _shortfall(remains, order, missing, is_counted=bool(evidence.ceilings))
        sentences += about_pins(draft.fleet, need.gpus)
        sentences += about_attributes(need.gpus)
        sentences += _details(passing or lasting, len(draft.fleet.roster.slots))
        sentences += [] if passing else about_slices(draft.fleet, need.gpus)
        sentences += _tally(removals, len(draft.fleet.roster.slots))
    if len(short) > MAX_GROUPS:
        sentences.append(f"It has {counted(len(short) - MAX_GROUPS, 'more group')} waiting.")
    if remains.request.demand.all_at_once:
        sentences.append("It is all_at_once, so none of it is placed until all of it fits.")
    return sentences, steps


def _shortfall(remains: Remains, order: GroupRequest, missing: int, is_counted: bool) -> list[str]:
    group, is_system = order.need.group, remains.request.demand.system
    opening = f'Group "{clipped(group.name)}" has no place'
    if is_system:
        return [f"{opening} for {counted(missing, 'instance')}."]
    if group.count > 1:
        at_least = "at least " if is_counted and missing < len(order.instances) else ""
        return [f"{opening} for {at_least}{missing:,} of its {group.count:,} instances."]
    return [f"{opening}."] if len(remains.needs) > 1 else []


def _details(removals: Sequence[Removal], nodes: int) -> Iterator[str]:
    """The nodes removed last came nearest. What is "the most" among others would mislead."""
    for last in removals[-1:]:
        if last.miss and (miss := last.miss(last.nodes)):
            nearest = last.nodes.bit_count()
            which = "node" if nearest == 1 else f"{nearest:,} nodes"
            scope = f" (on the {which} that came nearest)"
            yield f"{miss}{scope if nearest < nodes else ''}."
    for removal in reversed(removals[-MAX_NOTED_STEPS:]):
        if removal.notes:
            yield from removal.notes(removal.nodes)


def _tally(removals: Sequence[Removal], nodes: int) -> list[str]:
    parts = [f"{removal.nodes.bit_count():,} by {removal.rule}" for removal in removals]
    if len(parts) > MAX_STEPS:
        earlier = sum(removal.nodes.bit_count() for removal in removals[:-MAX_STEPS])
        parts[:-MAX_STEPS] = [f"{earlier:,} by earlier rules"]
    return [f"Ruled out, of {counted(nodes, 'node')}: {'; '.join(parts)}."] if parts else []

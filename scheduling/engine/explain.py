"""Why a job, or the rest of it, waits."""

from collections.abc import Iterator, Sequence

from scheduling.engine.attempt import Attempt, attempt
from scheduling.engine.filling import Order
from scheduling.engine.fleet import Fleet
from scheduling.engine.orders import orders_for
from scheduling.engine.planner import view_for
from scheduling.engine.reasons.funnel import funnel
from scheduling.engine.reasons.outlook import BUSY, Diagnosis, diagnose
from scheduling.engine.reasons.pins import about_attributes, about_pins
from scheduling.engine.reasons.quota import excess_of
from scheduling.engine.reasons.sieve import Removal
from scheduling.engine.reasons.wording import clipped, counted
from scheduling.engine.remains import Remains, remains_of
from scheduling.engine.types import Explanation, FunnelStep, Request, Reservation

NEVER_IN_QUOTA = "Can never fit in its quota."
NO_NODES = "Can never fit while there are no nodes: join an agent, or declare a fleet."

MAX_GROUPS = 3
MAX_STEPS = 12
MAX_DETAILED_STEPS = 2
MAX_LENGTH = 3000


def explain(
    fleet: Fleet, request: Request, reservation: Reservation | None = None
) -> Explanation | None:
    """None if `plan` would leave nothing waiting."""
    if reservation and reservation.job == request.job:
        reservation = None
    view, remains = view_for(fleet, request, reservation), remains_of(fleet, request)
    orders = orders_for(fleet, view, remains)
    # Without the quota, so that a job which lacks both quota and capacity is told of both.
    now = attempt(fleet, view, orders, remains.live)
    excess = excess_of(request, orders)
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


def _describe(
    evidence: Attempt, remains: Remains, reservation: Reservation | None
) -> tuple[list[str], list[FunnelStep]]:
    draft, short = evidence.draft, evidence.short
    sentences: list[str] = []
    steps: list[FunnelStep] = []
    for order, missing in short[:MAX_GROUPS]:
        need = order.need
        lasting, passing = funnel(draft, remains, need, reservation)
        removals = lasting + passing
        steps += [FunnelStep(need.group.name, r.rule, r.nodes.bit_count()) for r in removals]
        sentences += _shortfall(remains, order, missing)
        sentences += about_pins(draft.fleet, need.gpus)
        sentences += about_attributes(need.gpus)
        sentences += _details(passing or lasting)
        sentences += _tally(removals, len(draft.fleet.roster.slots))
    if len(short) > MAX_GROUPS:
        sentences.append(f"It has {counted(len(short) - MAX_GROUPS, 'more group')} waiting.")
    if remains.request.demand.all_at_once:
        sentences.append("It is all_at_once, so none of it is placed until all of it fits.")
    return sentences, steps


def _shortfall(remains: Remains, order: Order, missing: int) -> list[str]:
    group, is_system = order.need.group, remains.request.demand.system
    opening = f'Group "{clipped(group.name)}" has no place'
    if is_system:
        return [f"{opening} for {counted(missing, 'instance')}."]
    if group.count > 1:
        return [f"{opening} for {missing:,} of its {group.count:,} instances."]
    return [f"{opening}."] if len(remains.needs) > 1 else []


def _details(removals: Sequence[Removal]) -> Iterator[str]:
    """The nodes removed last are those that came nearest."""
    for removal in reversed(removals[-MAX_DETAILED_STEPS:]):
        if removal.details:
            yield from removal.details(removal.nodes)


def _tally(removals: Sequence[Removal], nodes: int) -> list[str]:
    parts = [f"{removal.nodes.bit_count():,} by {removal.rule}" for removal in removals]
    if len(parts) > MAX_STEPS:
        earlier = sum(removal.nodes.bit_count() for removal in removals[:-MAX_STEPS])
        parts[:-MAX_STEPS] = [f"{earlier:,} by earlier rules"]
    return [f"Ruled out, of {counted(nodes, 'node')}: {'; '.join(parts)}."] if parts else []

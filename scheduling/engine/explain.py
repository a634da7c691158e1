"""Why a job, or the rest of it, waits."""

from collections.abc import Iterator, Sequence

from scheduling.engine.attempt import attempt
from scheduling.engine.filling import Order
from scheduling.engine.fleet import Fleet
from scheduling.engine.orders import gpus_wanted, orders_for
from scheduling.engine.planner import view_for
from scheduling.engine.reasons.funnel import funnel
from scheduling.engine.reasons.outlook import BUSY, Diagnosis, diagnose
from scheduling.engine.reasons.pins import about_attributes, about_pins
from scheduling.engine.reasons.sieve import Removal
from scheduling.engine.reasons.wording import clipped, counted
from scheduling.engine.remains import Remains, remains_of
from scheduling.engine.types import Explanation, FunnelStep, Request, Reservation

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
    over_quota = _over_quota(request, orders)
    if not now.short:
        return over_quota
    if not fleet.roster.everyone:
        return Explanation("never", NO_NODES)
    explanation = _describe(diagnose(remains, now), remains, reservation)
    if over_quota is None:
        return explanation
    if over_quota.outlook == "never" and explanation.outlook == "capacity":
        return over_quota
    reason = f"{explanation.reason} {over_quota.reason.partition('. ')[2]}"
    return Explanation(explanation.outlook, reason, explanation.funnel)


def _over_quota(request: Request, orders: Sequence[Order]) -> Explanation | None:
    quota, wanted = request.quota, gpus_wanted(orders)
    if quota is None or wanted <= max(0, quota.limit - quota.held):
        return None
    at_once = wanted if request.demand.all_at_once else max(o.need.gpus.count for o in orders)
    team = f"Team {clipped(quota.team)} has a quota of {counted(quota.limit, 'GPU')}"
    if at_once > quota.limit:
        reason = f"Can never fit in its quota. {team}, and the job needs {at_once} at once."
        return Explanation("never", reason)
    reason = f"{BUSY} {team} and holds {quota.held}; the job needs {wanted} more."
    return Explanation("capacity", reason)


def _describe(
    diagnosis: Diagnosis, remains: Remains, reservation: Reservation | None
) -> Explanation:
    draft, short = diagnosis.evidence.draft, diagnosis.evidence.short
    sentences, steps = [diagnosis.headline], []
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
    return Explanation(diagnosis.outlook, clipped(" ".join(sentences), MAX_LENGTH), tuple(steps))


def _shortfall(remains: Remains, order: Order, missing: int) -> list[str]:
    group, is_system = order.need.group, remains.request.demand.system
    if len(remains.needs) == group.count == 1 and not is_system:
        return []
    which = counted(missing, "instance")
    if not is_system:
        which = f"{missing:,} of its {counted(group.count, 'instance')}"
    return [f'Group "{clipped(group.name)}" has no place for {which}.']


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

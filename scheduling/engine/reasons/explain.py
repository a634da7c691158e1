"""Puts together the explanation of why a job, or a part of it, waits."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from scheduling.engine.capacity import View
from scheduling.engine.draft import Draft
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import (
    PendingWork,
    gpus_wanted,
    group_requests_of,
    pending_work_of,
    placements_of,
    view_for,
)
from scheduling.engine.quotas import least_count
from scheduling.engine.reasons.backfill import moment, ways_in
from scheduling.engine.reasons.funnel import Removal, removals_of
from scheduling.engine.reasons.outlook import BUSY, NEVER, NEVER_WHOLE, Diagnosis, diagnose
from scheduling.engine.reasons.wording import (
    about_attributes,
    about_pins,
    about_slices,
    clipped,
    counted,
    gpu_figure,
    listed,
    node_named_by,
)
from scheduling.engine.search import Attempt, GroupRequest, attempt, count_places, is_large
from scheduling.engine.types import Explanation, FunnelStep, GpuCount, Quota, Request

NEVER_IN_QUOTA = "Can never fit in its quota."
NEVER_IN_BOOKING = "Can never fit on the GPUs of its booking."
BOOKING_OVER = "Can never start, because its booking has ended."
NO_NODES = "Can never fit while there are no nodes: join an agent, or declare a fleet."
ONLY_LINKED = "It takes only GPUs that NVLink joins."
NO_OFFERS = (
    "Waiting for the mirror {} to have a node for it. Check that the mirror may place, and that "
    "its Nomad has nodes with GPUs."
)

MAX_GROUPS = 3
MAX_STEPS = 12
MAX_NOTED_STEPS = 2
MAX_LENGTH = 3000


class _QuotaExcess(Struct, frozen=True):
    is_permanent: bool  # the job would exceed the quota even if the team held nothing
    sentence: str


def explain(fleet: Fleet, request: Request) -> Explanation | None:
    """Returns None if `plan` would leave nothing waiting."""
    view, pending = view_for(fleet, request), pending_work_of(fleet, request)
    group_requests = group_requests_of(fleet, view, pending)
    excess = _quota_excess(fleet, view, pending, group_requests)
    now = _shortage(fleet, view, pending, group_requests, must_wait=excess is not None)
    if group_requests and not fleet.bookings.admits(request):
        booking = fleet.bookings.get(request.booking or "")
        if booking is None or booking.ends <= request.now:
            return Explanation("never", BOOKING_OVER)
        if not now.short or diagnose(pending, now).outlook != "never":
            reason = f"Waiting for its booking, which starts at {moment(booking.starts)}."
            return Explanation("capacity", reason)
    if not now.short and excess is None:
        return None
    if request.via and not fleet.roster.nodes_for(request.via):
        return Explanation("capacity", NO_OFFERS.format(clipped(request.via)))
    if not fleet.roster.all_nodes:
        return Explanation("never", NO_NODES)
    diagnosis = diagnose(pending, now) if now.short else Diagnosis("capacity", BUSY, now)
    if excess and excess.is_permanent and diagnosis.outlook != "never":
        diagnosis = Diagnosis("never", NEVER_IN_QUOTA, diagnosis.evidence)
    sentences, steps = _describe(diagnosis.evidence, pending)
    headline = diagnosis.headline
    if headline in (NEVER, NEVER_WHOLE):
        elsewhere = NEVER_IN_BOOKING if request.booking else _about_other_nodes(fleet, request)
        headline = elsewhere or headline
    opening = [headline, excess.sentence] if excess else [headline]
    if now.short and diagnosis.outlook != "never":
        opening += ways_in(fleet, request)
    reason = clipped(" ".join(opening + sentences), MAX_LENGTH)
    return Explanation(diagnosis.outlook, reason, tuple(steps))


def _about_other_nodes(fleet: Fleet, request: Request) -> str:
    """The headline for a job that is tied to one node, and that other nodes could run."""
    rules = request.demand.constraints
    node = request.only_node or next(filter(None, map(node_named_by, rules)), "")
    if not node or request.demand.system:
        return ""
    demand = replace(request.demand, constraints=tuple(e for e in rules if not node_named_by(e)))
    pending = pending_work_of(fleet, replace(request, demand=demand, only_node=None))
    views = (view_for(fleet, request), "fits now on"), (fleet.idle(), "could wait for")
    for view, verb in views:
        trial = attempt(fleet, view, group_requests_of(fleet, view, pending), pending.live)
        if not trial.short:
            others = sorted({each.node for each in placements_of(trial.draft, pending)})
            return f"Can never fit on {clipped(node)}. It {verb} {listed(others)}."
    return ""


def _quota_excess(
    fleet: Fleet, view: View, pending: PendingWork, groups: Sequence[GroupRequest]
) -> _QuotaExcess | None:
    request, left = pending.request, pending.request.quota_left
    if left is None or not groups:
        return None
    wanted = gpus_wanted(fleet, groups)
    at_once = max(least_count(fleet.roster, each.need) for each in groups)
    if request.demand.all_at_once:
        at_once = wanted
    has_shares = any(each.need.gpus.share_mib for each in groups)
    if wanted <= left and has_shares and attempt(fleet, view, groups, pending.live, left).short:
        # The cards that have room may be small ones, of which a share is a larger part.
        free = attempt(fleet, view, groups, pending.live)
        wanted = sum(each.gpu_count for each in placements_of(free.draft, pending))
        is_over = wanted > left or not free.short
    else:
        is_over = wanted > left
    if not is_over:
        return None
    quotas = [
        (each, title)
        for each, title in ((request.quota, "Team "), (request.person_quota, ""))
        if each
    ]
    quota, title = min(quotas, key=lambda each: (at_once <= each[0].limit, each[0].left))
    return _excess_over(quota, title, wanted, at_once)


def _excess_over(quota: Quota, title: str, wanted: GpuCount, at_once: GpuCount) -> _QuotaExcess:
    has = f"{title}{clipped(quota.team)} has a quota of {counted(quota.limit, 'GPU')}"
    if at_once > quota.limit:
        return _QuotaExcess(True, f"{has}, and the job needs {gpu_figure(at_once)} at once.")
    sentence = f"{has} and holds {gpu_figure(quota.held)}; the job needs {gpu_figure(wanted)} more."
    if quota.claimed:
        sentence += (
            f" {counted(quota.claimed, 'GPU')} of the quota must be left for "
            f"{clipped(quota.claimant)}, which is ahead in the queue."
        )
    if quota.booked:
        sentence += (
            f" Its bookings need {gpu_figure(quota.booked)} of the quota before this job would "
            "end. A time limit that ends before they start would avoid that."
        )
    return _QuotaExcess(False, sentence)


def _shortage(
    fleet: Fleet,
    view: View,
    pending: PendingWork,
    group_requests: Sequence[GroupRequest],
    must_wait: bool,
) -> Attempt:
    """Tries the job without its quota, so that a lack of both quota and capacity is reported."""
    if is_large(group_requests):
        counted = count_places(Draft(fleet, view, pending.live), group_requests)
        if counted.short or must_wait:
            return counted
    return attempt(fleet, view, group_requests, pending.live)


def _describe(evidence: Attempt, pending: PendingWork) -> tuple[list[str], list[FunnelStep]]:
    draft, short = evidence.draft, evidence.short
    sentences: list[str] = []
    steps: list[FunnelStep] = []
    for group_request, missing in short[:MAX_GROUPS]:
        need = group_request.need
        lasting, temporary = removals_of(evidence, pending, need)
        removals = lasting + temporary
        steps += [FunnelStep(need.group.name, r.rule, r.nodes.bit_count()) for r in removals]
        sentences += _shortfall(
            pending, group_request, missing, is_counted=bool(evidence.upper_bounds)
        )
        sentences += [ONLY_LINKED] if need.gpus.nvlink else []
        sentences += about_pins(draft.fleet, need.gpus)
        sentences += about_attributes(need.gpus)
        sentences += _details(temporary or lasting, len(draft.fleet.roster.slots))
        sentences += [] if temporary else about_slices(draft.fleet, need.gpus)
        sentences += _tally(removals, len(draft.fleet.roster.slots))
    if len(short) > MAX_GROUPS:
        sentences.append(f"It has {counted(len(short) - MAX_GROUPS, 'more group')} waiting.")
    if pending.request.demand.all_at_once:
        sentences.append("It is all_at_once, so none of it is placed until all of it fits.")
    return sentences, steps


def _shortfall(
    pending: PendingWork, group_request: GroupRequest, missing: int, is_counted: bool
) -> list[str]:
    group, is_system = group_request.need.group, pending.request.demand.system
    opening = f'Group "{clipped(group.name)}" has no place'
    if is_system:
        return [f"{opening} for {counted(missing, 'instance')}."]
    if group.count > 1:
        at_least = "at least " if is_counted and missing < len(group_request.instances) else ""
        return [f"{opening} for {at_least}{missing:,} of its {group.count:,} instances."]
    return [f"{opening}."] if len(pending.needs) > 1 else []


def _details(removals: Sequence[Removal], nodes: int) -> Iterator[str]:
    """Describes the nearest miss among the nodes that were removed last, and adds any notes.

    Those nodes passed the most rules. A figure from nodes that failed earlier would mislead.
    """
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

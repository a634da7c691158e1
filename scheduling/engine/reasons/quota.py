"""Whether a team's quota holds a job back."""

from collections.abc import Sequence

from msgspec import Struct

from scheduling.engine.filling import Order
from scheduling.engine.orders import gpus_wanted
from scheduling.engine.reasons.wording import clipped, counted
from scheduling.engine.types import Request


class Excess(Struct, frozen=True):
    for_good: bool  # even if the team held nothing
    sentence: str


def excess_of(request: Request, orders: Sequence[Order]) -> Excess | None:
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

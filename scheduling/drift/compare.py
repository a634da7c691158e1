"""The verdict on one allocation."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime, timedelta

from gpuledger_agent.wire import Gpu
from scheduling.drift.types import Judgement, Reading, Verdict

REPORT = "report"
REPORT_LIFETIME = timedelta(hours=1)


def usable_gpus(listed: Sequence[Gpu]) -> frozenset[str]:
    """A card that is listed with slices under it is there only as their parent."""
    return frozenset(gpu.uuid for gpu in listed) - {gpu.parent for gpu in listed}


def judge(
    allocated: Mapping[str, Collection[str]],
    readings: Sequence[Reading],
    *,
    parents: Mapping[str, str],
    now: datetime,
) -> Judgement:
    """Compares task by task. `readings` are oldest first; `parents` maps slices to their cards."""
    missing: set[str] = set()
    unexpected: set[str] = set()
    expiries: list[datetime | None] = []
    holds_any = any(allocated.values())
    for task, given in allocated.items():
        # A sidecar with no GPU need not be seen, and only its own readings speak of it.
        is_sidecar = holds_any and not given
        own = _since_last_readable([each for each in readings if each.task == task])
        latest = _since_last_readable([each for each in readings if each.task in ("", task)])
        # A reading of the whole cannot show that one task's container was put right.
        for reading in own if is_sidecar else own + latest:
            unexpected |= reading.seen - _allowed(allocated, reading.task, parents)
            if not reading.error:
                missing |= set(given) - reading.seen
        if not is_sidecar:
            is_clear = bool(latest) and not latest[-1].error
            expiries.append(latest[-1].taken_at + REPORT_LIFETIME if is_clear else None)
    if missing or unexpected:
        return Judgement(Verdict.DRIFT, REPORT, tuple(sorted(missing)), tuple(sorted(unexpected)))
    fresh = [expiry for expiry in expiries if expiry and expiry > now]
    if fresh and len(fresh) == len(expiries):
        return Judgement(Verdict.VERIFIED, REPORT, verified_until=min(fresh))
    return Judgement(Verdict.UNVERIFIED)


def _since_last_readable(readings: list[Reading]) -> list[Reading]:
    """An error clears no drift, so the last good reading counts beside those after it."""
    start = max((at for at, each in enumerate(readings) if not each.error), default=0)
    return readings[start:]


def _allowed(
    allocated: Mapping[str, Collection[str]], task: str, parents: Mapping[str, str]
) -> set[str]:
    given = {uuid for name, uuids in allocated.items() if task in ("", name) for uuid in uuids}
    return given | {parents[uuid] for uuid in given if uuid in parents}

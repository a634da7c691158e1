"""Each UUID's history, from the difference between its stored row and its new one."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from audit import trail
from inventory.events import GpuEvent
from inventory.models import Gpu

_Values = Mapping[str, object]
_ASPECTS = {
    "driver_version": "driver",
    "cuda_version": "driver",
    "vbios": "vbios",
    "mig_enabled": "mig",
    "fault": "fault",
}


def note_new(rows: Sequence[Gpu], actor: str) -> None:
    """Takes the rows of one node."""
    if rows:
        models = ", ".join(dict.fromkeys(row.model for row in rows))
        _record(GpuEvent.FIRST_SEEN, f"{len(rows)} new on {rows[0].node_id}: {models}", rows, actor)


def note_change(old: Gpu, new: Gpu, actor: str) -> bool:
    before, after = trail.differences(_whereabouts(old), _whereabouts(new))
    by_aspect: dict[str, list[str]] = defaultdict(list)
    others = "moved" if "node" in after else "back" if "present" in after else ""
    for name in after:
        by_aspect[_ASPECTS.get(name, others)].append(name)
    for aspect, names in by_aspect.items():
        kind, what = _describe(aspect, old, new, names)
        sides = ({name: side[name] for name in names} for side in (before, after))
        _record(kind, f"{new} {what}", [new], actor, *sides)
    return bool(after)


def note_gone(gpu: Gpu, *, card_is_there: bool, actor: str) -> None:
    if card_is_there:
        _record(GpuEvent.RETIRED, f"{gpu} is no longer a slice of {gpu.parent}", [gpu], actor)
    else:
        _record(GpuEvent.MISSING, f"{gpu} is no longer on {gpu.node_id}", [gpu], actor)


def note_resliced(card: Gpu, before: Iterable[str], after: Iterable[str], actor: str) -> None:
    was, now = sorted(before), sorted(after)
    if was != now:
        summary = f"{card} has other MIG slices: {len(now)}, where it had {len(was)}"
        _record(GpuEvent.MIG_CHANGED, summary, [card], actor, {"slices": was}, {"slices": now})


def note_replaced(old: Gpu, new: Gpu, actor: str) -> None:
    summary = f"{new} replaced {old} at {new.pci_bus_id} on {new.node_id}"
    sides = ({"uuid": each.uuid, "serial": each.serial} for each in (old, new))
    _record(GpuEvent.REPLACED, summary, [old, new], actor, *sides)


def _describe(aspect: str, old: Gpu, new: Gpu, names: Sequence[str]) -> tuple[GpuEvent, str]:
    match aspect:
        case "moved":
            return GpuEvent.MOVED, f"moved from {old.node_id} to {new.node_id}"
        case "back":
            return GpuEvent.BACK, f"is back on {new.node_id}"
        case "driver":
            return (
                GpuEvent.DRIVER_CHANGED,
                f"has driver {_change(old.driver_version, new.driver_version)}",
            )
        case "vbios":
            return GpuEvent.VBIOS_CHANGED, f"has VBIOS {_change(old.vbios, new.vbios)}"
        case "mig":
            return GpuEvent.MIG_CHANGED, f"has MIG {'on' if new.mig_enabled else 'off'}"
        case "fault" if new.fault:
            return GpuEvent.FAULTED, f"is out of service. {new.fault}"
        case "fault":
            return GpuEvent.RECOVERED, "is healthy again"
    return GpuEvent.CHANGED, f"changed: {', '.join(names)}"


def _change(old: str | None, new: str | None) -> str:
    return f"{new or 'unknown'}, where it had {old or 'unknown'}"


def _whereabouts(gpu: Gpu) -> dict[str, object]:
    measured = {name: getattr(gpu, name) for name in Gpu.MEASURED}
    return {"node": gpu.node_id, "present": gpu.present, **measured}


def _record(
    kind: GpuEvent,
    summary: str,
    gpus: Sequence[Gpu],
    actor: str,
    before: _Values | None = None,
    after: _Values | None = None,
) -> None:
    trail.record(
        kind,
        summary,
        actor=actor,
        node=gpus[0].node_id,
        gpus=[gpu.uuid for gpu in gpus],
        before=before,
        after=after,
    )

"""Asked, allocated and seen, lined up for reading side by side."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from scheduling.asked import Asked, asked_by
from scheduling.models import Allocation, Evidence, Finding
from scheduling.selectors import Holder, holders_of


class Entry(NamedTuple):
    uuid: str
    mark: str = ""  # missing or unexpected
    holder: Holder | None = None  # of an unexpected GPU


class Listing(NamedTuple):
    """The GPUs of one task or, with no task, of the whole allocation."""

    task: str
    entries: list[Entry]
    evidence: Evidence | None = None


class Comparison(NamedTuple):
    allocation: Allocation
    asked: list[tuple[Asked, list[str]]]  # each device block, and the UUIDs that it names
    allocated: list[Listing]
    seen: list[Listing]


def compare(pairs: Sequence[tuple[Allocation, Finding | None]]) -> list[Comparison]:
    """Each allocation comes with its mismatch, if it has one."""
    evidence: dict[str, list[Evidence]] = defaultdict(list)
    for each in Evidence.objects.filter(allocation__in=[pair[0] for pair in pairs]).order_by("pk"):
        evidence[each.allocation_id].append(each)
    still_open = [finding for _, finding in pairs if finding and not finding.closed_at]
    holders = holders_of(uuid for finding in still_open for uuid in finding.unexpected)
    return [
        _comparison(allocation, finding, evidence[allocation.id], holders)
        for allocation, finding in pairs
    ]


def _comparison(
    allocation: Allocation,
    finding: Finding | None,
    evidence: Sequence[Evidence],
    holders: dict[str, Holder],
) -> Comparison:
    missing, unexpected = (finding.missing, finding.unexpected) if finding else ([], [])
    by_task, uuids = allocation.gpus_by_task, allocation.placement.uuids

    def seen(task: str, listed: Collection[str], source: Evidence | None) -> Listing:
        strays = set(unexpected) - set(by_task.get(task, ()))
        return Listing(task, _marked(listed, strays, "unexpected", holders), source)

    if finding and finding.closed_at and finding.closed_at != allocation.ended_at:
        # A clean report has replaced the evidence, but the finding keeps the difference.
        listings = [seen("", set(uuids) - set(missing) | set(unexpected), None)]
    else:
        listings = [seen(each.task, each.seen, each) for each in evidence]
    allocated = [
        Listing(task, _marked(given, missing, "missing", {})) for task, given in by_task.items()
    ]
    order = [entry.uuid for listing in allocated for entry in listing.entries]
    return Comparison(allocation, _asked(allocation, order), allocated, listings)


def _marked(
    uuids: Iterable[str], differing: Collection[str], mark: str, holders: dict[str, Holder]
) -> list[Entry]:
    """Those that agree come first, so that they line up across the columns."""
    return [
        Entry(uuid, mark, holders.get(uuid)) if uuid in differing else Entry(uuid)
        for uuid in sorted(uuids, key=lambda uuid: (uuid in differing, uuid))
    ]


def _asked(allocation: Allocation, order: Sequence[str]) -> list[tuple[Asked, list[str]]]:
    rank = {uuid: position for position, uuid in enumerate(order)}
    return [
        (block, sorted(block.uuids or (), key=lambda uuid: rank.get(uuid, len(rank))))
        for group in allocation.job.spec.demand.groups
        if group.name == allocation.placement.group
        for block in asked_by(group)
    ]

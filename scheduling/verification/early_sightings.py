"""Keeps the sightings of containers that come before a mirror has their allocations.

An agent tells of a container within a second of its start, and it may be gone by the next sync.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import msgspec
from django.db.models import Exists, OuterRef

from audit import trail
from gpuledger_common import bulk
from inventory.polling import news, schedule
from inventory.polling.news import Sighted
from scheduling.models import Allocation, EarlySighting
from scheduling.verification.rules.readings import binding

MAX_KEPT = 500  # for one node


@trail.requires_write
def keep(node: str, early: Sequence[Sighted]) -> None:
    """If there are too many, the oldest are dropped and count as missed."""
    if not early:
        return
    EarlySighting.objects.bulk_create(
        EarlySighting(
            node_id=node,
            binding=binding(sighting.workload.scheduler, sighting.workload.scheduler_id),
            at=at,
            sighting_json=msgspec.json.encode(sighting).decode(),
        )
        for sighting, at in early
    )
    kept = EarlySighting.objects.filter(node=node).order_by("-pk")
    if newest_dropped := kept[MAX_KEPT:].first():
        count, _ = kept.filter(pk__lte=newest_dropped.pk).delete()
        news.note_missed(node, count)


@trail.requires_write
def poll_for_matched(nodes: Collection[str]) -> None:
    """The mirror calls this. The sightings are judged at the poll, beside what runs by then."""
    schedule.poll_soon({each.node_id for each in _matched(nodes)})


@trail.requires_write
def take_matched(nodes: Collection[str]) -> dict[str, list[Sighted]]:
    """Removes the sightings whose allocations are known by now, and returns them by node."""
    matched: dict[str, list[Sighted]] = defaultdict(list)
    for each in _matched(nodes):
        matched[each.node_id].append(Sighted(each.sighting, each.at))
        each.delete()
    return matched


def _matched(nodes: Collection[str]) -> list[EarlySighting]:
    its = Allocation.objects.exclude(binding="").filter(
        node=OuterRef("node"), binding=OuterRef("binding")
    )
    rows = EarlySighting.objects.filter(Exists(its)).order_by("pk")
    return list(bulk.filter_in(rows, "node", nodes))

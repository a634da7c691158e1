"""Bringing the ledger's allocations in line with Nomad's."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from audit import trail
from gpuledger.integrations.nomad import reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.models import Mirror
from gpuledger.integrations.nomad.services.leases import Lease
from gpuledger.integrations.nomad.services.recording import News, linked_rows, record
from gpuledger_agent.observation import NOMAD
from gpuledger_common import bulk
from inventory.models import Node
from scheduling.external import allocations as external_allocations
from scheduling.models import Allocation
from scheduling.verification.rules.readings import binding

NODES_PER_WRITE = 50
RETRY_AFTER = timedelta(seconds=30)
PREFIX = binding(NOMAD, "")
Listing = reading.Listing[replies.Allocation]


def _live(mirror: Mirror) -> QuerySet[Allocation]:
    return Allocation.objects.filter(ended_at=None, job__scheduler=NOMAD, node__mirror=mirror.name)


def namespaces_that_vanished(mirror: Mirror, listing: Listing) -> set[str]:
    """Those of live allocations that are not listed: Nomad has forgotten them, or hides them."""
    rows = (
        _live(mirror).filter(job__submitter=mirror.actor).values_list("binding", "job__namespace")
    )
    return {namespace for key, namespace in rows if key.removeprefix(PREFIX) not in listing.items}


def sync_allocations(lease: Lease, client: Client, listing: Listing, index: int) -> list[str]:
    """`index` is from before the list was read. Returns the warnings."""
    mirror = lease.mirror
    homes = dict(linked_rows(mirror).values_list("nomad_id", "node"))
    outdated, recorded = _compare(mirror, listing, homes)
    new = _new_by_node(mirror, listing, homes, recorded, index)
    nomad_ids = defaultdict(list)
    for nomad_id, name in homes.items():
        nomad_ids[name].append(nomad_id)
    warnings = [f"The allocation {id} cannot be read: {why}" for id, why in listing.odd.items()]
    for names in bulk.chunks(sorted({*outdated, *new}), NODES_PER_WRITE):
        starting = [each for name in names for each in new.get(name, ())]
        involved = [*starting, *(each for name in names for each in outdated.get(name, ()))]
        specs = reading.jobs_of(client, starting)
        news = News(listing, starting, specs, reading.exit_codes(client, involved))
        with lease.writing():
            record(mirror, [id for name in names for id in nomad_ids[name]], news)
        for each in (each for each in starting if each.id not in specs):
            warnings.append(f"Nomad did not give the job of the allocation {each.id}.")
            mirror.reread_at = min(mirror.reread_at, timezone.now() + RETRY_AFTER)
    mirror.listed_index = index
    return warnings


def _compare(
    mirror: Mirror, listing: Listing, homes: Mapping[str, str]
) -> tuple[dict[str, list[replies.Allocation]], set[str]]:
    """The nodes where a live allocation has changed, and the ids of those that are in place."""
    outdated: dict[str, list[replies.Allocation]] = {}
    recorded = set()
    rows = _live(mirror).values_list("binding", "node", "job__submitter", "stopping_since")
    for key, node, submitter, stopping_since in rows:
        theirs = listing.items.get(id := key.removeprefix(PREFIX))
        if theirs and homes.get(theirs.node_id) == node and submitter == mirror.actor:
            recorded.add(id)
            if theirs.has_ended or (theirs.is_stopping and not stopping_since):
                outdated.setdefault(node, []).append(theirs)
        else:
            outdated.setdefault(node, [])
    return outdated, recorded


def _new_by_node(
    mirror: Mirror, listing: Listing, homes: Mapping[str, str], recorded: set[str], index: int
) -> dict[str, list[replies.Allocation]]:
    # A newer one waits for the next sync: its GPU may be listed with one that ended meanwhile.
    unrecorded = [
        each
        for each in listing.items.values()
        if each.id not in recorded and each.node_id in homes and each.create_index <= index
    ]
    new = defaultdict(list)
    brief = _began_and_ended(
        unrecorded, index if mirror.listed_index is None else mirror.listed_index
    )
    for each in sorted(unrecorded, key=lambda each: each.create_index):
        if not each.has_ended or each.id in brief:
            new[homes[each.node_id]].append(each)
    return new


def _began_and_ended(allocations: Iterable[replies.Allocation], since: int) -> set[str]:
    """Between two syncs. They are on record too, but what ended before the first sync is not."""
    ids = {each.id for each in allocations if each.has_ended and each.create_index > since}
    bindings = Allocation.objects.exclude(binding="").values_list("binding", flat=True)
    known = bulk.among(bindings, "binding", [PREFIX + id for id in ids])
    return ids - {key.removeprefix(PREFIX) for key in known}


def end_on(mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
    live = external_allocations.live(NOMAD, [node.name for node in nodes])
    external_allocations.end(list(live.values()), actor=mirror.actor, reason=why)


def move(*, old: str, new: str) -> None:
    ours, agents = external_allocations.live(NOMAD, [old]), external_allocations.live(NOMAD, [new])
    doubles = [agents[new, id] for _, id in ours if (new, id) in agents]
    external_allocations.end(doubles, actor=trail.SYSTEM, reason="It goes on as the mirror has it.")
    external_allocations.move(list(ours.values()), new)

"""Bringing the ledger's allocations in line with Nomad's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from django.db.models import QuerySet

from audit import trail
from gpuledger.integrations.nomad import constraints, reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.models import Mirror, MirroredNode
from gpuledger.integrations.nomad.sync_lease import Lease
from gpuledger_agent.observation import NOMAD
from gpuledger_agent.wire import Gpu as Card
from gpuledger_common import bulk, ledger_time
from inventory.models import Gpu, Node
from inventory.signals import nodes_changed
from scheduling.engine.types import Placement
from scheduling.external import allocations as external_allocations
from scheduling.external.team_rules import team_for
from scheduling.models import Allocation
from scheduling.spec.types import JobSpec
from scheduling.verification import review
from scheduling.verification.rules.readings import binding

INSTANCE = re.compile(r"\[([0-9]{1,9})\]\Z")


class _Fetched(NamedTuple):
    listing: reading.Listing[replies.Allocation]
    starting: Sequence[replies.Allocation]
    specs: Mapping[str, JobSpec]  # by Nomad's id of the allocation, as are the codes
    exit_codes: Mapping[str, int]


def _linked_rows(mirror: Mirror) -> QuerySet[MirroredNode]:
    return mirror.nodes.filter(node__mirror=mirror.name).exclude(node__state=Node.State.RETIRED)


def record(mirror: Mirror, nomad_ids: Sequence[str], fetched: _Fetched) -> None:
    # Read again under the lock: an agent may have taken over a node since.
    rows = {
        row.nomad_id: row for row in bulk.filter_in(_linked_rows(mirror), "nomad_id", nomad_ids)
    }
    names = sorted({str(row.node_id) for row in rows.values()})
    current, over = {}, {}
    for (node, id), each in external_allocations.live(NOMAD, names).items():
        theirs = fetched.listing.items.get(id)
        row = rows.get(theirs.node_id) if theirs and not theirs.has_ended else None
        # The agent's record of it stands until the mirror has read its job.
        is_replaced = each.job.submitter != mirror.actor and id in fetched.specs
        if row and row.node_id == node and not is_replaced:
            current[id] = each
        elif theirs or not fetched.listing.may_have(id):
            over[id] = each
    new = [e for e in fetched.starting if e.id in fetched.specs and e.node_id in rows]
    assigned = _assignments(mirror, [e for e in new if e.id not in current], rows, fetched.specs)
    brief = [each for each in assigned if fetched.listing.items[each.id].has_ended]
    # These start before the others end, so that a job whose allocation is replaced goes on.
    lasting = [each for each in assigned if not fetched.listing.items[each.id].has_ended]
    started = _start(mirror, lasting)
    _end(mirror, over, fetched)
    stopping = [e for id, e in (current | started).items() if fetched.listing.items[id].is_stopping]
    external_allocations.note_stopping(stopping, actor=mirror.actor)
    _record_already_ended(mirror, brief, fetched)
    nodes_changed.send(Node, names=names)
    review.review_nodes(names)


def _start(
    mirror: Mirror, assigned: Sequence[external_allocations.ExternalAllocation]
) -> dict[str, Allocation]:
    started = external_allocations.start(assigned, actor=mirror.actor)
    return {each.id: row for each, row in zip(assigned, started, strict=True)}


def _end(mirror: Mirror, allocations: Mapping[str, Allocation], fetched: _Fetched) -> None:
    by_reason = defaultdict(list)
    for id, each in allocations.items():
        theirs = fetched.listing.items.get(id)
        if theirs and theirs.is_stopping and theirs.client_status == "complete":
            each.ending = Allocation.Ending.STOPPED
        by_reason[_why_over(theirs)].append(each)
    codes = {
        e.id: fetched.exit_codes[id] for id, e in allocations.items() if id in fetched.exit_codes
    }
    for reason, some in by_reason.items():
        external_allocations.end(some, actor=mirror.actor, exit_codes=codes, reason=reason)


def _why_over(theirs: replies.Allocation | None) -> str:
    if not theirs:
        return "Nomad no longer lists it."
    if theirs.has_ended:
        return f"Its status in Nomad is {theirs.client_status}."
    return "It goes on as another allocation, as the mirror has it."


def _record_already_ended(
    mirror: Mirror, brief: Sequence[external_allocations.ExternalAllocation], fetched: _Fetched
) -> None:
    """They were over before we heard of them. A wrong GPU still leaves a finding, closed."""
    started = _start(mirror, brief)
    wrong = [each for each in started.values() if each.violations]
    if wrong:
        # Whoever has their GPUs now was not given them twice.
        external_allocations.note_stopping(list(started.values()), actor=mirror.actor)
        review.review_nodes({each.node_id for each in wrong})
    for each in started.values():
        each.ending = ""
    _end(mirror, started, fetched)
    external_allocations.end_as_claimed(
        [(started[each.id], each.claim) for each in brief if each.claim]
    )


def _assignments(
    mirror: Mirror,
    allocations: Sequence[replies.Allocation],
    rows: Mapping[str, MirroredNode],
    specs: Mapping[str, JobSpec],
) -> list[external_allocations.ExternalAllocation]:
    # Nomad gives a whole group the memory of one card. An agent measures each.
    polled = Gpu.objects.filter(present=True, node__source=Node.Source.AGENT)
    names = {rows[each.node_id].node_id for each in allocations}
    memory = dict(bulk.filter_in(polled.values_list("uuid", "memory_mib"), "node", names))
    assigned = []
    for each in allocations:
        row, spec = rows[each.node_id], specs[each.id]
        instance = INSTANCE.search(each.name[-12:])
        gpus = constraints.allocated_gpus(each)
        placement = Placement(
            each.task_group, int(instance[1] if instance else 0), str(row.node_id), gpus
        )
        violations = constraints.violations(spec, each, _as_placed(row, each, memory))
        job = _job(mirror, each, spec)
        assigned.append(
            external_allocations.ExternalAllocation(
                job, each.id, placement, trail.now(), False, violations, _claim(mirror, each)
            )
        )
    return assigned


def _claim(mirror: Mirror, allocation: replies.Allocation) -> external_allocations.Claim:
    """Nomad holds the GPUs from when it creates the allocation. An ended one seldom changes."""
    is_new = mirror.listed_index is not None and allocation.create_index > mirror.listed_index
    return external_allocations.Claim(
        allocation.create_time / 1e9,
        allocation.modify_time / 1e9 if allocation.has_ended else None,
        not_before=mirror.synced_at if is_new else None,
    )


def _job(
    mirror: Mirror, allocation: replies.Allocation, spec: JobSpec
) -> external_allocations.ExternalJob:
    """Versions of a Nomad job that ask for the same are one job here."""
    name, namespace = allocation.job_id, allocation.namespace
    team = team_for(NOMAD, namespace=namespace)
    return external_allocations.ExternalJob(
        NOMAD, f"{mirror}/{spec.digest}", name, namespace, team, spec=spec
    )


def _as_placed(
    row: MirroredNode, allocation: replies.Allocation, memory: Mapping[str, int | None]
) -> dict[str, Card]:
    """Less the attributes that may have been different when Nomad made its choice."""
    cards = {}
    for gpu in row.description.fingerprint.gpus:
        is_as_it_was = row.modify_index <= allocation.create_index
        known = gpu if is_as_it_was else Card(gpu.uuid, gpu.model)
        cards[gpu.uuid] = replace(known, memory_mib=memory.get(gpu.uuid) or gpu.memory_mib)
    return cards


NODES_PER_WRITE = 50
RETRY_AFTER = timedelta(seconds=30)
PREFIX = binding(NOMAD, "")
Listing = reading.Listing[replies.Allocation]


def _live(mirror: Mirror) -> QuerySet[Allocation]:
    return Allocation.objects.run_by(NOMAD).filter(ended_at=None, node__mirror=mirror.name)


def namespaces_that_vanished(mirror: Mirror, listing: Listing) -> set[str]:
    """Those of live allocations that are not listed: Nomad has forgotten them, or hides them."""
    rows = (
        _live(mirror).filter(job__submitter=mirror.actor).values_list("binding", "job__namespace")
    )
    return {namespace for key, namespace in rows if key.removeprefix(PREFIX) not in listing.items}


def sync_allocations(lease: Lease, client: Client, listing: Listing, index: int) -> list[str]:
    """`index` is from before the list was read. Returns the warnings."""
    mirror = lease.mirror
    homes = dict(_linked_rows(mirror).values_list("nomad_id", "node"))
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
        fetched = _Fetched(listing, starting, specs, reading.exit_codes(client, involved))
        with lease.write_transaction():
            record(mirror, [id for name in names for id in nomad_ids[name]], fetched)
        for each in (each for each in starting if each.id not in specs):
            warnings.append(f"Nomad did not give the job of the allocation {each.id}.")
            mirror.reread_at = min(mirror.reread_at, ledger_time.now() + RETRY_AFTER)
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
    known = bulk.filter_in(bindings, "binding", [PREFIX + id for id in ids])
    return ids - {key.removeprefix(PREFIX) for key in known}


def end_on(mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
    live = external_allocations.live(NOMAD, [node.name for node in nodes])
    external_allocations.end(list(live.values()), actor=mirror.actor, reason=why)


def move(*, old: str, new: str) -> None:
    ours, agents = external_allocations.live(NOMAD, [old]), external_allocations.live(NOMAD, [new])
    doubles = [agents[new, id] for _, id in ours if (new, id) in agents]
    external_allocations.end(doubles, actor=trail.SYSTEM, reason="It goes on as the mirror has it.")
    external_allocations.move(list(ours.values()), new)

"""Bringing the ledger's allocations in line with Nomad's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import NamedTuple

from django.db.models import QuerySet

from audit import trail
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger.integrations.nomad import constraints, reading, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.handover import offers
from gpuledger_agent.observation import NOMAD
from gpuledger_agent.wire import Gpu as Card
from gpuledger_common import bulk, ledger_time
from inventory.models import Gpu, Node
from inventory.signals import nodes_changed
from scheduling.engine.types import Placement
from scheduling.external import allocations as external_allocations
from scheduling.external.team_rules import team_for
from scheduling.handover import instances
from scheduling.models import Allocation
from scheduling.spec.types import JobSpec
from scheduling.verification import early_sightings, review
from scheduling.verification.rules.readings import binding

NODES_PER_WRITE = 50
RETRY_AFTER = timedelta(seconds=30)
INSTANCE = re.compile(r"\[([0-9]{1,9})\]\Z")
PREFIX = binding(NOMAD, "")
Listing = reading.Listing[replies.Allocation]


class _Fetched(NamedTuple):
    """What was read from Nomad before the write transaction began."""

    listing: Listing
    starting: Sequence[replies.Allocation]
    specs: Mapping[str, JobSpec]  # this and `exit_codes` are by Nomad's allocation id
    exit_codes: Mapping[str, int]


def sync_allocations(lease: Lease, client: Client, listing: Listing, index: int) -> list[str]:
    """Returns the warnings. `index` is the Raft index up to which the listing is complete."""
    mirror = lease.mirror
    homes = dict(_linked_rows(mirror).values_list("remote_id", "node"))
    outdated, recorded = _compare(mirror, listing, homes)
    new = _new_by_node(mirror, listing, homes, recorded, index)
    remote_ids = defaultdict(list)
    for remote_id, name in homes.items():
        remote_ids[name].append(remote_id)
    warnings = [f"The allocation {id} cannot be read: {why}" for id, why in listing.odd.items()]
    for names in bulk.chunks(sorted({*outdated, *new}), NODES_PER_WRITE):
        starting = [each for name in names for each in new.get(name, ())]
        involved = [*starting, *(each for name in names for each in outdated.get(name, ()))]
        specs = reading.jobs_of(client, starting)
        fetched = _Fetched(listing, starting, specs, reading.exit_codes(client, involved))
        with lease.write_transaction():
            _record(mirror, [id for name in names for id in remote_ids[name]], fetched)
        for each in (each for each in starting if each.id not in specs):
            warnings.append(f"Nomad did not give the job of the allocation {each.id}.")
            mirror.reread_at = min(mirror.reread_at, ledger_time.now() + RETRY_AFTER)
    mirror.listed_index = index
    return warnings


def namespaces_that_vanished(mirror: Mirror, listing: Listing) -> set[str]:
    """The namespaces of live allocations that Nomad no longer lists, and may be hiding."""
    rows = (
        _live(mirror).filter(job__submitter=mirror.actor).values_list("binding", "job__namespace")
    )
    return {namespace for key, namespace in rows if key.removeprefix(PREFIX) not in listing.items}


def end_on(mirror: Mirror, nodes: Sequence[Node], *, why: str) -> None:
    live = external_allocations.live(NOMAD, [node.name for node in nodes])
    external_allocations.end(list(live.values()), actor=mirror.actor, reason=why)


def move(*, old: str, new: str) -> None:
    moving = [*external_allocations.live(NOMAD, [old]).values(), *instances.live_on(old)]
    known, agents = {each.binding for each in moving}, external_allocations.live(NOMAD, [new])
    doubles = [each for each in agents.values() if each.binding in known]
    external_allocations.end(doubles, actor=trail.SYSTEM, reason="It goes on as the mirror has it.")
    external_allocations.move(moving, new)
    offers.move(old=old, new=new)


def _live(mirror: Mirror) -> QuerySet[Allocation]:
    return Allocation.objects.placed_by(NOMAD).filter(ended_at=None, node__mirror=mirror.name)


def _linked_rows(mirror: Mirror) -> QuerySet[MirroredNode]:
    return mirror.nodes.filter(node__mirror=mirror.name).exclude(node__state=Node.State.RETIRED)


def _compare(
    mirror: Mirror, listing: Listing, homes: Mapping[str, str]
) -> tuple[dict[str, list[replies.Allocation]], set[str]]:
    """Returns the changed allocations by node, and the ids of those that are already recorded."""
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
    # An allocation newer than `index` waits for the next sync, because the listing may still show
    # its GPU held by an allocation that has since ended.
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
    """The ids of unrecorded allocations that began and ended between two syncs.

    These are recorded too, but allocations that ended before the first sync are not.
    """
    ids = {each.id for each in allocations if each.has_ended and each.create_index > since}
    bindings = Allocation.objects.exclude(binding="").values_list("binding", flat=True)
    known = bulk.filter_in(bindings, "binding", [PREFIX + id for id in ids])
    return ids - {key.removeprefix(PREFIX) for key in known}


def _record(mirror: Mirror, remote_ids: Sequence[str], fetched: _Fetched) -> None:
    # Read again under the lock: an agent may have taken over a node since.
    rows = {
        row.remote_id: row for row in bulk.filter_in(_linked_rows(mirror), "remote_id", remote_ids)
    }
    names = sorted({str(row.node_id) for row in rows.values()})
    current, over = {}, {}
    for (node, id), each in external_allocations.live(NOMAD, names).items():
        theirs = fetched.listing.items.get(id)
        row = rows.get(theirs.node_id) if theirs and not theirs.has_ended else None
        # An allocation that an agent recorded stays until the mirror has read its job.
        is_replaced = each.job.submitter != mirror.actor and id in fetched.specs
        if row and row.node_id == node and not is_replaced:
            current[id] = each
        elif theirs or not fetched.listing.may_have(id):
            over[id] = each
    new = [e for e in fetched.starting if e.id in fetched.specs and e.node_id in rows]
    assigned = _assignments(mirror, [e for e in new if e.id not in current], rows, fetched.specs)
    brief = [each for each in assigned if fetched.listing.items[each.id].has_ended]
    # Start new allocations before ending old ones, so that a job does not end when Nomad replaces
    # its allocation.
    lasting = [each for each in assigned if not fetched.listing.items[each.id].has_ended]
    started = _start(mirror, lasting)
    _end(mirror, over, fetched)
    stopping = [e for id, e in (current | started).items() if fetched.listing.items[id].is_stopping]
    external_allocations.note_stopping(stopping, actor=mirror.actor)
    _record_already_ended(mirror, brief, fetched)
    nodes_changed.send(Node, names=names)
    review.review_nodes(names)
    early_sightings.poll_for_matched(names)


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
    """Starts and ends allocations that are already over. A wrong GPU leaves a closed finding."""
    started = _start(mirror, brief)
    wrong = [each for each in started.values() if each.violations]
    if wrong:
        # Mark them stopping, so that the GPUs' current holders do not count as second holders.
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
    """Nomad holds GPUs from an allocation's creation. Its last change stands in for its end."""
    is_new = mirror.listed_index is not None and allocation.create_index > mirror.listed_index
    return external_allocations.Claim(
        allocation.create_time / 1e9,
        allocation.modify_time / 1e9 if allocation.has_ended else None,
        not_before=mirror.synced_at if is_new else None,
    )


def _job(
    mirror: Mirror, allocation: replies.Allocation, spec: JobSpec
) -> external_allocations.ExternalJob:
    """Versions of a Nomad job that make the same request are one job in the ledger."""
    name, namespace = allocation.job_id, allocation.namespace
    team = team_for(NOMAD, namespace=namespace)
    return external_allocations.ExternalJob(
        NOMAD, f"{mirror}/{spec.digest}", name, namespace, team, spec=spec
    )


def _as_placed(
    row: MirroredNode, allocation: replies.Allocation, memory: Mapping[str, int | None]
) -> dict[str, Card]:
    """The node's GPUs, without the attributes that may have changed since Nomad chose them."""
    cards = {}
    for gpu in row.description.fingerprint.gpus:
        is_as_it_was = row.modify_index <= allocation.create_index
        known = gpu if is_as_it_was else Card(gpu.uuid, gpu.model)
        cards[gpu.uuid] = replace(known, memory_mib=memory.get(gpu.uuid) or gpu.memory_mib)
    return cards

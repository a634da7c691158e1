"""What Nomad's nodes have for the jobs that are handed over."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import msgspec

from audit import trail
from audit.kinds import Touches
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.nomad import replies
from gpuledger.integrations.nomad.descriptions import canonical
from gpuledger_common import bulk
from scheduling.models import Offer
from scheduling.models.handover import OfferedNode
from scheduling.spec.rules.evaluation import NOMAD_ID, NOMAD_NAME

GIVEN_AWAY = "given to another job by Nomad"
GroupKey = tuple[str, str, str]  # a namespace, a job's ID and a group's name, in Nomad


def key_of(allocation: replies.Allocation) -> GroupKey:
    return allocation.namespace, allocation.job_id, allocation.task_group


def uuids_of(allocation: replies.Allocation) -> set[str]:
    blocks = (block for task in allocation.gpus.values() for block in task)
    return {canonical(id) for block in blocks for id in block.ids or ()}


def changes(
    mirror: Mirror, listed: Iterable[replies.Allocation], ours: Mapping[GroupKey, Collection[str]]
) -> dict[str, Offer | None]:
    """By node, the offers that differ from the stored ones. `ours` has the cards that we hold."""
    stored = dict(Offer.objects.filter(via=mirror.name).values_list("node", "offered_json"))
    wanted = _offers(mirror, listed, ours) if mirror.can(Mirror.Right.PLACE) else {}
    return dict.fromkeys(stored.keys() - wanted.keys()) | {
        name: Offer(node_id=name, via=mirror.name, offered_json=text)
        for name, text in wanted.items()
        if stored.get(name) != text
    }


@trail.requires_write
def store(changed: Mapping[str, Offer | None]) -> None:
    for gone in bulk.chunks([name for name, offer in changed.items() if not offer]):
        Offer.objects.filter(node__in=gone).delete()
    bulk.put([offer for offer in changed.values() if offer])
    trail.touch(Touches.NODE, changed)


@trail.requires_write
def move(*, old: str, new: str) -> None:
    if offer := Offer.objects.filter(node=old).first():
        store({old: None, new: Offer(node_id=new, via=offer.via, offered_json=offer.offered_json)})


def _offers(
    mirror: Mirror, listed: Iterable[replies.Allocation], ours: Mapping[GroupKey, Collection[str]]
) -> dict[str, str]:
    live = defaultdict(list)
    for each in listed:
        if not each.has_ended:
            live[each.node_id].append(each)
    # A machine can be in Nomad twice, as after its data folder is wiped. The last row counts.
    rows = mirror.nodes.filter(node__mirror=mirror.name).order_by("is_up", "modify_index")
    return {
        str(row.node_id): msgspec.json.encode(_offered(row, live[row.remote_id], ours)).decode()
        for row in rows
    }


def _offered(
    row: MirroredNode, live: Sequence[replies.Allocation], ours: Mapping[GroupKey, Collection[str]]
) -> OfferedNode:
    host, gpus = row.description.fingerprint.host, row.description.fingerprint.gpus
    cpu, memory, disk = row.reserved or (0, 0, 0)
    given = {
        uuid for each in live for uuid in uuids_of(each).difference(ours.get(key_of(each), ()))
    }
    withheld = dict.fromkeys(sorted(given), GIVEN_AWAY)
    withheld |= {gpu.uuid: "unhealthy in Nomad" for gpu in gpus if gpu.fault}
    state = "down" if not row.is_up else "" if row.is_eligible else "ineligible"
    return OfferedNode(
        row.remote_id,
        state and f"{state} in Nomad",
        row.description.labels,
        replace(
            host,
            attributes=host.attributes
            | {NOMAD_ID: row.remote_id, NOMAD_NAME: row.description.name},
            cpu_mhz=max(0, host.cpu_mhz - cpu),
            memory_mib=max(0, host.memory_mib - memory),
            disk_mib=max(0, host.disk_mib - disk),
        ),
        tuple(gpu.uuid for gpu in gpus),
        withheld,
        _amounts([each for each in live if key_of(each) not in ours]),
    )


def _amounts(allocations: Sequence[replies.Allocation]) -> tuple[int, int, int]:
    given = [each.allocated_resources for each in allocations if each.allocated_resources]
    tasks = [task for each in given for task in (each.tasks or {}).values()]
    return (
        sum(task.cpu.cpu_shares for task in tasks if task.cpu),
        sum(task.memory.memory_mb for task in tasks if task.memory),
        sum(each.shared.disk_mb for each in given if each.shared),
    )

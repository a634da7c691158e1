"""Where a Nomad, given the job as it was written, would do otherwise than our plan.

Nomad's own dry run says how much it would place, but not where. Which cards it might take is
therefore worked out from its rules and from what it knows of the nodes.
"""

import secrets
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import combinations

from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger.integrations.nomad import intake
from gpuledger.integrations.nomad.client import Client, segment
from gpuledger.integrations.nomad.replies import Identified, Reply
from gpuledger_agent.wire import Labels, NodeDescription
from inventory.models import Gpu, Node
from scheduling.engine import types as engine
from scheduling.engine.checker import block_violations
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import plan
from scheduling.models import Holding
from scheduling.spec.documents import Document
from scheduling.spec.handover.differences import misreadings
from scheduling.spec.handover.pinning import Pin, group_name, namespace_of, nomad_job_id, pinned_job
from scheduling.spec.handover.prepared import Prepared
from scheduling.spec.rules.evaluation import listed_uuids
from scheduling.spec.text import quoted
from scheduling.spec.types import JobSpec
from scheduling.status import Status, gpu_status, is_held

MAX_DIFFERENCES = 20
MAX_NODES_ASKED = 32
_WITHHELD = {
    Status.FAULTY: "faulty",
    Status.MAINTENANCE: "on a node in maintenance",
    Status.UNMANAGED: "in use by work that has no allocation",
    Status.LEAVING: "marked as leaving",
    Status.CORDONED: "cordoned",
}


class Shortfall(Reply):
    coalesced_failures: int = 0  # the group's other instances that were not placed either
    constraint_filtered: dict[str, int] | None = None
    dimension_exhausted: dict[str, int] | None = None


class Annotations(Reply):
    preempted_allocs: list[Identified] | None = None


class DryRun(Reply, rename={"failed": "FailedTGAllocs", "annotations": "Annotations"}):
    failed: dict[str, Shortfall] | None = None
    annotations: Annotations | None = None


class Standing(Identified):
    scheduling_eligibility: str = ""


def differences(prepared: Prepared, ours: engine.Plan) -> list[str]:
    """A sentence for each. Call it only once the job has passed the guard for its team."""
    mirror, spec = get_mirror(prepared.via), prepared.spec
    with intake.asking(mirror) as client:
        found = [
            *_by_dry_run(client, prepared, ours),
            *misreadings(prepared.document, spec),
            *_of_look_alikes(mirror, spec),
            *_of_links(spec, ours),
            *_of_withheld_cards(client, mirror, spec),
        ]
    if len(found) > MAX_DIFFERENCES:
        found[MAX_DIFFERENCES:] = [f"There are {len(found) - MAX_DIFFERENCES:,} more differences."]
    return found


def obstacle(prepared: Prepared, ours: engine.Plan) -> str:
    """Why Nomad would not now run our plan, such as a port in use, or "" if it would."""
    mirror = get_mirror(prepared.via)
    rows = mirror.nodes.filter(is_up=True, node__in={each.node for each in ours.placements})
    by_node = {row.node_id: row for row in rows.order_by("modify_index")}
    pins = [
        Pin(each.group, each.instance, each.gpus, row.remote_id, row.description)
        for each in ours.placements
        if (row := by_node.get(each.node))
    ]
    if not pins:
        return ""
    with intake.asking(mirror) as client:
        failed = _dry_run(client, pinned_job(prepared.document, id=_unused_id(), pins=pins)).failed
    for pin in pins:
        if short := (failed or {}).get(group_name(prepared.document, pin.group, pin.instance)):
            return (
                f"Nomad would not now place the group {quoted(pin.group)} on {pin.node.name}, "
                f"because of {_cause(short)}."
            )
    return ""


def _unused_id() -> str:
    """Under a job's own ID, a dry run would be that of an update to whichever job has that ID."""
    return nomad_job_id("plan", secrets.token_hex(8))


def _by_dry_run(client: Client, prepared: Prepared, ours: engine.Plan) -> Iterator[str]:
    job = {**prepared.document, "ID": _unused_id(), "Region": None}
    if objection := intake.objection_to(client, job):
        yield f"Nomad alone would refuse the job: {objection}."
        return
    theirs, placed = _dry_run(client, job), Counter(each.group for each in ours.placements)
    for group in prepared.spec.demand.groups:
        short = (theirs.failed or {}).get(group.name)
        count = group.count - (short.coalesced_failures + 1 if short else 0)
        if count != placed[group.name]:
            cause = f", because of {_cause(short)}" if short and count < placed[group.name] else ""
            yield (
                f"In the group {quoted(group.name)}, gpuledger would now place "
                f"{placed[group.name]:,} of {group.count:,}, and Nomad alone {count:,}{cause}."
            )
    if theirs.annotations and (evicted := theirs.annotations.preempted_allocs):
        yield f"Nomad alone would preempt {len(evicted):,} of its allocations to make room."


def _dry_run(client: Client, job: Document) -> DryRun:
    path = f"/v1/job/{segment(job['ID'])}/plan"
    response = client.write(intake.PLACE, "POST", path, {"Job": job}, namespace=namespace_of(job))
    return intake.decoded(client, client.accepted(response, intake.PLACE), DryRun)


def _cause(short: Shortfall) -> str:
    """Nomad counts the nodes that each rule or resource ruled out."""
    counts = Counter(short.dimension_exhausted) or Counter(short.constraint_filtered)
    # On a pinned job, these rule out only the other nodes.
    causes = [e for e, _ in counts.most_common() if not e.startswith("${node.unique.id} =")]
    return " and ".join(map(quoted, causes[:3])) or "having no such node in service"


def _of_look_alikes(mirror: Mirror, spec: JobSpec) -> Iterator[str]:
    """Nomad's dry run shows this only sometimes, since it tries nodes in a random order."""
    listed: set[str] = set()
    for group in spec.demand.groups:
        of_tasks = (rule for task in group.tasks for rule in task.constraints)
        # A rule on something unique to a node makes Nomad check each node by itself.
        if not any(
            ".unique." in e.left for e in (*spec.demand.constraints, *group.constraints, *of_tasks)
        ):
            rules = (e for task in group.tasks for block in task.devices for e in block.constraints)
            listed.update(uuid for rule in rules for uuid in listed_uuids(rule) or ())
    cards = Gpu.objects.filter(present=True, node__mirror=mirror.name)
    named = cards.filter(pk__in=sorted(listed)[:MAX_NODES_ASKED])
    if (
        cards.filter(model__in=named.values("model"))
        .exclude(node__in=named.values("node"))
        .exists()
    ):
        yield (
            "Nomad alone may leave the job waiting, because it can rule out the node of the listed "
            "UUIDs along with another node that looks alike."
        )


def _of_links(spec: JobSpec, ours: engine.Plan) -> Iterator[str]:
    """Names one block that we give linked cards, and that unlinked ones would also satisfy."""
    tasks = {(group.name, task.name): task for group in spec.demand.groups for task in group.tasks}
    given = [
        (placement, block, uuids)
        for placement in ours.placements
        for task, blocks in placement.gpus.items()
        for block, uuids in zip(tasks[placement.group, task].devices, blocks, strict=True)
        if len(uuids) > 1
    ][:MAX_NODES_ASKED]
    nodes = Node.objects.with_fingerprints().in_bulk({placement.node for placement, *_ in given})
    held = _held_on(list(nodes))
    for placement, block, uuids in given:
        if not (fingerprint := nodes[placement.node].fingerprint):
            continue
        node = NodeDescription(placement.node, Labels(), fingerprint)
        links = {gpu.uuid: gpu.nvlinks for gpu in node.fingerprint.gpus}
        if not all(b in links.get(a, ()) for a, b in combinations(uuids, 2)):
            continue
        for other in sorted(links.keys() - held - {*uuids, *links[uuids[0]]}):
            if not any(block_violations(block, node, (*uuids[:-1], other))):
                yield (
                    f"In the group {quoted(placement.group)}, Nomad alone may choose cards with no "
                    f"NVLink between them, such as {uuids[0]} and {other} on {node.name}."
                )
                return


def _of_withheld_cards(client: Client, mirror: Mirror, spec: JobSpec) -> Iterator[str]:
    """Names cards that would suit the job, and that only we know to keep from it."""
    cards = Gpu.objects.filter(~is_held("pk"), present=True, node__mirror=mirror.name)
    withheld = cards.annotate(status=gpu_status()).filter(status__in=_WITHHELD)
    why = defaultdict[str, dict[str, str]](dict)
    for node, uuid, status in withheld.order_by("node").values_list("node", "pk", "status"):
        why[node][uuid] = _WITHHELD[status]
    if not (names := list(why)[:MAX_NODES_ASKED]):
        return
    rows, held = mirror.nodes.filter(node__in=names, is_up=True), _held_on(names)
    fleet = Fleet(
        engine.Node(
            row.description,
            withheld=dict.fromkeys(row.uuids & held, "held"),
            # The engine takes these last, so it takes a withheld card wherever one will do.
            degraded=frozenset(row.uuids - why[row.node_id or ""].keys()),
        )
        for row in {row.description.name: row for row in _eligible(client, list(rows))}.values()
    )
    reasons = {uuid: reason for its in why.values() for uuid, reason in its.items()}
    for placement in plan(fleet, engine.Request(spec.name, spec.demand)).placements:
        for uuid in filter(reasons.__contains__, placement.uuids):
            yield f"Nomad alone may hand out {uuid} on {placement.node}, which is {reasons[uuid]}."


def _held_on(nodes: list[str]) -> set[str]:
    return set(Holding.objects.filter(live=True, gpu__node__in=nodes).values_list("gpu", flat=True))


def _eligible(client: Client, rows: list[MirroredNode]) -> Iterator[MirroredNode]:
    responses = client.get_each([f"/v1/node/{segment(row.remote_id)}" for row in rows])
    for row, response in zip(rows, responses, strict=True):
        standing = intake.decoded(client, response, Standing) if response.status == 200 else None
        if standing and standing.scheduling_eligibility == "eligible":
            yield row

"""Reads nodes from the database, as the engine knows them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from django.db.models import F, QuerySet

from gpuledger_agent.observation import NOMAD
from gpuledger_agent.wire import Fingerprint, NodeDescription
from inventory.models import Gpu, Node
from inventory.models.gpus import DEGRADED, MARKED
from inventory.models.nodes import Nodes, cordon_text
from scheduling.engine import types as engine
from scheduling.engine.reasons.wording import held_by
from scheduling.models import Finding, Holding, Occupation, Offer
from scheduling.models.handover import OfferedNode
from scheduling.models.jobs import owner_name
from scheduling.spec.units import MHZ_PER_CORE
from scheduling.verification.rules.types import Kind

NODES_AT_ONCE = 200
_INTERNED_FIELDS = (
    *("model", "vendor", "pci_bus_id", "compute_capability", "driver_version", "cuda_version"),
    *("part_number", "vbios", "display_state", "persistence_mode"),
)
_WHOSE = ("submitter", "unix_user", "owner")
_NONE = frozenset[str]()
_set = object.__setattr__  # fingerprints are frozen, and interning changes no value
# The latest description of each node. Descriptions take most of a snapshot's memory, so all
# snapshots share them.
_descriptions: dict[str, NodeDescription] = {}


def engine_nodes(
    nodes: Nodes, gpus: QuerySet[Gpu], overdue: Collection[str], agents: Mapping[str, bool]
) -> Iterator[engine.Node]:
    """Retired nodes are left out, and those in `overdue` count as stale."""
    withheld, degraded = _withheld(gpus), _degraded(gpus)
    texts: dict[str, str] = {}
    offers: dict[str, Offer] | None = None
    for node in nodes.exclude(state=Node.State.RETIRED).with_fingerprints().iterator(NODES_AT_ONCE):
        if not node.fingerprint:
            continue
        fingerprint = _by_cores(node.fingerprint) if agents.get(node.name) else node.fingerprint
        description = NodeDescription(node.name, node.labels, fingerprint)
        offer = None
        if node.mirror and node.watched_by == NOMAD:
            offers = Offer.objects.filter(node__in=nodes).in_bulk() if offers is None else offers
            if offer := offers.get(node.name):
                description = _as_offered(description, offer.offered)
        if (shared := _descriptions.get(node.name)) is None or shared != description:
            intern_strings(description.fingerprint, texts)
            shared = _descriptions[node.name] = description
        if node.name in overdue:
            node.state = Node.State.STALE
        found = engine.Node(
            shared,
            node.why_unavailable(is_handed_over=bool(offer)),
            withheld.get(node.name, {}),
            degraded.get(node.name, _NONE),
            node.assumed,
        )
        yield _with_offer(found, offer) if offer else found


def _as_offered(ours: NodeDescription, theirs: OfferedNode) -> NodeDescription:
    """A Nomad job's rules mean the node as Nomad has it. What only we know of it is added."""
    labels = replace(theirs.labels, meta={**ours.labels.meta, **theirs.labels.meta})
    attributes = {**ours.fingerprint.host.attributes, **theirs.host.attributes}
    host = replace(theirs.host, attributes=attributes)
    return NodeDescription(ours.name, labels, replace(ours.fingerprint, host=host))


def _with_offer(node: engine.Node, offer: Offer) -> engine.Node:
    theirs, gpus = offer.offered, node.description.fingerprint.gpus
    unlisted = (gpu.uuid for gpu in gpus if not (gpu.mig_enabled or gpu.uuid in theirs.uuids))
    return engine.Node(
        node.description,
        node.unavailable or theirs.unavailable,
        {**dict.fromkeys(unlisted, "not listed by Nomad"), **theirs.withheld, **node.withheld},
        node.degraded,
        via=offer.via,
        taken=theirs.taken,
    )


def agents_of(nodes: Nodes) -> dict[str, bool]:
    """For each of these nodes that has an agent, whether it starts jobs."""
    polled = nodes.filter(source=Node.Source.AGENT).exclude(state=Node.State.RETIRED)
    return {name: bool(starts) for name, starts in polled.values_list("name", "agent__starts_jobs")}


def _by_cores(fingerprint: Fingerprint) -> Fingerprint:
    """A started job is limited to whole cores, so its node has as many as it has, however fast."""
    cores = fingerprint.host.attributes.get("cpu.numcores", "")
    if not (cores.isascii() and cores.isdecimal() and 0 < len(cores) < 7):
        return fingerprint
    return replace(fingerprint, host=replace(fingerprint.host, cpu_mhz=int(cores) * MHZ_PER_CORE))


def forget(name: str) -> None:
    _descriptions.pop(name, None)


def _withheld(gpus: QuerySet[Gpu]) -> dict[str, dict[str, str]]:
    """By node, the GPUs that are off offer for a reason that no fingerprint shows."""
    withheld: dict[str, dict[str, str]] = defaultdict(dict)
    lost = gpus.filter(present=False, parent__isnull=False, holdings__live=True)
    # While the card is still split, its other slices are fenced off and stay usable.
    lost = lost.exclude(parent__in=gpus.filter(mig_enabled=True))
    for node, card in lost.values_list("node", "parent"):
        withheld[node][str(card)] = "the card of a held slice that is gone"
    occupied = Occupation.objects.filter(ended_at=None, gpu__in=gpus, node=F("gpu__node"))
    for node, uuid, occupant in occupied.values_list("node", "gpu", "occupant"):
        withheld[node][uuid] = f"in use by {occupant}"
    # The engine allows one holder for each GPU and other schedulers may give a GPU to several, so
    # their holdings only withhold the GPU.
    foreign = Holding.objects.filter(ours=False, live=True, gpu__in=gpus).order_by("pk")
    of_job = (f"allocation__job__{name}" for name in ("id", "name", *_WHOSE))
    for node, uuid, id, name, *whose in foreign.values_list("gpu__node", "gpu", *of_job):
        withheld[node][uuid] = held_by(id, name, owner_name(*whose))
    for gpu in gpus.filter(cordoned=True):
        withheld[gpu.node_id][gpu.uuid] = cordon_text(gpu.cordon_reason)
    absent = gpus.filter(present=False, parent=None)
    for node, uuid, successor in absent.values_list("node", "uuid", "replaced_by"):
        withheld[node][uuid] = f"replaced by {successor}" if successor else f"last seen on {node}"
    marked = gpus.filter(MARKED).in_bulk()
    for gpu in marked.values():
        withheld[gpu.node_id][gpu.uuid] = gpu.explained_mark
    for part in gpus.filter(parent__in=gpus.filter(MARKED, present=False)) if marked else ():
        its = f"a slice of {part.parent}, which is {marked[part.parent].explained_mark}"
        withheld[part.node_id][part.uuid] = its
    return withheld


def _degraded(gpus: QuerySet[Gpu]) -> dict[str, frozenset[str]]:
    by_node: dict[str, frozenset[str]] = {}
    # Packing would otherwise send new shares to the very card whose memory is being overused.
    overused = Finding.objects.filter(closed_at=None, kind=Kind.OVER_SHARE).values("allocation")
    crowded = Holding.objects.filter(allocation__in=overused, gpu__in=gpus)
    for node, uuid in (
        *gpus.filter(DEGRADED, present=True).values_list("node", "uuid"),
        *crowded.values_list("gpu__node", "gpu"),
    ):
        by_node[node] = by_node.get(node, _NONE) | {uuid}
    return by_node


def intern_strings(fingerprint: Fingerprint, seen: dict[str, str]) -> Fingerprint:
    """Saves memory by making equal strings one object. `seen` has earlier fingerprints' strings."""
    uuids = {gpu.uuid: gpu.uuid for gpu in fingerprint.gpus}
    for gpu in fingerprint.gpus:
        for name in _INTERNED_FIELDS:
            if text := getattr(gpu, name):
                _set(gpu, name, seen.setdefault(text, text))
        if links := gpu.nvlinks:
            _set(gpu, "nvlinks", tuple(map(uuids.get, links, links)))
        if far := gpu.pcie_distances:
            peers = map(uuids.get, far, far)
            _set(gpu, "pcie_distances", dict(zip(peers, far.values(), strict=True)))
    return fingerprint

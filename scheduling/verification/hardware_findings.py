"""Findings about cards and agents, reviewed whenever a node changes."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from django.db.models import F, Q, QuerySet
from msgspec.structs import replace

from audit import trail
from gpuledger_common import bulk
from gpuledger_common.errors import Conflict
from inventory.enrolment import pods
from inventory.models import Agent, Gpu, LastObservation, Node
from inventory.models.gpus import DEGRADED, FAULTY, MARKED, MISSING
from inventory.models.nodes import WATCHED, WITHOUT_FABRIC
from scheduling.acting.clusters import all_clusters
from scheduling.acting.status import State, Watching, watching_of
from scheduling.models import Allocation, Finding, Holding
from scheduling.selectors import allocations_with_jobs
from scheduling.verification import failed_starts, findings
from scheduling.verification.rules import degraded, hardware
from scheduling.verification.rules.failed_starts import KEY_PREFIX
from scheduling.verification.rules.readings import bindings
from scheduling.verification.rules.types import OF_HARDWARE, Kind, Problem, Severity

_OPEN = Finding.objects.filter(kind__in=OF_HARDWARE, closed_at=None)
_FAILING_STARTS = _OPEN.filter(key__startswith=KEY_PREFIX).values_list("node", flat=True)


@trail.requires_write
def review_nodes(names: Sequence[str], *, failing: Collection[str] = ()) -> None:
    """`failing` has the nodes on which a job has just failed to start."""
    for chunk in bulk.chunks(names):
        _refuse_retired_holders(chunk)
        maintained = Node.objects.filter(name__in=chunk).exclude(maintenance_until=None)
        paused = set(maintained.values_list("name", flat=True))
        if others := [name for name in chunk if name not in paused]:
            found = [*_poll_problems(others), *_card_problems(others)]
            found += _start_problems(others, failing)
            _reconcile(others, found, "Its cause is gone.")
        if paused:
            _review_in_maintenance(sorted(paused))


def _review_in_maintenance(names: Sequence[str]) -> None:
    """Opens no finding. An open finding about a card stays open until the card is put right."""
    known = set(_findings(names).filter(closed_at=None).values_list("key", flat=True))
    persisting = [problem for problem in _card_problems(names) if problem.key in known]
    _reconcile(names, persisting, "Its cause is gone, or is being seen to in maintenance.")


def _findings(names: Sequence[str]) -> QuerySet[Finding]:
    return Finding.objects.filter(kind__in=OF_HARDWARE, node__in=names)


def _reconcile(names: Sequence[str], found: Iterable[Problem], why_closed: str) -> None:
    findings.reconcile(_findings(names), found, actor=trail.SYSTEM, why_closed=why_closed)


def review_ended(ended: Collection[Allocation]) -> None:
    """Updates the findings of these allocations' nodes, which name holders and failed starts."""
    troubled = set(_OPEN.values_list("node", flat=True)) & {each.node_id for each in ended}
    suspects = {each.node_id for each in ended if failed_starts.start_of(each).has_failed}
    failing = set(filter(failed_starts.problem_on, suspects - troubled)) | (suspects & troubled)
    review_nodes(sorted(troubled | failing), failing=failing)


def sweep() -> None:
    """Reviews the nodes where a job has started, or whose pod has been silent for too long."""
    names = {node for node in _FAILING_STARTS.all() if not failed_starts.problem_on(node)}
    unheld = _OPEN.filter(kind=Kind.DEGRADED, allocation=None).values_list("gpus", "node")
    nodes = {uuid: node for [uuid], node in unheld}
    names.update(nodes[uuid] for uuid in _holders_of(nodes))
    names.update(_unreported_pods().exclude(pods.settling()).values_list("node", flat=True))
    if names:
        with trail.write_transaction():
            review_nodes(sorted(names))


def _start_problems(names: Sequence[str], failing: Collection[str]) -> Iterator[Problem]:
    accused = _FAILING_STARTS.filter(node__in=names).exclude(node__state=Node.State.RETIRED)
    return filter(None, map(failed_starts.problem_on, sorted({*accused, *failing} & {*names})))


def _refuse_retired_holders(names: Sequence[str]) -> None:
    live = Allocation.objects.filter(node__in=names, node__state=Node.State.RETIRED, ended_at=None)
    for node, job in live.values_list("node", "job__name")[:1]:
        raise Conflict(f"{node} still has allocations, such as one of {job}. Stop them first.")


def _poll_problems(names: Sequence[str]) -> Iterator[Problem]:
    failing = dict(
        Agent.objects.filter(node__in=names).exclude(error="").values_list("node", "error")
    )
    holders: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for each in allocations_with_jobs().filter(node__in=failing, ended_at=None):
        holders[each.node_id] += [(uuid, each.job.name) for uuid in each.uuids]
    # An autoscaler's node has no work while its driver is installed, or once it is drained.
    if idle := failing.keys() - holders.keys():
        excused = _unreported_pods().filter(pods.settling(), node__in=idle)
        for name in excused.values_list("node", flat=True):
            del failing[name]
    return (hardware.poll_failed(node, error, holders[node]) for node, error in failing.items())


def _unreported_pods() -> QuerySet[Agent]:
    """The agents that run as pods and cannot be polled, and have no finding that says so."""
    stale = Agent.objects.filter(node__state=Node.State.STALE, node__maintenance_until=None)
    reported = _OPEN.filter(key__startswith=hardware.POLL_KEY).values("node")
    return stale.exclude(cluster="").exclude(error="").exclude(node__in=reported)


def _card_problems(names: Sequence[str]) -> Iterator[Problem]:
    for agent in Agent.objects.filter(node__in=names).select_related("node__last_fingerprint"):
        if fingerprint := agent.node.fingerprint:
            yield from hardware.unaccounted_cards(agent.node_id, fingerprint, agent.contested)
    yield from _with_removals(list(_gpu_problems(names)))
    for card in Gpu.objects.filter(MARKED, node__in=names, present=True, turned_up=True):
        yield hardware.turned_up(card.node_id, card.uuid, _label(card), card.explained_mark)
    yield from _empty_cards(names)
    yield from _degraded_cards(names)
    waiting = Node.objects.filter(WITHOUT_FABRIC, name__in=names).exclude(state=Node.State.RETIRED)
    yield from (degraded.fabric(*row) for row in waiting.values_list("name", "fabric_error"))


def _with_removals(problems: Sequence[Problem]) -> Iterator[Problem]:
    """On a watched node, adds whether its scheduler has been told, or the command that tells it."""
    watched = Node.objects.filter(WATCHED)
    watching = watching_of(list(bulk.filter_in(watched, "name", {each.node for each in problems})))
    for problem in problems:
        if status := watching.get(problem.node, Watching()).removal:
            by_hand = f" To do it by hand, run `{status.command}`." if status.command else ""
            is_loud = status.state in (State.HELD_BACK, State.FAILING)
            yield replace(
                problem,
                next_step=f"{problem.next_step} {status.text}{by_hand}",
                severity=Severity.CRITICAL if is_loud else problem.severity,
            )
        else:
            yield problem


def _degraded_cards(names: Sequence[str]) -> Iterator[Problem]:
    """A faulty card has a finding already, and a person knows of a cordoned or marked one."""
    cards = Gpu.objects.filter(DEGRADED, node__in=names, present=True, fault="").in_bulk()
    holders = _holders_of(cards)
    for uuid, card in cards.items():
        if uuid in holders or not (card.cordoned or card.departure):
            causes = card.condition.causes
            yield degraded.card(card.node_id, uuid, _label(card), causes, holders.get(uuid, ()))


def _holders_of(cards: Collection[str]) -> dict[str, list[tuple[str, str]]]:
    """For each of these cards that is held, whole or in slices, the allocations and their jobs."""
    slices = Gpu.objects.filter(present=True).values_list("uuid", "parent")
    card_of = {uuid: uuid for uuid in cards} | dict(bulk.filter_in(slices, "parent", cards))
    live = Holding.objects.filter(live=True, allocation__node=F("gpu__node")).order_by("pk")
    rows = live.values_list("gpu", "allocation", "allocation__job__name")
    holders = defaultdict(list)
    for uuid, allocation, job in bulk.filter_in(rows, "gpu", card_of):
        holders[str(card_of[uuid])].append((allocation, job))
    return dict(holders)


def _gpu_problems(names: Sequence[str]) -> Iterator[Problem]:
    held = Holding.objects.filter(live=True, allocation__node__in=names).exclude(
        gpu__present=True, gpu__fault="", gpu__mig_enabled=False, gpu__node=F("allocation__node")
    )
    bulky = (f"allocation__job__{name}" for name in ("source", "spec_json", "variables"))
    holdings = list(held.select_related("gpu", "allocation__job").defer(*bulky).order_by("pk"))
    cards = Gpu.objects.in_bulk({each.gpu.parent for each in holdings if each.gpu.parent})
    holders: dict[tuple[str, str], list[Holding]] = defaultdict(list)
    for each in holdings:  # a GPU that is shared has several
        holders[each.allocation.node_id, each.gpu_id].append(each)
    on_demand = _cut_on_demand({node for node, _ in holders})
    running = _running_on({node for node, _ in holders}) if on_demand else set()
    for (node, _), (first, *others) in holders.items():
        card = cards.get(first.gpu.parent, first.gpu)
        trouble = _trouble(first.gpu, card, node)
        # Its driver cuts the card just before the pod's containers start, and just after they stop.
        is_recut = card.uuid in on_demand and (trouble.retired_from or trouble.is_split)
        is_in_use = first.allocation.ever_verified and first.allocation.binding in running
        if is_recut and not (trouble.fault or is_in_use):
            continue
        jobs = [each.allocation.job.name for each in (first, *others)]
        yield hardware.out_of_service(trouble, allocation=first.allocation_id, holders=jobs)
    # What a person declared, cordoned or marked needs no finding, but a fault in pasted output
    # does. MIG slices need none, because they come and go by design.
    polled = Q(node__agent__isnull=False) & (MISSING | Q(present=True) & FAULTY)
    pasted = Q(present=True) & ~Q(held_fault="")
    unusable = Gpu.objects.filter(polled | pasted, node__in=names, cordoned=False, departure="")
    for gpu in unusable.exclude(uuid__startswith="MIG-"):
        if (gpu.node_id, gpu.uuid) not in holders:
            yield hardware.out_of_service(_trouble(gpu, gpu, gpu.node_id))


def _trouble(gpu: Gpu, card: Gpu, node: str) -> hardware.Trouble:
    is_there = gpu.present and gpu.node_id == node
    card_is_there = card.present and card.node_id == node
    return hardware.Trouble(
        uuid=gpu.uuid,
        node=node,
        label=_label(gpu),
        fault=gpu.fault if is_there else "",
        is_held_fault=is_there and bool(card.held_fault),
        health=card.health if is_there else None,
        moved_to=gpu.node_id if gpu.node_id != node else "",
        replaced_by="" if card_is_there else card.replaced_by or "",
        mark=card.explained_mark,
        retired_from=card.uuid if card_is_there and not is_there else "",
        is_split=is_there and gpu.mig_enabled,
    )


def _label(gpu: Gpu) -> str:
    """What a person needs to find the card in the machine."""
    details = {
        "PCI address": gpu.pci_bus_id,
        "serial number": gpu.serial,
        "asset tag": gpu.asset_tag,
    }
    return ", ".join([f"the {gpu.model}", *(f"{name} {it}" for name, it in details.items() if it)])


def _empty_cards(names: Sequence[str]) -> Iterator[Problem]:
    here = Gpu.objects.filter(node__in=names, present=True)
    split = here.filter(mig_enabled=True, fault="", cordoned=False, departure="")
    empty = list(split.exclude(uuid__in=here.exclude(parent=None).values("parent")))
    on_demand = _cut_on_demand({card.node_id for card in empty})
    for card in empty:
        if card.uuid not in on_demand and card.uuid not in card.node.cards_with_unnamed_slices:
            yield hardware.no_slices(card.node_id, card.uuid, _label(card))


def _running_on(nodes: Collection[str]) -> set[str]:
    """The bindings of the work that these nodes' last polls showed."""
    latest = bulk.filter_in(LastObservation.objects.all(), "node", nodes)
    return {key for last in latest for each in last.observation.workloads for key in bindings(each)}


def _cut_on_demand(nodes: Collection[str]) -> set[str]:
    clusters = all_clusters().values() if nodes else ()
    return {uuid for each in clusters for uuid in each.cards_cut_on_demand(nodes)}

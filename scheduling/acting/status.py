"""What people are told of a watched node that should be out of service, and what to run by hand."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from django.db.models import Q, QuerySet

from gpuledger_agent.observation import NOMAD
from inventory.models import Node
from inventory.watched_nodes import (
    TITLES,
    CordonAdvice,
    cordon_advice,
    cordon_reasons,
    give_back_command,
    take_out_command,
    watches_of,
)
from scheduling.acting.causes import causes_of
from scheduling.acting.clusters import Cluster, Power, Standing, clusters_of
from scheduling.models import Finding
from scheduling.models.acting import (
    Causes,
    Removal,
    SchedulerAction,
    reason_of,
)

ACTIONS_SHOWN = 10


class State(StrEnum):
    NOT_ALLOWED = auto()
    DRY_RUN = auto()
    HELD_BACK = auto()
    WAITING = auto()
    OUT = auto()
    THEIRS = auto()
    PUT_BACK = auto()
    RETURNING = auto()


@dataclass(frozen=True)
class RemovalStatus:
    state: State
    text: str
    command: str | None = None  # for a POSIX shell; null if there is nothing to do by hand


@dataclass(frozen=True)
class Watching:
    error: str = ""  # why some or all of its scheduler's assignments are unknown
    advice: CordonAdvice | None = None  # while it has a cordon that its scheduler is not told of
    removal: RemovalStatus | None = None


def watching_of(nodes: Sequence[Node]) -> dict[str, Watching]:
    """By name, what there is to say of each of these nodes that is watched."""
    if not (watched := [node for node in nodes if node.watched_by]):
        return {}
    watches, causes = watches_of(watched), causes_of(watched)
    rows = Removal.objects.select_related("action").in_bulk([node.name for node in watched])
    concerned = [node for node in watched if node.name in causes or node.name in rows]
    names = {name: watch.node_name for name, watch in watches.items() if watch.node_name}
    ids: dict[str, str] = {}
    refusals = {node.name: _no_mirror(node) for node in concerned}
    for cluster, its in _by_cluster(concerned).items():
        ids |= cluster.names(its)
        refusals |= {node.name: "" for node in its} | cluster.refusals(Power.CORDON, its)
    cordons, found = cordon_reasons(concerned), {}
    for node in watched:
        watch, its_causes = watches.get(node.name), causes.get(node.name, {})
        error = watch.error if watch and node.mirror_kind != node.watched_by else ""
        its_name = ids.get(node.name) or names.get(node.name, node.name)
        status = advice = None
        if node.name in refusals:
            teller = _Teller(node, its_name, has_id=node.name in ids)
            status = teller.status(rows.get(node.name), its_causes, refusals[node.name])
        if status and status.state in (State.NOT_ALLOWED, State.DRY_RUN) and node.name in cordons:
            advice = cordon_advice(node.watched_by, its_name, cordons[node.name])
        found[node.name] = Watching(error, advice, status)
    return found


def actions_on(node: str, gpu: str = "") -> QuerySet[SchedulerAction]:
    """With a GPU, only those about it or about the whole node."""
    chosen = Q(gpus__icontains=f'"{gpu}"') | Q(gpus=[], allocation=None) if gpu else Q()
    return _latest(SchedulerAction.objects.filter(chosen, node=node))


def actions_for_finding(finding: Finding) -> QuerySet[SchedulerAction]:
    """Those asked for from the finding and, for a card, its node's removals since it opened."""
    chosen = Q(finding=finding)
    if finding.key.startswith("gpu:"):
        chosen |= Q(finding=None, created_at__gte=finding.opened_at) & (
            Q(created_at__lte=finding.closed_at) if finding.closed_at else Q()
        )
    return _latest(SchedulerAction.objects.filter(chosen, node=finding.node_id))


def _latest(rows: QuerySet[SchedulerAction]) -> QuerySet[SchedulerAction]:
    return rows.order_by("-id")[:ACTIONS_SHOWN]


def _by_cluster(nodes: Sequence[Node]) -> dict[Cluster, list[Node]]:
    homes, grouped = clusters_of(nodes), defaultdict(list)
    for node in nodes:
        if node.name in homes:
            grouped[homes[node.name]].append(node)
    return grouped


def _no_mirror(node: Node) -> str:
    return f'A mirror of {TITLES[node.watched_by]} with "cordon" in its `may` would see to that.'


@dataclass
class _Teller:
    node: Node
    its_name: str
    has_id: bool

    @property
    def title(self) -> str:
        return TITLES[self.node.watched_by]

    def status(self, removal: Removal | None, causes: Causes, refusal: str) -> RemovalStatus:
        action = removal.action if removal else None
        if not removal:
            return self._still_in(State.NOT_ALLOWED, causes, refusal)
        if removal.held_back:
            why = "The cap on automatic removals is reached. It is taken out when there is room, "
            return self._still_in(State.HELD_BACK, causes, why + "or at once if you cordon it.")
        if action and action.state == SchedulerAction.State.WAITING:
            return self._waiting(action, causes)
        if action and action.is_withheld and not causes:
            text = f"{self.node} stays out of service in {self.title}. {action.result}"
            return RemovalStatus(State(action.state), text, self._give_back())
        if removal.standing == Standing.THEIRS:
            return RemovalStatus(State.THEIRS, removal.text)
        if removal.is_overruled:
            text = f"{removal.text} gpuledger leaves it so, until there is a new fault or cordon."
            return RemovalStatus(State.PUT_BACK, text, self._take_out(causes))
        if action and action.is_withheld:
            return self._still_in(State(action.state), causes, action.result)
        text = f"{removal.text} It returns when its last fault or cordon is cleared."
        return RemovalStatus(State.OUT, text)

    def _still_in(self, state: State, causes: Causes, why: str) -> RemovalStatus:
        text = f"{self.title} has not been told to keep new work off {self.node}. {why}"
        return RemovalStatus(state, text.strip(), self._take_out(causes))

    def _waiting(self, action: SchedulerAction, causes: Causes) -> RemovalStatus:
        if causes:
            state, command = State.WAITING, self._take_out(causes)
            text = f"gpuledger is asking {self.title} to keep new work off {self.node}."
        else:
            state, command = State.RETURNING, self._give_back()
            text = f"gpuledger is asking {self.title} to return {self.node} to service."
        if not action.result:
            return RemovalStatus(state, text)
        return RemovalStatus(
            state, f"{text} That failed, and is tried again. {action.result}", command
        )

    def _take_out(self, causes: Causes) -> str:
        return take_out_command(self.node.watched_by, self._name(), reason_of(causes))

    def _give_back(self) -> str:
        return give_back_command(self.node.watched_by, self._name())

    def _name(self) -> str:
        """Nomad's commands take only a node's id, or -self."""
        return self.its_name if self.has_id or self.node.watched_by != NOMAD else "-self"

"""What people are told of a watched node that should be out of service, and what to run by hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum, auto

from django.db.models import Q, QuerySet

from gpuledger_agent.observation import KUBERNETES, NOMAD, Watch
from gpuledger_agent.schedulers.kubernetes import DRA_UNCHECKED
from inventory.models import Node
from inventory.watched_nodes import (
    NOMAD_SELF,
    TITLES,
    CordonAdvice,
    cordon_advice,
    cordon_reasons,
    take_out_command,
    watches_of,
)
from scheduling.acting.causes import causes_of
from scheduling.acting.clusters import Cluster, Power, Standing, all_clusters
from scheduling.models import Finding
from scheduling.models.acting import Causes, Removal, SchedulerAction, reason_of

ACTIONS_SHOWN = 10


class State(StrEnum):
    NOT_ALLOWED = auto()
    DRY_RUN = auto()
    HELD_BACK = auto()
    WAITING = auto()
    FAILING = auto()
    OUT = auto()
    UNKNOWN = auto()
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
    watches = watches_of(watched)
    names = {name: watch.node_name for name, watch in watches.items() if watch.node_name}
    statuses, found = _statuses(watched, names), {}
    untold = {
        name for name, it in statuses.items() if it.state in (State.NOT_ALLOWED, State.DRY_RUN)
    }
    cordons = cordon_reasons([node for node in watched if node.name in untold])
    for node in watched:
        name, watch, reason = node.name, watches.get(node.name), cordons.get(node.name)
        found[name] = Watching(
            _error(node, watch),
            None
            if reason is None
            else cordon_advice(node.watched_by, names.get(name, name), reason),
            statuses.get(name),
        )
    return found


def actions_on(node: str, gpu: str = "") -> QuerySet[SchedulerAction]:
    """With a GPU, only those about it or about the whole node."""
    chosen = Q(gpus__icontains=f'"{gpu}"') | Q(gpus=[], allocation=None) if gpu else Q()
    return _latest(SchedulerAction.objects.filter(chosen, node=node))


def actions_for_finding(finding: Finding) -> QuerySet[SchedulerAction]:
    """Those asked for from the finding and, for a card, its node's removals while it was open."""
    chosen = Q(finding=finding)
    if finding.key.startswith("gpu:"):
        until = Q(created_at__lte=finding.closed_at) if finding.closed_at else Q()
        chosen |= Q(until, finding=None, created_at__gte=finding.opened_at)
    return _latest(SchedulerAction.objects.filter(chosen, node=finding.node_id))


def _error(node: Node, watch: Watch | None) -> str:
    """What the agent cannot tell, less what the node's mirror makes up for."""
    if not watch or node.mirror_kind == watch.scheduler == NOMAD:
        return ""
    is_mirrored = node.mirror_kind == KUBERNETES
    instead = "" if is_mirrored else f"{DRA_UNCHECKED} Add a mirror of the cluster."
    return watch.error.replace(DRA_UNCHECKED, instead).strip()


def _latest(rows: QuerySet[SchedulerAction]) -> QuerySet[SchedulerAction]:
    return rows.order_by("-id")[:ACTIONS_SHOWN]


def _statuses(nodes: Sequence[Node], reported: dict[str, str]) -> dict[str, RemovalStatus]:
    """`reported` has what the agents say that their schedulers call them."""
    causes = causes_of(nodes)
    rows = Removal.objects.select_related("action").in_bulk([node.name for node in nodes])
    concerned = [node for node in nodes if node.name in causes or node.name in rows]
    live = [node for node in concerned if node.state != Node.State.RETIRED]
    found = {}
    for cluster in all_clusters().values() if live else ():
        if its := list(filter(cluster.serves, live)):
            names, refusals = cluster.names(its), cluster.refusals(Power.CORDON, its)
            for node in its:
                name = names.get(node.name) or _fallback_name(node, reported)
                case = _Case(node, name, causes.get(node.name, {}), refusals.get(node.name, ""))
                if (row := rows.get(node.name)) and row.cluster == cluster.name:
                    found[node.name] = case.status(cluster, row)
                elif case.causes:
                    found[node.name] = case.untold()
    for node in live:
        if node.name in causes and node.name not in found:
            why = f'A mirror of {TITLES[node.watched_by]} with "cordon" in its `may` would do that.'
            case = _Case(node, _fallback_name(node, reported), causes[node.name], why)
            found[node.name] = case.untold()
    return found


def _fallback_name(node: Node, reported: dict[str, str]) -> str:
    return NOMAD_SELF if node.watched_by == NOMAD else reported.get(node.name, node.name)


@dataclass
class _Case:
    node: Node
    its_name: str  # in its scheduler's commands
    causes: Causes
    refusal: str

    @property
    def title(self) -> str:
        return TITLES[self.node.watched_by]

    def status(self, cluster: Cluster, removal: Removal) -> RemovalStatus:
        action, is_out = removal.action, removal.standing == Standing.OURS
        if removal.held_back and removal.standing == Standing.THEIRS:
            return self._as_last_read(cluster, removal, State.THEIRS)
        if removal.held_back:
            why = "The cap on automatic removals is reached. It is taken out when there is room, "
            return self.untold(State.HELD_BACK, why + "or at once if you cordon it.")
        if action and action.state == SchedulerAction.State.WAITING:
            return self._waiting(action, cluster.undo_command(removal, self.its_name))
        if action and not removal.causes:
            text = f"{self.node} stays out of service in {self.title}. {action.result}"
            state = State.NOT_ALLOWED if self.refusal else State.DRY_RUN
            return RemovalStatus(state, text, cluster.undo_command(removal, self.its_name))
        if removal.standing == Standing.THEIRS:
            return self._as_last_read(cluster, removal, State.THEIRS)
        if removal.standing == Standing.PUT_BACK:
            text = f"{removal.text} gpuledger leaves it so until its faults or cordons change."
            return RemovalStatus(State.PUT_BACK, text, self._take_out())
        if action and action.is_withheld and (cluster.takes_cards or not is_out):
            return self.untold(State(action.state), action.result)
        then = "It returns when its last fault or cordon is cleared."
        if self.refusal or cluster.dry_run:
            then = f"It will not return by itself. {self.refusal or 'A dry run is on.'}"
        elif cluster.hides_second_cordon(removal) and not removal.is_whole:
            then += (
                f" To keep it out for longer, cordon it here: {self.title} keeps no record of "
                "someone taking out a node that is out already."
            )
        return self._as_last_read(cluster, removal, State.OUT, then)

    def _as_last_read(
        self, cluster: Cluster, removal: Removal, state: State, then: str = ""
    ) -> RemovalStatus:
        if not (error := cluster.error or removal.error):
            return RemovalStatus(state, f"{removal.text} {then}".strip())
        text = f"gpuledger cannot tell whether {self.title} still keeps new work off {self.node}."
        return RemovalStatus(State.UNKNOWN, f"{text} {error} When it was last read: {removal.text}")

    def untold(self, state: State = State.NOT_ALLOWED, why: str = "") -> RemovalStatus:
        text = f"gpuledger has not asked {self.title} to keep new work off {self.node}."
        where = " Run the command on the node." if self.its_name == NOMAD_SELF else ""
        return RemovalStatus(
            state, f"{text} {why or self.refusal}{where}".strip(), self._take_out()
        )

    def _waiting(self, action: SchedulerAction, undo_command: str) -> RemovalStatus:
        is_return = action.kind == SchedulerAction.Kind.GIVE_BACK
        wish = f"return {self.node} to service" if is_return else f"keep new work off {self.node}"
        text = f"gpuledger is asking {self.title} to {wish}."
        if not action.result:
            return RemovalStatus(State.RETURNING if is_return else State.WAITING, text)
        text += f" That has failed, and is tried again. {action.result}"
        return RemovalStatus(State.FAILING, text, undo_command if is_return else self._take_out())

    def _take_out(self) -> str:
        reason = reason_of(self.causes).replace("`", "")  # a finding puts it between backticks
        return take_out_command(self.node.watched_by, self.its_name, reason)

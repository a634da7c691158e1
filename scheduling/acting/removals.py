"""Brings what we have taken out of service in other schedulers in line with what should be out.

A review only decides, and stores actions. `outbox.py` sends them, and brings back the outcomes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from django.db.models import Q

from audit import trail
from gpuledger_common import bulk
from inventory.models import Node
from inventory.models.nodes import WATCHED
from inventory.watched_nodes import TITLES
from scheduling.acting import actions
from scheduling.acting.actions import Kind, State
from scheduling.acting.causes import causes_of, suspects
from scheduling.acting.clusters import (
    Cluster,
    Outcome,
    Power,
    Standing,
    all_clusters,
    clusters_of,
)
from scheduling.acting.events import RemovalEvent
from scheduling.models.acting import (
    CARD_CORDON,
    FAULT,
    Causes,
    Removal,
    SchedulerAction,
    is_whole,
    reason_of,
)
from scheduling.verification import hardware_findings

NODES_PER_WRITE = 200
_DECIDED = (
    *("causes", "held_back", "held_since", "uses_room"),
    *("was_sent", "is_overruled", "action_id", "look_at"),
)


@trail.requires_write
def review(names: Collection[str]) -> None:
    """Updates these nodes' removals, and the findings that tell of them."""
    hardware_findings.review_nodes(sorted({*names, *update(names)}))


@trail.requires_write
def update(names: Collection[str]) -> set[str]:
    """Returns the nodes whose removals changed, which includes any that got room under the cap."""
    concerned = Node.objects.filter(WATCHED | Q(name__in=Removal.objects.values("node")))
    if not (nodes := list(bulk.filter_in(concerned.order_by("name"), "name", names))):
        return set()
    reviewer = _Reviewer()
    reviewer.review(nodes)
    reviewer.fill_room()
    return reviewer.changed


def to_sweep() -> list[str]:
    removed = Removal.objects.exclude(node__state=Node.State.RETIRED)
    return sorted(suspects().union(removed.values_list("node", flat=True)))


def sweep() -> None:
    """Catches the changes that no write tells of, such as that of a server setting."""
    for names in bulk.chunks(to_sweep(), NODES_PER_WRITE):
        with trail.write_transaction():
            review(names)


@trail.requires_write
def settle(action: SchedulerAction, outcome: Outcome) -> None:
    """Takes the outcome of a take-out or a return. Once that is done, it takes later news."""
    removal = Removal.objects.filter(action=action).first()
    if action.state != State.WAITING:
        if removal:
            observe(removal, outcome)
        return
    actions.finish(action, State.DONE, outcome.text)
    if removal:
        removal.was_sent = action.kind == Kind.TAKE_OUT
        _set_standing(removal, outcome, is_news=outcome.standing == Standing.PUT_BACK)
        review([removal.node_id])


@trail.requires_write
def note_failure(action: SchedulerAction, error: str) -> None:
    if action.result != error:
        actions.note_failure(action, error)
        hardware_findings.review_nodes([action.node_id])


@trail.requires_write
def observe(removal: Removal, outcome: Outcome) -> None:
    """Takes what the scheduler says of a node for which no action waits."""
    is_in_service = outcome.standing == Standing.IN_SERVICE
    if removal.is_overruled and is_in_service:
        if removal.standing == Standing.PUT_BACK:
            return
        outcome = outcome._replace(standing=Standing.PUT_BACK)
    elif is_in_service and removal.standing != Standing.IN_SERVICE:
        removal.action = None  # so that it is taken out anew
    if not removal.causes and outcome.standing != Standing.OURS:
        removal.was_sent = False  # we were not allowed to return it, and a person has seen to it
    elif (removal.standing, removal.text) == outcome:
        return
    _set_standing(removal, outcome, is_news=outcome.standing != removal.standing)
    review([removal.node_id])


@trail.requires_write
def follow_merge(*, old: str, new: str, **signal: Any) -> None:
    if not Removal.objects.filter(node=new).exists():
        Removal.objects.filter(node=old).update(node=new)
        SchedulerAction.objects.filter(node=old, state=State.WAITING).update(node=new)


@trail.requires_write
def abandon(cluster: str, *, actor: str) -> None:
    """Forgets a cluster that is being removed. What we took out of service there stays out."""
    waiting = SchedulerAction.objects.filter(cluster=cluster, state=State.WAITING)
    for action in waiting.select_related("allocation__job"):
        actions.finish(action, State.SUPERSEDED, "Its mirror was removed.")
    for removal in Removal.objects.filter(cluster=cluster):
        _forget(removal, actor)


def _forget(removal: Removal, actor: str) -> None:
    if removal.was_sent and removal.standing != Standing.THEIRS:
        summary = f"gpuledger can no longer return {removal} to service in {removal.cluster}"
        trail.record(RemovalEvent.ABANDONED, summary, actor=actor, node=removal.node_id)
    removal.delete()


def _set_standing(removal: Removal, outcome: Outcome, *, is_news: bool) -> None:
    if is_news:
        trail.record(
            RemovalEvent.CHANGED,
            outcome.text.rstrip("."),
            actor=trail.SYSTEM,
            node=removal.node_id,
            gpus=removal.gpus,
            before={"standing": removal.standing},
            after={"standing": outcome.standing},
        )
    removal.standing, removal.text = outcome
    removal.is_overruled |= outcome.standing == Standing.PUT_BACK
    removal.save(update_fields=["standing", "text", "is_overruled", "was_sent", "action"])


class _Reviewer:
    def __init__(self) -> None:
        self.changed: set[str] = set()
        self._clusters = all_clusters()
        self._touched: set[str] = set()  # the clusters that may have gained room
        self._room: dict[str, int] = {}

    def review(self, nodes: Sequence[Node]) -> None:
        rows = Removal.objects.select_related("action").in_bulk([node.name for node in nodes])
        homes = clusters_of(nodes, self._clusters.values())
        by_cluster = defaultdict[str, list[Node]](list)
        for node in nodes:
            removal, home = rows.get(node.name), homes.get(node.name)
            if removal and removal.cluster not in self._clusters:
                _forget(rows.pop(node.name), trail.SYSTEM)
            elif removal:
                by_cluster[removal.cluster].append(node)
            elif home:
                by_cluster[home.name].append(node)
        for name, its in by_cluster.items():
            cluster = self._clusters[name]
            refusals = cluster.refusals(Power.CORDON, its)
            its = [node for node in its if node.name in rows or node.name not in refusals]
            causes = causes_of([node for node in its if homes.get(node.name) is cluster])
            for node in its:
                self._touched.add(name)
                if node.name in rows or node.name in causes:
                    removal = rows.get(node.name) or Removal(cluster=name)
                    removal.node = node
                    found, refusal = causes.get(node.name, {}), refusals.get(node.name, "")
                    self._review_one(removal, cluster, found, refusal)

    def fill_room(self) -> None:
        """Lets through what the cap has held back the longest."""
        for name in sorted(self._touched):
            held = Removal.objects.filter(cluster=name, held_since__isnull=False)
            if held.exists() and (room := self._room_in(self._clusters[name])) > 0:
                firsts = held.select_related("node").order_by("held_since", "node")[:room]
                self.review([each.node for each in firsts])

    def _room_in(self, cluster: Cluster) -> int:
        if cluster.name not in self._room:
            used = Removal.objects.filter(cluster=cluster.name, uses_room=True).count()
            self._room[cluster.name] = cluster.cap() - used
        return self._room[cluster.name]

    def _review_one(self, removal: Removal, cluster: Cluster, found: Causes, refusal: str) -> None:
        before, acted_on = [getattr(removal, name) for name in _DECIDED], removal.causes
        is_retired = removal.node.state == Node.State.RETIRED
        self._decide(removal, cluster, {} if refusal and not removal.was_sent else found)
        if is_retired:
            # It stays out, since its card is still bad. If it comes back, it is reviewed anew.
            self._drop_action(removal)
            self._use_room(removal, cluster, False)
        else:
            self._act(removal, cluster, acted_on, refusal)
        if is_retired:
            removal.look_at = None
        elif not removal.look_at:
            is_sent = removal.action and removal.action.state == State.WAITING
            removal.look_at = trail.now() + cluster.look_every if is_sent else trail.now()
        if not (removal.causes or removal.held_back or removal.was_sent):
            if not removal._state.adding:
                self.changed.add(removal.node_id)
                removal.delete()
        elif before != [getattr(removal, name) for name in _DECIDED]:
            self.changed.add(removal.node_id)
            removal.save()

    def _decide(self, removal: Removal, cluster: Cluster, found: Causes) -> None:
        """Divides the causes into those that are acted on and those that the cap holds back."""
        if found.keys() - removal.causes.keys():
            removal.is_overruled = False
        chosen = {key: text for key, text in found.items() if not key.startswith(FAULT)}
        if is_whole(chosen) or (chosen and not cluster.takes_cards):
            beyond = []
        else:
            faulty = (key.removeprefix(FAULT) for key in found if key.startswith(FAULT))
            beyond = [uuid for uuid in faulty if CARD_CORDON + uuid not in chosen]
        # A person's decision about a node, either way, is no removal of ours.
        needs_room = beyond and not (removal.is_overruled or removal.standing == Standing.THEIRS)
        is_held = needs_room and not removal.uses_room and self._room_in(cluster) <= 0
        is_returning = not found and removal.was_sent and removal.uses_room
        self._use_room(removal, cluster, is_returning or bool(needs_room and not is_held))
        removal.causes = chosen if is_held else found
        removal.held_back = {FAULT + uuid: found[FAULT + uuid] for uuid in beyond if is_held}
        if is_held and not removal.held_since:
            trail.record(
                RemovalEvent.HELD_BACK,
                f"{removal} stays in service in {TITLES[cluster.scheduler]}, because the cap on "
                "automatic removals is reached",
                actor=trail.SYSTEM,
                node=removal.node_id,
                gpus=beyond,
                reason=reason_of(removal.held_back),
            )
        removal.held_since = (removal.held_since or trail.now()) if is_held else None

    def _use_room(self, removal: Removal, cluster: Cluster, uses_room: bool) -> None:
        if cluster.name in self._room:
            self._room[cluster.name] -= uses_room - removal.uses_room
        removal.uses_room = uses_room

    def _act(self, removal: Removal, cluster: Cluster, acted_on: Causes, refusal: str) -> None:
        """Stores an action, unless the last one still does what is wanted."""
        last, withheld = removal.action, actions.withholding(cluster, refusal)
        kind = Kind.TAKE_OUT if removal.causes else Kind.GIVE_BACK
        if last and last.state == State.WAITING and withheld:
            actions.finish(last, *withheld)
            self.changed.add(removal.node_id)
        is_rehearsal = last and last.kind == Kind.TAKE_OUT and cluster.dry_run and not refusal
        if not (removal.causes or removal.was_sent or is_rehearsal):
            if last and last.state == State.WAITING:
                self._drop_action(removal)
            return
        is_new = bool(removal.causes.keys() - acted_on.keys())
        is_narrower = cluster.takes_cards and removal.causes.keys() != acted_on.keys()
        is_released = last and last.is_withheld and last.state != (withheld and withheld[0])
        is_due = not last or last.kind != kind or is_new or is_narrower or is_released
        if is_due and not (removal.causes and removal.is_overruled):
            self._drop_action(removal)
            removal.action = actions.enqueue(
                kind,
                cluster,
                removal.node,
                actor=trail.SYSTEM,
                reason=removal.reason,
                gpus=(() if removal.is_whole else removal.gpus)
                if removal.causes
                else (last.gpus if last else ()),
                refusal=refusal,
            )

    def _drop_action(self, removal: Removal) -> None:
        if removal.action:
            actions.finish(removal.action, State.SUPERSEDED, "It was no longer wanted.")
        removal.action = None

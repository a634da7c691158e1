"""Brings what we have taken out of service in other schedulers in line with what should be out.

A review only decides, and stores actions. `outbox.py` sends them, and brings back the outcomes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from django.db.models import Q

from audit import trail
from gpuledger_common import bulk
from inventory.models import Node
from inventory.models.nodes import WATCHED
from inventory.watched_nodes import TITLES
from scheduling.acting import actions
from scheduling.acting.actions import Kind, State
from scheduling.acting.causes import automatic, causes_of, suspects
from scheduling.acting.clusters import Cluster, Outcome, Power, Standing, all_clusters
from scheduling.acting.events import RemovalEvent
from scheduling.models.acting import Causes, Removal, SchedulerAction, gpus_of, reason_of
from scheduling.verification import hardware_findings

NODES_PER_WRITE = 200
_DECIDED = (
    "causes",
    "held_back",
    "held_since",
    "uses_room",
    "standing",
    "text",
    "action",
    "look_at",
)


@trail.requires_write
def update(names: Collection[str]) -> set[str]:
    """Returns the nodes whose removals changed, which includes any that got room under the cap."""
    concerned = Node.objects.filter(WATCHED | Q(name__in=Removal.objects.values("node")))
    if not (nodes := list(bulk.filter_in(concerned.order_by("name"), "name", names))):
        return set()
    clusters, grouped, changed = all_clusters(), defaultdict(list), set[str]()
    # A node that has changed schedulers is first returned to the one that had it.
    owed = dict(bulk.filter_in(Removal.objects.values_list("node", "cluster"), "node", names))
    for node in nodes:
        home = next((name for name, each in clusters.items() if each.serves(node)), "")
        if name := owed.get(node.name, home):
            grouped[name].append(node)
    for name, its in grouped.items():
        if name in clusters:
            changed |= _Review(clusters[name]).run(its)
        else:
            abandon(name, actor=trail.SYSTEM)
    return changed


@trail.requires_write
def review(names: Collection[str]) -> None:
    """Updates these nodes' removals, and the findings that tell of them."""
    hardware_findings.review_nodes(sorted({*names, *update(names)}))


def to_sweep() -> list[str]:
    return sorted(suspects().union(Removal.objects.values_list("node", flat=True)))


def sweep() -> None:
    """Catches the changes that no write tells of, such as that of a server setting."""
    for names in bulk.chunks(to_sweep(), NODES_PER_WRITE):
        with trail.write_transaction():
            hardware_findings.review_nodes(sorted(update(names)))


@trail.requires_write
def settle(action: SchedulerAction, outcome: Outcome) -> None:
    """Takes the outcome of a take-out or a return, which may have been overtaken meanwhile."""
    actions.finish(action, State.DONE, outcome.text)
    if removal := Removal.objects.filter(action=action).first():
        removal.was_sent = action.kind == Kind.TAKE_OUT
        (removal.standing, removal.text), removal.error = outcome, ""
        removal.save()
        review([removal.node_id])


@trail.requires_write
def observe(removal: Removal, outcome: Outcome) -> None:
    """Takes what the scheduler says of a node for which no action waits."""
    note_unread(removal, "")
    is_in_service = outcome.standing == Standing.IN_SERVICE
    if is_in_service and removal.standing == Standing.PUT_BACK:
        return
    if (removal.standing, removal.text) == outcome:
        return
    if outcome.standing != removal.standing:
        trail.record(
            RemovalEvent.CHANGED,
            outcome.text.rstrip("."),
            actor=trail.SYSTEM,
            node=removal.node_id,
            gpus=removal.gpus,
            before={"standing": removal.standing},
            after={"standing": outcome.standing},
        )
        if is_in_service:
            removal.action = None  # so that it is taken out anew
    if not removal.causes and outcome.standing != Standing.OURS:
        removal.was_sent = False  # we were not allowed to return it, and a person has seen to it
    removal.standing, removal.text = outcome
    removal.save(update_fields=["standing", "text", "was_sent", "action"])
    review([removal.node_id])


@trail.requires_write
def note_unread(removal: Removal, error: str) -> None:
    """Stores why the scheduler could not be asked about the node, or with no error, that it was."""
    if removal.error != (error := error[: actions.MAX_RESULT]):
        removal.error = error
        removal.save(update_fields=["error"])
        hardware_findings.review_nodes([removal.node_id])


@trail.requires_write
def note_outage(cluster: str) -> None:
    """For when the cluster's `error` has come or gone. People may have acted there meanwhile."""
    names = list(Removal.objects.filter(cluster=cluster).values_list("node", flat=True))
    actions.look_soon(names)
    hardware_findings.review_nodes(names)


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
        actions.finish(action, State.SUPERSEDED, actions.CLUSTER_GONE)
    for name in Removal.objects.held_in(cluster).values_list("node", flat=True):
        summary = f"gpuledger can no longer return {name} to service in {cluster}"
        trail.record(RemovalEvent.ABANDONED, summary, actor=actor, node=name)
    Removal.objects.filter(cluster=cluster).delete()


class _Review:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._rows = Removal.objects.filter(cluster=cluster.name)
        self._changed: set[str] = set()

    def run(self, nodes: Sequence[Node]) -> set[str]:
        self._review(nodes)
        held = self._rows.filter(held_since__isnull=False).order_by("held_since", "node")
        if held.exists() and self._room > 0:
            self._review([each.node for each in held.select_related("node")[: self._room]])
        return self._changed

    @cached_property
    def _room(self) -> int:
        return self._cluster.cap() - self._rows.filter(uses_room=True).count()

    def _review(self, nodes: Sequence[Node]) -> None:
        rows = self._rows.select_related("action").in_bulk([node.name for node in nodes])
        refusals = self._cluster.refusals(Power.CORDON, nodes)
        # Without the right, we follow only what we already have out.
        ignored = refusals.keys() - {name for name, row in rows.items() if row.was_sent}
        served = (node for node in nodes if self._is_served(node, rows.get(node.name)))
        causes = causes_of([node for node in served if node.name not in ignored])
        since = {name: row.held_since for name, row in rows.items() if row.held_since}
        changed = []
        for node in sorted(nodes, key=lambda node: since.get(node.name, trail.now())):
            if node.name in rows or node.name in causes:
                removal = rows.get(node.name) or Removal(cluster=self._cluster.name)
                removal.node = node
                before = _decided(removal)
                self._review_one(removal, causes.get(node.name, {}), refusals.get(node.name, ""))
                if _is_over(removal) or _decided(removal) != before:
                    changed.append(removal)
        self._store(changed)

    def _store(self, changed: Sequence[Removal]) -> None:
        self._changed.update(each.node_id for each in changed)
        actions.enqueue([e.action for e in changed if e.action and not e.action.pk])
        Removal.objects.bulk_create(
            [each for each in changed if not _is_over(each)],
            update_conflicts=True,
            unique_fields=["node"],
            update_fields=_DECIDED,
        )
        for names in bulk.chunks([each.node_id for each in changed if _is_over(each)]):
            self._rows.filter(node__in=names).delete()

    def _is_served(self, node: Node, removal: Removal | None) -> bool:
        """A scheduler that is merely not seen, as while slurmd is stopped, returns no node."""
        if removal and removal.was_sent and not (node.watched_by or node.watch_override):
            return self._cluster.has(node)
        return self._cluster.serves(node)

    def _review_one(self, removal: Removal, found: Causes, refusal: str) -> None:
        acted_on = removal.causes
        if removal.standing == Standing.PUT_BACK and found != acted_on | removal.held_back:
            removal.standing, removal.text, removal.action = Standing.IN_SERVICE, "", None
        self._apply_cap(removal, found)
        if removal.node.state == Node.State.RETIRED and self._cluster.keeps(removal.node):
            # Its card was never mended, so it stays out. If it comes back, it is reviewed anew.
            _drop_action(removal)
            self._use_room(removal, False)
            removal.look_at = None
        else:
            self._act(removal, removal.causes != acted_on, refusal)
            removal.look_at = removal.look_at or trail.now()

    def _apply_cap(self, removal: Removal, found: Causes) -> None:
        """Divides the causes into those that are acted on and those that the cap holds back."""
        # A person's decision about a node, either way, is no removal of ours.
        is_decided = removal.standing in (Standing.THEIRS, Standing.PUT_BACK)
        capped = {} if is_decided else automatic(found, by_card=self._cluster.takes_cards)
        has_room = bool(capped) and (removal.uses_room or self._room > 0)
        is_returning = not found and removal.was_sent and removal.uses_room
        self._use_room(removal, has_room or is_returning)
        removal.held_back = {} if has_room else capped
        if removal.standing == Standing.THEIRS:
            # It has no room, so its further faults wait until the person returns it.
            unsent = automatic(found, by_card=self._cluster.takes_cards).keys() - removal.causes
            removal.held_back = {key: found[key] for key in unsent}
        removal.causes = {key: text for key, text in found.items() if key not in removal.held_back}
        if is_decided or not removal.held_back:
            removal.held_since = None
        elif not removal.held_since:
            removal.held_since = trail.now()
            trail.record(
                RemovalEvent.HELD_BACK,
                f"{removal} stays in service in {TITLES[self._cluster.scheduler]}, because the cap "
                "on automatic removals is reached",
                actor=trail.SYSTEM,
                node=removal.node_id,
                gpus=gpus_of(removal.held_back),
                reason=reason_of(removal.held_back),
            )

    def _use_room(self, removal: Removal, uses_room: bool) -> None:
        if uses_room != removal.uses_room:
            self._room -= uses_room - removal.uses_room
            removal.uses_room = uses_room

    def _act(self, removal: Removal, has_new_causes: bool, refusal: str) -> None:
        """Gives it a new action, unless the last one still does what is wanted."""
        last, withheld = removal.action, actions.withholding(self._cluster, refusal)
        if last and last.state == State.WAITING and withheld:
            actions.finish(last, *withheld)
            self._changed.add(removal.node_id)
        is_rehearsed = (
            last and last.state == State.DRY_RUN and self._cluster.dry_run and not refusal
        )
        if not (removal.causes or removal.was_sent or (is_rehearsed and has_new_causes)):
            _drop_action(removal)
            return
        is_released = last and last.is_withheld and last.state != (withheld and withheld[0])
        is_overruled = removal.standing == Standing.PUT_BACK
        if (not last or has_new_causes or is_released) and not is_overruled:
            gpus = [] if removal.is_whole else removal.gpus or (last.gpus if last else [])
            _drop_action(removal)
            removal.action = actions.new(
                Kind.TAKE_OUT if removal.causes else Kind.GIVE_BACK,
                self._cluster,
                removal.node,
                actor=trail.SYSTEM,
                reason=removal.reason,
                gpus=gpus,
                refusal=refusal,
            )


def _decided(removal: Removal) -> list[object]:
    return [getattr(removal, name) for name in _DECIDED]


def _is_over(removal: Removal) -> bool:
    return not (removal.causes or removal.held_back or removal.was_sent)


def _drop_action(removal: Removal) -> None:
    if removal.action:
        actions.finish(removal.action, State.SUPERSEDED, "It was no longer wanted.")
    removal.action = None

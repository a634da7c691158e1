"""Taking a node out of service in Nomad, which has no way to withhold a single device.

Nomad does not record who made a node ineligible, but it keeps the node's last events, each with
its Raft index. So a mark holds the index of our change, and any later event about eligibility or a
drain is a person's.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from typing import NotRequired, TypedDict

import msgspec

from gpuledger.integrations.mirrors.acting import MirrorCluster
from gpuledger.integrations.mirrors.endpoints import endpoint_of
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.nomad import stops
from gpuledger.integrations.nomad.client import Client, connect, segment
from gpuledger.integrations.nomad.reading import UNREADABLE
from gpuledger.integrations.nomad.replies import Reply
from gpuledger_common import bulk
from inventory.models import Node
from scheduling.acting.clusters import Memo, Outcome, Standing
from scheduling.models.acting import Removal, SchedulerAction

ELIGIBLE, INELIGIBLE = "eligible", "ineligible"
MADE_INELIGIBLE = "Node marked as ineligible for scheduling"
MADE_ELIGIBLE = "Node marked as eligible for scheduling"
EVENTS_KEPT = 10
# After a crash, a change counts as ours only if Nomad made it this soon after we sent it.
TAKES_EFFECT_WITHIN = timedelta(seconds=10)
GONE = "Nomad no longer has the node {}."
WORDS = {
    Standing.IN_SERVICE: "{} is eligible in Nomad.",
    Standing.PUT_BACK: "Someone made {} eligible in Nomad again.",
    Standing.OURS: "gpuledger made {} ineligible in Nomad.",
    Standing.THEIRS: "{} is ineligible in Nomad, which may be someone else's doing, so gpuledger "
    "will not make it eligible.",
}


class Event(Reply):
    message: str
    subsystem: str
    timestamp: datetime
    create_index: int


class NodeState(Reply):
    scheduling_eligibility: str
    create_index: int
    modify_index: int
    events: list[Event] | None = None


class Changed(Reply):
    index: int  # 0 if the node was so already


class Mark(TypedDict):
    created: int  # a node that was purged registers again under its id, as eligible
    index: int  # up to here, nobody else has touched it
    sent_at: NotRequired[float]  # until we know whether our change took effect
    is_taken_over: NotRequired[bool]


class NomadCluster(MirrorCluster):
    def names(self, nodes: Sequence[Node]) -> dict[str, str]:
        rows = self.mirror.nodes.order_by("is_up", "modify_index").values_list("node", "remote_id")
        its = bulk.filter_in(rows, "node", [node.name for node in nodes])
        return {str(name): id for name, id in its}

    def take_out(self, removal: Removal, memo: Memo) -> Outcome:
        with self._connected() as client:
            found = [_take_out(client, id, memo) for id in self._ids(removal)]
        return _outcome(removal, found)

    def give_back(self, removal: Removal, memo: Memo) -> Outcome:
        with self._connected() as client:
            found = [_give_back(client, id, memo) for id in sorted({*self._ids(removal), *memo})]
        if not any(found):
            return Outcome(Standing.IN_SERVICE, GONE.format(removal.node))
        standing = Standing.THEIRS if Standing.THEIRS in found else Standing.IN_SERVICE
        return Outcome(standing, WORDS[standing].format(removal.node))

    def look(self, removal: Removal, memo: Memo) -> Outcome:
        with self._connected() as client:
            found = [_standing(_read(client, id), id, memo) for id in self._ids(removal)]
        return _outcome(removal, found)

    def stop(self, action: SchedulerAction, memo: Memo) -> str:
        return stops.stop(self.mirror, action, memo)

    def restart(self, action: SchedulerAction, memo: Memo) -> str:
        return stops.restart(self.mirror, action, memo)

    def _ids(self, removal: Removal) -> list[str]:
        """A machine can be in Nomad twice, as after its data folder is wiped."""
        rows = self.mirror.nodes.filter(node=removal.node).order_by("-is_up", "-modify_index")
        return list(rows.values_list("remote_id", flat=True))

    @contextmanager
    def _connected(self) -> Iterator[Client]:
        with connect(endpoint_of(self.mirror)) as client:
            yield client


def _outcome(removal: Removal, found: Sequence[Standing | None]) -> Outcome:
    """Of a machine's records in Nomad, the one that takes work the most freely counts."""
    for standing, words in WORDS.items():
        if standing in found:
            return Outcome(standing, words.format(removal.node))
    raise MirrorError(GONE.format(removal.node))


def _take_out(client: Client, id: str, memo: Memo) -> Standing | None:
    node = _read(client, id)
    if (standing := _standing(node, id, memo)) in (Standing.OURS, Standing.THEIRS) or not node:
        return standing
    sent_at = datetime.now(UTC).timestamp()  # the real time, to compare with Nomad's
    memo[id] = Mark(created=node.create_index, index=_latest_index(node), sent_at=sent_at)
    memo.save()
    try:
        index = _set(client, id, INELIGIBLE)
    except MirrorError:
        # Settle at once whether it took effect, before a person can do the same.
        with suppress(MirrorError):
            if _standing(_read(client, id), id, memo) == Standing.OURS:
                return Standing.OURS
        raise
    if not index:
        del memo[id]
        return Standing.THEIRS
    memo[id] = Mark(created=node.create_index, index=index)
    return Standing.OURS


def _give_back(client: Client, id: str, memo: Memo) -> Standing | None:
    standing = _standing(_read(client, id), id, memo)
    if standing == Standing.OURS:
        _set(client, id, ELIGIBLE)
    memo.pop(id, None)
    return standing


def _standing(node: NodeState | None, id: str, memo: Memo) -> Standing | None:
    """Whose the node's state is. The mark is brought up to date, or dropped if it is void."""
    mark: Mark | None = memo.pop(id, None)
    if not node:
        return None
    is_eligible = node.scheduling_eligibility == ELIGIBLE
    if mark and "sent_at" in mark:
        mark = _confirmed(node, mark)
    if not mark or mark["created"] != node.create_index:
        return Standing.IN_SERVICE if is_eligible else Standing.THEIRS
    changes, was_theirs = _changes(node, mark), mark.get("is_taken_over")
    if is_eligible:
        # The end of a drain makes a node eligible too, which says nothing about its cards.
        is_meant = not was_theirs and [each.message for each in changes] == [MADE_ELIGIBLE]
        return Standing.PUT_BACK if is_meant else Standing.IN_SERVICE
    if was_theirs or changes or _has_gap(node, mark):
        memo[id] = mark | {"is_taken_over": True}
        return Standing.THEIRS
    memo[id] = mark | {"index": _latest_index(node)}
    return Standing.OURS


def _confirmed(node: NodeState, mark: Mark) -> Mark | None:
    """The mark of a change whose answer we never stored, if that change took effect."""
    deadline = datetime.fromtimestamp(mark["sent_at"], UTC) + TAKES_EFFECT_WITHIN
    first = next(iter(_changes(node, mark)), None)
    if not first or first.message != MADE_INELIGIBLE or first.timestamp > deadline:
        return None
    return None if _has_gap(node, mark) else Mark(created=mark["created"], index=first.create_index)


def _changes(node: NodeState, mark: Mark) -> list[Event]:
    return [
        event
        for event in node.events or ()
        if event.create_index > mark["index"]
        and (event.subsystem == "Drain" or event.message in (MADE_ELIGIBLE, MADE_INELIGIBLE))
    ]


def _has_gap(node: NodeState, mark: Mark) -> bool:
    """Whether Nomad may have dropped events that we never saw."""
    events = node.events or []
    return len(events) >= EVENTS_KEPT and events[0].create_index > mark["index"]


def _latest_index(node: NodeState) -> int:
    return max([node.modify_index, *(event.create_index for event in node.events or ())])


def _read(client: Client, id: str) -> NodeState | None:
    response = client.get(f"/v1/node/{segment(id)}")
    if response.status == 404 and b"node not found" in response.body:
        return None
    try:
        return msgspec.json.decode(client.checked(response).body, type=NodeState)
    except UNREADABLE:
        raise client.error(f"did not answer with the node {id}. Check the URL") from None


def _set(client: Client, id: str, eligibility: str) -> int:
    """Returns the Raft index of the change."""
    right, body = Mirror.Right.CORDON, {"NodeID": id, "Eligibility": eligibility}
    response = client.write(right, "POST", f"/v1/node/{segment(id)}/eligibility", body)
    try:
        return msgspec.json.decode(client.accepted(response, right).body, type=Changed).index
    except UNREADABLE:
        raise client.error("did not answer as Nomad's API does. Check the URL") from None

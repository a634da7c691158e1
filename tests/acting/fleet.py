"""Faults to order, and a scheduler that is kept in memory, for tests of the decisions alone."""

from audit import trail
from gpuledger_agent import wire
from inventory.health import faults
from inventory.models import Gpu, Node
from inventory.signals import nodes_changed
from scheduling.acting import actions, outbox, removals
from scheduling.acting.clusters import Cluster, Outcome, Standing, TryAgain

WHOLE = "the whole node"


def fault(uuid, xid=79):
    """Stores what a poll does when the card has reported this Xid."""
    with trail.write_transaction():
        card = Gpu.objects.get(uuid=uuid)
        health = wire.Health(uuid, xids={xid: card.health.xids.get(xid, 0) + 1})
        assert faults.take_health(card.node, [health], actor="agent")
        nodes_changed.send(Node, names=[card.node_id])


class Scheduler(Cluster):
    name, scheduler = "mirror:test", "kubernetes"

    def __init__(self):
        self.dry_run, self.may, self.room = False, True, 1
        self.out = {}  # what we have out, by node
        self.theirs = set()  # the nodes that a person has out
        self.unreachable = set()
        self.meanwhile = None  # called once, while the next change is on its way

    def has(self, node):
        return True

    def cap(self):
        return self.room

    def refusals(self, power, nodes):
        return {} if self.may else {node.name: "It may not." for node in nodes}

    def take_out(self, removal, memo):
        self._change(removal)
        if removal.node_id not in self.theirs:
            by_card = self.takes_cards and not removal.is_whole
            self.out[removal.node_id], memo["had"] = removal.gpus if by_card else WHOLE, True
        return self.look(removal, memo)

    def give_back(self, removal, memo):
        self._change(removal)
        self.out.pop(removal.node_id, None)
        memo.clear()
        return self.look(removal, memo)

    def look(self, removal, memo):
        if removal.node_id in self.unreachable:
            raise TryAgain("It cannot be reached.")
        if removal.node_id in self.theirs:
            return Outcome(Standing.THEIRS, "A person has it out.")
        if removal.node_id in self.out:
            return Outcome(Standing.OURS, "It is out.")
        if memo.pop("had", False):
            return Outcome(Standing.PUT_BACK, "A person put it back.")
        return Outcome(Standing.IN_SERVICE, "It is in service.")

    def _change(self, removal):
        assert (self.may, self.dry_run) == (True, False)
        if removal.node_id in self.unreachable:
            raise TryAgain("It cannot be reached.")
        happening, self.meanwhile = self.meanwhile, None
        if happening:
            happening()


def states(api):
    """Each node's removal, once the worker has caught up with settings and with the scheduler."""
    removals.sweep()
    with trail.write_transaction():
        actions.look_soon(Node.objects.values_list("name", flat=True))
    outbox.send_due()
    return {e["name"]: e["removal"]["state"] for e in api.items("/nodes") if e["removal"]}


def history(api, node="n1"):
    """Oldest first."""
    rows = sorted(api.items(f"/scheduler-actions?node={node}"), key=lambda each: int(each["id"]))
    return [(each["kind"], each["state"]) for each in rows]

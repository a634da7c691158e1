"""Agents that run as Kubernetes pods, whose cluster says which node each is on."""

from dataclasses import dataclass, replace
from datetime import timedelta

from django.db.models import Q, QuerySet

from accounts.roles import Actor
from audit import trail
from gpuledger_common import ledger_time
from gpuledger_common.errors import Conflict, Forbidden
from inventory import ingest
from inventory.events import NodeEvent
from inventory.models import Agent, Node
from inventory.readers.validation import check_node_name
from inventory.selectors import stored_spellings

REJOIN_PAUSE = timedelta(seconds=10)  # so that a faulty pod cannot flood the trail
# How long a cluster may take to install a new node's driver, or to delete a node that has gone.
SETTLING = timedelta(minutes=15)


@dataclass(frozen=True, kw_only=True)
class Pod(Actor):
    """A pod that may join as the node that its cluster says it runs on, and do nothing else."""

    cluster: str  # the mirror's name
    cluster_node: str
    addresses: frozenset[str]  # the node's

    def require_agent(self, agent: Agent, address: str) -> None:
        """An agent of another mirror must be at this node's address, or its key may be a copy."""
        is_here = agent.cluster == self.cluster or agent.address == address
        if not (is_here and agent.cluster_node == self.cluster_node):
            raise Forbidden(f"That ticket is not of this pod's node, {self.cluster_node}.")

    def require_node(self, name: str) -> None:
        if name != self.cluster_node:
            raise Forbidden(f"This pod runs on {self.cluster_node}, and can join as no other node.")

    def require_address(self, address: str) -> None:
        """This makes a copy of the pod's token useless on any other machine."""
        if address not in self.addresses:
            raise Forbidden(
                f"{address} is not an address that Kubernetes lists for {self.cluster_node}: "
                f"{', '.join(sorted(self.addresses)) or 'it lists none'}."
            )


def free_name(pod: Pod) -> str:
    """The ledger's name for the pod's node. Raises a refusal if the pod may not take it now."""
    if own := Agent.objects.filter(cluster=pod.cluster, cluster_node=pod.cluster_node).first():
        _refuse_rejoining(own)
        return own.node_id
    name, node = _live_node(pod.cluster_node)
    if node and _cluster_of(node) not in ("", pod.cluster):  # two clusters may use one name
        name, node = _live_node(f"{pod.cluster_node}.{pod.cluster}")
    if node:
        _refuse_other_node(node, pod)
    return name


@trail.write_transaction()
def change_mirror(identity: str, pod: Pod) -> None:
    """Follows a chart that was given a mirror of another name."""
    if not (agent := Agent.objects.filter(identity=identity).exclude(cluster=pod.cluster).first()):
        return
    if other := Agent.objects.filter(cluster=pod.cluster, cluster_node=pod.cluster_node).first():
        raise Conflict(f"{other} is {pod.cluster_node} in the mirror {pod.cluster} already.")
    trail.record(
        NodeEvent.EDITED,
        f"{agent} now joins through the mirror {pod.cluster}",
        actor=pod.name,
        node=agent.node_id,
        before={"cluster": agent.cluster},
        after={"cluster": pod.cluster},
    )
    agent.cluster = pod.cluster
    agent.save(update_fields=["cluster"])


def _live_node(name: str) -> tuple[str, Node | None]:
    check_node_name(name)
    name = stored_spellings([name]).get(name, name)
    live = Node.objects.exclude(state=Node.State.RETIRED).select_related("agent")
    return name, live.filter(name=name).first()


def _cluster_of(node: Node) -> str:
    return (node.agent.cluster if hasattr(node, "agent") else "") or node.mirror


def _refuse_rejoining(agent: Agent) -> None:
    if agent.revoked_at and not agent.may_be_replaced:
        raise Conflict(f"The certificate of {agent} was revoked. Have an operator readmit it.")
    if agent.renewed_at and timedelta() <= ledger_time.now() - agent.renewed_at < REJOIN_PAUSE:
        raise Conflict(f"{agent} joined just now. Try again in a few seconds.")


def _refuse_other_node(node: Node, pod: Pod) -> None:
    if hasattr(node, "agent"):
        if not node.agent.may_be_replaced:
            raise Conflict(
                f"There is a node named {node} already, with another agent. If the pod replaces "
                "that agent, stop the agent and have an operator readmit the node."
            )
    elif node.is_declared or node.mirror != pod.cluster:
        raise Conflict(
            f"There is a node named {node} already, which is not of the mirror {pod.cluster}. "
            "If it is this machine, have an operator retire it."
        )


@trail.requires_write
def write_off_former_machine(node: Node, machine: str, *, actor: str) -> None:
    """A cloud gives a node's name to another machine, whose lack of the old cards is no fault."""
    former = Agent.objects.filter(node=node).values_list("machine", flat=True).first()
    if former and machine and former != machine and node.fingerprint:
        emptied = replace(node.fingerprint, gpus=(), unreadable=())
        ingest.apply_fingerprints({node: emptied}, actor=actor)
        node.gpus.update(written_off=True)


def silent_agents(cluster: str) -> QuerySet[Agent]:
    """The cluster's pods whose nodes do not answer polls."""
    return Agent.objects.filter(cluster=cluster, node__state=Node.State.STALE)


def settling() -> Q:
    """The pods that joined or answered so lately that their nodes may be coming or going."""
    since = ledger_time.now() - SETTLING
    return ~Q(cluster="") & Q(Q(read_at__gt=since) | Q(renewed_at__gt=since), revoked_at=None)

"""Joining: an agent gets its certificate, listens, and is enrolled once we have reached it."""

from dataclasses import asdict

from django.core import signing
from django.db.models import Max

from accounts.roles import Actor, Role
from audit import trail
from audit.models import Event
from gpuledger_agent import wire
from gpuledger_agent.wire_enrolment import Enrol, Join
from gpuledger_common import ledger_time
from gpuledger_common.errors import Conflict, Gone
from inventory import local_users
from inventory.enrolment import addresses, certificates, pods, takeover
from inventory.enrolment.authority import authority
from inventory.enrolment.renewal import agent_for_ticket, new_identity, ticket_digest
from inventory.events import NodeEvent
from inventory.models import Agent, Node
from inventory.nodes import set_labels, start_afresh
from inventory.polling.schedule import HAND_OVER
from inventory.readers.validation import check_labels, check_node_name
from inventory.selectors import stored_spellings
from inventory.signals import nodes_changed

TICKET_SALT = "gpuledger.enrol"
VOUCHED_BY_TOKEN = "An admin made its join token for that."


def issue_credentials(*, request: Join, actor: Actor) -> wire.Credentials:
    actor.require(Role.AGENT)
    check_node_name(request.name)
    if isinstance(actor, pods.Pod):
        actor.require_node(request.name)
    _free_name(request.name, actor)
    identity = new_identity()
    life = certificates.NODE_LIFE if request.renews else certificates.UNRENEWED_LIFE
    certificate, key = authority().issue_node(identity, life)
    ticket = signing.dumps([request.name, identity], salt=TICKET_SALT)
    return wire.Credentials(ticket, authority().certificate_pem, certificate, key)


def enrol_node(*, request: Enrol, peer_address: str, actor: Actor) -> str:
    actor.require(Role.AGENT)
    check_labels(request.labels)
    address = request.advertise or peer_address
    endpoint = addresses.checked(
        addresses.Endpoint(address, request.port, request.machine, request.instance)
    )
    if isinstance(actor, pods.Pod):
        actor.require_address(endpoint.address)
    if known := agent_for_ticket(request.ticket):
        if isinstance(actor, pods.Pod):
            actor.require_agent(known, endpoint.address)
        addresses.follow(known, endpoint, actor=actor.name, was_told=True)
        if isinstance(actor, pods.Pod) and actor.cluster != known.cluster:
            pods.change_mirror(known.identity, actor)
        if actor.vouches:
            _vouch_for_known(known, actor)
        return known.node_id
    name, identity = _read_ticket(request.ticket)
    if isinstance(actor, pods.Pod):
        actor.require_node(name)
        name = pods.free_name(actor)
    name = _as_stored(name)
    _refuse_spent_identity(name, identity)
    first_reply = addresses.call_back(name, identity, endpoint)
    agent = Agent(node_id=name, identity=identity, ticket_digest=ticket_digest(request.ticket))
    agent.address, agent.port, agent.machine = endpoint.address, endpoint.port, endpoint.machine
    if isinstance(actor, pods.Pod):
        agent.cluster, agent.cluster_node = actor.cluster, actor.cluster_node
        agent.renewed_at = ledger_time.now()
    _enrol(agent, request, first_reply, actor)
    return agent.node_id


@trail.write_transaction()
def _vouch_for_known(agent: Agent, actor: Actor) -> None:
    if node := Node.objects.filter(agent__identity=agent.identity).first():
        local_users.vouch(node, VOUCHED_BY_TOKEN, actor.name)
        nodes_changed.send(Node, names=[node.name])


@trail.write_transaction()
def set_agent_address(*, name: str, address: str, port: int, actor: Actor) -> None:
    actor.require(Role.OPERATOR)
    endpoint = addresses.checked(addresses.Endpoint(address, port))
    addresses.store(addresses.agent_of(name), endpoint, actor.name)


def _read_ticket(ticket: str) -> tuple[str, str]:
    try:
        name, identity = signing.loads(ticket, salt=TICKET_SALT)
    except signing.BadSignature as error:
        raise Gone("This server did not issue that ticket. Join again.") from error
    return name, identity


def _as_stored(name: str) -> str:
    """The stored spelling of the name, since host names ignore case."""
    return stored_spellings([name]).get(name, name)


def _free_name(name: str, actor: Actor) -> str:
    """The name that the node gets. Raises a refusal if this caller may not take it."""
    if isinstance(actor, pods.Pod):
        return pods.free_name(actor)
    name = _as_stored(name)
    agent = Agent.objects.filter(node=name).first()
    if agent and not agent.may_be_replaced:
        raise Conflict(
            f"There is a node named {name} already. If this is that node, re-imaged or "
            "revoked, have an operator readmit it (in the admin, or with POST "
            f"/api/v1/nodes/{name}/readmit), then try again. If not, give another --name."
        )
    return name


def _refuse_spent_identity(name: str, identity: str) -> None:
    if Event.objects.filter(node=name, kind=NodeEvent.JOINED, after__contains=identity).exists():
        raise Gone(f"That certificate of {name} was retired, revoked or replaced. Join again.")


@trail.write_transaction()
def _enrol(agent: Agent, request: Enrol, first_reply: bytes, actor: Actor) -> None:
    name = agent.node_id = _as_stored(agent.node_id)
    if Agent.objects.filter(identity=agent.identity).exists():
        return  # An earlier try enrolled this agent, and the answer was lost.
    _refuse_spent_identity(name, agent.identity)
    name = agent.node_id = _free_name(name, actor)
    replaced = Agent.objects.filter(node=name).values("identity", "address", "port").first()
    node = Node.objects.filter(name=name).first() or Node.new(name, trail.now())
    start_afresh([node], actor=actor.name)
    if isinstance(actor, pods.Pod):
        pods.write_off_former_machine(node, agent.machine, actor=actor.name)
    local_users.end_vouch(node, "A new agent took its place.", actor.name)
    labels, how = request.labels, "joined again" if replaced else "joined"
    if node.is_declared:
        labels = takeover.take_over(node, first_reply, labels, actor=actor.name)
        how = "was declared, and its agent joined"
    # Nothing is placed on the node until its first poll.
    node.source, node.state, node.fresh_until = Node.Source.AGENT, Node.State.STALE, None
    if not replaced:
        set_labels(node, labels)
    node.save()
    agent.next_poll_at = trail.now() + HAND_OVER * request.hands_over
    if replaced:
        agent.save(update_fields=Agent.ENROLMENT_FIELDS)
    else:
        agent.number = Agent.objects.aggregate(last=Max("number", default=0))["last"] + 1
        agent.save(force_insert=True)
    where = {"identity": agent.identity, "address": agent.address, "port": agent.port}
    trail.record(
        NodeEvent.JOINED,
        f"{name} {how} from {agent.address}",
        actor=actor.name,
        node=name,
        before=replaced,
        after={**where, **asdict(node.labels)},
    )
    if actor.vouches:
        local_users.vouch(node, VOUCHED_BY_TOKEN, actor.name)
    nodes_changed.send(Node, names=[name])

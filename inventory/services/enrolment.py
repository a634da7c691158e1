"""Joining: an agent gets its certificate, listens, and is enrolled once we have reached it."""

import ipaddress
import re
import secrets
from contextlib import suppress
from dataclasses import asdict

from django.core import signing
from django.utils import timezone

from accounts.roles import Actor, Role
from audit import trail
from audit.models import Event
from audit.refusals import Conflict, Gone, Invalid
from gpuledger_agent import wire
from inventory import transport
from inventory.authority import authority
from inventory.models import Agent, Node
from inventory.readers.validation import check_labels, check_node_name
from inventory.services.nodes import set_labels
from inventory.signals import nodes_changed

TICKET_SALT = "gpuledger.enrol"
HOST_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")


def issue_credentials(*, name: str, actor: Actor) -> wire.Credentials:
    actor.require(Role.AGENT)
    check_node_name(name)
    _refuse_taken_name(name)
    identity = f"{secrets.token_hex(16)}.node.gpuledger.invalid"
    certificate, key = authority().issue_node(identity)
    ticket = signing.dumps([name, identity], salt=TICKET_SALT)
    return wire.Credentials(ticket, authority().certificate_pem, certificate, key)


def enrol_node(*, request: wire.EnrolRequest, peer_address: str, actor: Actor) -> str:
    actor.require(Role.AGENT)
    try:
        name, identity = signing.loads(request.ticket, salt=TICKET_SALT)
    except signing.BadSignature as error:
        raise Gone("This server did not issue that ticket. Join again.") from error
    address = request.advertise or peer_address
    check_labels(request.labels)
    _check_address(address, request.port)
    _refuse_retired_identity(name, identity)
    _call_back(transport.Poll(name, identity, address, request.port, 0, timezone.now()))
    with trail.writing():
        if Agent.objects.filter(identity=identity).exists():
            _move_agent(name, address, request.port, actor)
        else:
            _refuse_retired_identity(name, identity)
            _enrol(Agent(name, identity, address, request.port), request.labels, actor)
    return str(name)


@trail.writing()
def set_agent_address(*, name: str, address: str, port: int, actor: Actor) -> None:
    actor.require(Role.OPERATOR)
    _check_address(address, port)
    _move_agent(name, address, port, actor)


def _check_address(address: str, port: int) -> None:
    if not 0 < port < 2**16:
        raise Invalid(f"The agent's port must be from 1 to 65535, not {port}.")
    with suppress(ValueError):
        if not getattr(ipaddress.ip_address(address), "scope_id", None):
            return
    if not HOST_NAME.fullmatch(address):
        raise Invalid(f"{address[:100]!r} is not a host name or an IP address. Give it bare.")


def _refuse_taken_name(name: str) -> None:
    if Node.objects.filter(name=name).exclude(state=Node.State.RETIRED).exists():
        raise Conflict(
            f"There is a node named {name} already. Join with another --name, or, if this machine "
            "replaces it, have an operator retire that node first."
        )


def _refuse_retired_identity(name: str, identity: str) -> None:
    joined = Event.objects.filter(node=name, kind="node.joined", after__contains=identity)
    if joined.exists() and not Agent.objects.filter(identity=identity).exists():
        raise Gone(f"{name} was retired, and its certificate with it. Join again.")


def _call_back(poll: transport.Poll) -> None:
    [[answer]] = transport.ask([poll])
    if answer.error:
        raise Conflict(
            f"{answer.error} The server must be able to connect to the agent: open that port to "
            "it, or give an address that it can reach with --advertise."
        )


def _enrol(agent: Agent, labels: wire.Labels, actor: Actor) -> None:
    name = agent.node_id
    _refuse_taken_name(name)
    node = Node.objects.filter(name=name).first() or Node(name=name, created_at=trail.now())
    # Nothing is placed on it until its first poll.
    node.source, node.state = Node.Source.AGENT, Node.State.STALE
    set_labels(node, labels)
    node.save()
    agent.next_poll_at = trail.now()
    agent.save(force_insert=True)
    trail.record(
        "node.joined",
        f"{name} joined from {agent.address}",
        actor=actor.name,
        node=name,
        after={"identity": agent.identity, **_endpoint(agent), **asdict(labels)},
    )
    nodes_changed.send(Node, names=[name])


def _move_agent(name: str, address: str, port: int, actor: Actor) -> None:
    if not (agent := Agent.objects.filter(node=name).first()):
        raise Conflict(f"{name} has no agent, so it has no address.")
    before = _endpoint(agent)
    agent.address, agent.port, agent.next_poll_at = address, port, trail.now()
    agent.save(update_fields=["address", "port", "next_poll_at"])
    if before != (after := _endpoint(agent)):
        summary = f"{name} is now polled at {address}:{port}"
        trail.record(
            "node.edited", summary, actor=actor.name, node=name, before=before, after=after
        )


def _endpoint(agent: Agent) -> dict[str, object]:
    return {"address": agent.address, "port": agent.port}

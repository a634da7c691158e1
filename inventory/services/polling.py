"""Deciding which agents to poll, and what their answers change."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from hashlib import sha256
from math import ceil
from zlib import crc32

import msgspec
from django.conf import settings
from django.utils import timezone

from accounts.roles import Actor, Role
from audit import bulk, trail
from audit.refusals import Conflict
from gpuledger_agent import wire
from inventory import transport
from inventory.models import Agent, Node
from inventory.readers.errors import ReadError
from inventory.readers.validation import check_fingerprint
from inventory.selectors import get_node
from inventory.services import ingest
from inventory.signals import nodes_changed

FRESH_INTERVALS = 3
MAX_ERROR = 500
MIN_CLAIM = 100
POLLED_FIELDS = ("poll_applied", "read_at", "reply_digest", "error", "version", "contested")


def claim_due_nodes() -> list[str]:
    """The nodes to poll now. Each is given to one caller, and booked for its next turn."""
    due = Agent.objects.filter(next_poll_at__lte=timezone.now()).only("pk")
    if not due.exists():
        return []
    # After an outage all are due at once. Twice the usual pace catches up without a stampede.
    usual = Agent.objects.count() * settings.TICK_SECONDS / settings.POLL_SECONDS
    with trail.writing():
        agents = list(due.order_by("next_poll_at")[: max(MIN_CLAIM, ceil(2 * usual))])
        for agent in agents:
            agent.next_poll_at = _next_turn(agent.pk, trail.now())
        bulk.update(agents, ["next_poll_at"])
    return [agent.pk for agent in agents]


def _next_turn(name: str, now: datetime) -> datetime:
    # Each node has its own moment in the interval, so that polls stay spread after an outage.
    interval = settings.POLL_SECONDS
    phase = crc32(name.encode()) / 2**32 * interval
    return now + timedelta(seconds=interval - (now.timestamp() - phase) % interval)


def poll_nodes(names: Sequence[str]) -> None:
    for answers in transport.ask(number_polls(names)):
        apply_answers(answers)


def poll_node_now(*, name: str, actor: Actor) -> Node:
    actor.require(Role.OPERATOR)
    node = get_node(name)
    if node.source != Node.Source.AGENT or node.state == Node.State.RETIRED:
        what = node.state if node.state == Node.State.RETIRED else node.source
        raise Conflict(f"{node} is {what}, so it has no agent to poll.")
    poll_nodes([name])
    if error := Agent.objects.filter(node=node).values_list("error", flat=True).first():
        raise Conflict(f"The poll of {node} failed. {error}")
    return get_node(name)


@trail.writing()
def number_polls(names: Sequence[str]) -> list[transport.Poll]:
    agents = list(Agent.objects.filter(node__in=names))
    for agent in agents:
        agent.polls_sent += 1
    bulk.update(agents, ["polls_sent"])
    return [
        transport.Poll(
            each.pk, each.identity, each.address, each.port, each.polls_sent, trail.now()
        )
        for each in agents
    ]


@trail.writing()
def apply_answers(answers: Sequence[transport.Answer]) -> None:
    with_nodes = Agent.objects.select_related("node").defer("node__fingerprint_json")
    agents = with_nodes.in_bulk([answer.poll.node for answer in answers])
    applied: list[Agent] = []
    changed: set[str] = set()
    for answer in answers:
        poll, agent = answer.poll, agents.get(answer.poll.node)
        # The node may have been retired, joined anew or polled again while this was under way.
        if agent and agent.identity == poll.identity and poll.number > agent.poll_applied:
            applied.append(agent)
            changed |= _apply(agent, answer)
    bulk.update(applied, POLLED_FIELDS)
    bulk.update([agent.node for agent in applied], ["state", "fresh_until"])
    if changed:
        nodes_changed.send(Node, names=sorted(changed))


def _apply(agent: Agent, answer: transport.Answer) -> set[str]:
    """Returns the nodes for which more than the time changed."""
    affected: set[str] = set()
    agent.poll_applied = answer.poll.number
    digest = sha256(answer.body).hexdigest()
    before = (agent.node.state, agent.error, agent.reply_digest, agent.contested)
    agent.error = answer.error
    # A contested GPU may have been given up by the other node since.
    if not agent.error and (digest != agent.reply_digest or agent.contested):
        try:
            affected = _take_reply(agent, answer.body)
            agent.reply_digest = digest
        except ReadError as error:
            agent.error = _printable(str(error))
    if agent.error:
        _set_state(agent.node, None, agent.error)
    else:
        agent.read_at = answer.poll.sent_at
        lifetime = timedelta(seconds=FRESH_INTERVALS * settings.POLL_SECONDS)
        _set_state(agent.node, trail.now() + lifetime, "")
    after = (agent.node.state, agent.error, agent.reply_digest, agent.contested)
    return affected if before == after else affected | {agent.node_id}


def _take_reply(agent: Agent, body: bytes) -> set[str]:
    try:
        reply = msgspec.json.decode(body, type=wire.PollReply)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ReadError(f"The agent's reply could not be read: {error}") from error
    agent.version = _printable(reply.agent_version)[:200]
    if reply.error or not reply.fingerprint:
        raise ReadError(reply.error or "The agent sent no fingerprint.")
    check_fingerprint(reply.fingerprint)
    node = agent.node
    agent.contested = ingest.owners_elsewhere({node.name: reply.fingerprint})
    fingerprint = ingest.without(reply.fingerprint, agent.contested)
    if fingerprint == node.fingerprint:
        return set()
    actor, summary = f"agent:{node}", f"{node} sent a new fingerprint"
    trail.record("node.fingerprinted", summary, actor=actor, node=node.name)
    return ingest.apply_fingerprints({node: fingerprint}, actor=actor)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text[:MAX_ERROR])


def _set_state(node: Node, fresh_until: datetime | None, reason: str) -> None:
    state = Node.State.READY if fresh_until else Node.State.STALE
    if state != node.state:
        trail.record(
            f"node.{state}",
            f"{node} is {state}",
            actor=trail.SYSTEM,
            node=node.name,
            before={"state": node.state},
            after={"state": state},
            reason=reason,
        )
    node.state, node.fresh_until = state, fresh_until


def expire_overdue_nodes() -> None:
    """Inside writing(): marks stale the nodes that have gone three intervals without a poll."""
    rows = bulk.fetch("SELECT name, state FROM inventory_node WHERE fresh_until <= %s", trail.now())
    overdue = [Node(name=name, state=state) for name, state in rows]
    for node in overdue:
        _set_state(node, None, f"No poll has succeeded for {FRESH_INTERVALS} intervals.")
    if overdue:
        bulk.update(overdue, ["state", "fresh_until"])
        nodes_changed.send(Node, names=[node.name for node in overdue])

"""Applying one agent's reply. A part with the same bytes as last time is not read again."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import msgspec

from audit import trail
from gpuledger_agent import wire
from gpuledger_agent.digests import digest_of
from gpuledger_agent.observation import COMPUTE, Observation
from inventory import ingest
from inventory.events import NodeEvent
from inventory.health import faults
from inventory.models import Agent, Gpu, LastObservation, Node
from inventory.polling import uuid_conflicts
from inventory.readers import reply
from inventory.readers.text import ReadError
from inventory.readers.validation import MAX_NAME, MAX_TEXT

_NO_OBSERVATION = digest_of(b"null")


@dataclass
class ReplyChanges:
    affected: set[str] = field(default_factory=set)  # nodes whose inventory changed
    is_observed: bool = False
    is_observation_new: bool = False
    readings: list[wire.Reading] = field(default_factory=list)
    in_use: dict[str, bool | None] | None = None  # by UUID; None if nothing has changed
    news: msgspec.Raw = field(default_factory=msgspec.Raw)  # empty if there is none


def known_parts(agent: Agent) -> str:
    """The digest of the parts that the agent may leave out of its reply.

    An agent that reports another node's GPU must send everything, so that the conflict can end.
    """
    return "" if agent.contested else agent.reply_digest


def take_brief_reply(agent: Agent, body: bytes, changes: ReplyChanges) -> None:
    """Applies a reply that has only readings, because the other parts have not changed."""
    parts = reply.split(body)
    _take_agent(agent, parts, changes)
    changes.is_observed = agent.reply_digest.split(":")[1] != _NO_OBSERVATION
    changes.readings, changes.news = reply.read_readings(parts.readings), parts.news


def take_reply(
    agent: Agent, body: bytes, agents: uuid_conflicts.BatchAgents, changes: ReplyChanges
) -> None:
    """Applies a full reply. `changes` may be partly filled in even if this raises a ReadError."""
    parts = reply.split(body)
    _take_agent(agent, parts, changes)
    digest = digest_of(*map(bytes, (parts.fingerprint, parts.observation, parts.health)))
    fingerprint, observation, health = digest.split(":")
    had_fingerprint, had_observation, had_health = (agent.reply_digest or "::").split(":")
    # Health is read first, so that nothing is stored from a reply that is then refused.
    cards = reply.read_health(parts.health) if health != had_health else None
    if parts.error:
        _take_health(agent, cards or [], changes)
        raise ReadError(parts.error)
    is_new = fingerprint != had_fingerprint or uuid_conflicts.may_have_ended(agent, agents)
    if is_new:
        _take_fingerprint(agent, reply.read_fingerprint(parts.fingerprint), agents, changes)
    if is_new or cards:
        _take_health(agent, cards or reply.read_health(parts.health), changes)
    if is_new or observation != had_observation:
        _take_observation(agent.node, parts, changes)
    changes.is_observed, changes.readings = (
        parts.has_observation,
        reply.read_readings(parts.readings),
    )
    agent.reply_digest, changes.news = digest, parts.news


def _take_agent(agent: Agent, parts: reply.Parts, changes: ReplyChanges) -> None:
    agent.version = reply.printable(parts.agent_version, MAX_NAME)
    if (parts.starts_jobs, parts.drains_slurm) != (agent.starts_jobs, agent.drains_slurm):
        agent.starts_jobs, agent.drains_slurm = parts.starts_jobs, parts.drains_slurm
        agent.save(update_fields=["starts_jobs", "drains_slurm"])
        changes.affected.add(agent.node_id)


def _take_fingerprint(
    agent: Agent,
    reported: wire.Fingerprint,
    agents: uuid_conflicts.BatchAgents,
    changes: ReplyChanges,
) -> None:
    node, actor = agent.node, f"agent:{agent}"
    fingerprints = uuid_conflicts.settle(agent, reported, agents)
    if fingerprints[node] != ingest.as_reported(node):
        summary = f"{node} sent a new fingerprint"
        trail.record(NodeEvent.FINGERPRINTED, summary, actor=actor, node=node.name)
        changes.affected |= ingest.apply_fingerprints(fingerprints, actor=actor)


def _take_health(agent: Agent, cards: list[wire.Health], changes: ReplyChanges) -> None:
    if faults.take_health(agent.node, cards, actor=f"agent:{agent}"):
        changes.affected.add(agent.node_id)


def _take_observation(node: Node, parts: reply.Parts, changes: ReplyChanges) -> None:
    # Absent GPUs are included, because another scheduler may still have handed one out.
    gpus = Gpu.objects.filter(node=node)
    rows = list(gpus.values_list("uuid", "present", "mig_enabled", "reported_fault"))
    changes.in_use = {uuid: None for uuid, present, _, _ in rows if present}
    if not parts.has_observation:
        return
    last = LastObservation.objects.filter(node=node).first()
    try:
        observation = reply.read_observation(parts.observation, {row[0] for row in rows})
    except ReadError as error:
        observation = _blind_observation(
            reply.printable(str(error), MAX_TEXT // 2), changes.in_use, last
        )
    lost = {uuid: fault for uuid, present, _, fault in sorted(rows) if present and fault}
    observation = replace(observation, unlisted=lost | observation.unlisted)
    usable = [uuid for uuid, present, is_split, _ in rows if present and not is_split]
    changes.in_use |= _use_of(usable, observation)
    text = msgspec.json.encode(observation).decode()
    if not last or last.observation_json != text:
        LastObservation(node_id=node.name, observation_json=text).save()
        changes.is_observation_new = True


def _blind_observation(
    cause: str, gpus: Mapping[str, object], last: LastObservation | None
) -> Observation:
    """Stands in for an unusable observation. It proves no workload or scheduler to be gone."""
    why = f"{cause.rstrip('.')}. See that the agent is the server's version, and read its log."
    watches = last.observation.watches if last else ()
    return Observation(
        complete=False,
        blind_spots=(why,),
        unlisted=dict.fromkeys(sorted(gpus), why),
        watches=tuple(replace(each, assignments=None, error=why, excused=()) for each in watches),
    )


def _use_of(uuids: list[str], observation: Observation) -> dict[str, bool | None]:
    use: dict[str, bool | None] = {}
    if observation.complete:
        use = {uuid: False for uuid in uuids if uuid not in observation.unlisted}
    for process in (each for workload in observation.workloads for each in workload.processes):
        # A graphics client may be a desktop or a render, so utilisation must tell.
        if process.gpu in use and not use[process.gpu]:
            use[process.gpu] = process.kind == COMPUTE or None
    return use

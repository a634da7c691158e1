"""Decides whether a handed-over instance must leave, and why. It reads and writes nothing."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpuledger.integrations.nomad import replies
from gpuledger.integrations.nomad.handover.offers import uuids_of
from gpuledger.integrations.nomad.handover.registered import Allocation as NomadAllocation
from gpuledger.integrations.nomad.handover.registered import Found
from inventory.readers.reply import printable
from scheduling.handover.instances import nomad_id_of
from scheduling.models import Allocation, HandedInstance, Handover
from scheduling.models.handover import OfferedNode

Ending = Allocation.Ending
MAX_OBSTACLES = 300  # characters
MAX_REFUSALS = 10  # since each try keeps cards from other jobs
LATE = "Nomad did not place it in time."
REFUSED = "Nomad kept refusing it."
# That is how Nomad objects to a job. A refused token, or a proxy's 502, says nothing about the job.
_OBJECTION = "answered with HTTP status 500"
CARD_DIED = "One of its GPUs is out of service."


class Departure(NamedTuple):
    ending: Ending
    reason: str
    exit_code: int | None = None
    is_late: bool = False  # Nomad did not place it in time, for a cause that we cannot see


class LateTry(NamedTuple):
    node: str
    was_refused: bool


@dataclass(frozen=True)
class Facts:
    handover: Handover
    found: Found
    listed: Mapping[str, replies.Allocation]  # by id; only the mirror's listing has the cards
    offers: Mapping[str, OfferedNode]  # by node
    dead: Collection[str]  # our allocations that have a dead card
    # Once its time to be placed has run out: by group, the earlier tries that did too.
    late_tries: Mapping[str, Sequence[LateTry]] | None
    is_forgotten: bool  # it is a batch job that Nomad may have run, and has no trace of


def counterpart(instance: HandedInstance, found: Found) -> NomadAllocation | None:
    """The first allocation of its group. Any later one is a replacement that we do not want."""
    id = nomad_id_of(instance.allocation.binding)
    return next((each for each in found.of_group(instance.group) if id in ("", each.id)), None)


def ended_by_itself(theirs: replies.Allocation) -> bool:
    return theirs.has_ended and theirs.client_status != "lost" and not theirs.is_stopping


def outcome(instance: HandedInstance, facts: Facts) -> Departure | None:
    """How its work ended, if nothing stopped it."""
    theirs = counterpart(instance, facts.found)
    if not (theirs and ended_by_itself(theirs)):
        return None
    if facts.handover.is_service and instance.pk in facts.dead:
        return Departure(Ending.WITHDRAWN, CARD_DIED)
    if theirs.client_status == "complete":
        return Departure(Ending.FINISHED, "It completed in Nomad.", 0)
    # The reason is public, and the event's own message may quote the job.
    how = replies.Outcome(task_states=theirs.task_states)
    what = f" ({printable(how.failure, MAX_OBSTACLES)})" if how.failure else ""
    command = f"nomad alloc status -namespace={facts.handover.namespace} {theirs.id}"
    reason = f"It failed in Nomad{what}, and `{command}` says more."
    return Departure(Ending.FINISHED, reason, how.exit_code or 1)


def departure(instance: HandedInstance, facts: Facts) -> Departure | None:
    """For an instance that is wanted, and whose job has not been stopped in Nomad."""
    if theirs := counterpart(instance, facts.found):
        return _of_placed(instance, theirs, facts)
    if facts.is_forgotten:
        return Departure(
            Ending.LOST, "Nomad may have run and forgotten it, so it is not sent again."
        )
    if instance.allocation.binding:
        return _cut_short(facts, Ending.LOST, "Nomad no longer lists its allocation.")
    if cause := _obstacle(instance.allocation, facts):
        return Departure(Ending.WITHDRAWN, cause)
    if facts.late_tries is None:
        return None
    if _OBJECTION not in facts.handover.error:
        return Departure(Ending.WITHDRAWN, _with_cause(LATE, instance, facts), is_late=True)
    tries = sum(each.was_refused for each in facts.late_tries[instance.group]) + 1
    reason = f"{_with_cause(REFUSED, instance, facts)} That was try {tries} of {MAX_REFUSALS}."
    return Departure(Ending.WITHDRAWN if tries < MAX_REFUSALS else Ending.LOST, reason, None, True)


def _of_placed(
    instance: HandedInstance, theirs: replies.Allocation, facts: Facts
) -> Departure | None:
    if theirs.client_status == "lost":
        return _cut_short(facts, Ending.LOST, "Nomad has lost its node.")
    if theirs.is_stopping:
        return _cut_short(facts, Ending.STOPPED, "Nomad stopped its allocation.")
    listed = facts.listed.get(theirs.id)
    if listed and uuids_of(listed) != set(instance.allocation.uuids):
        return Departure(Ending.WITHDRAWN, "Nomad gave it other GPUs than it was pinned to.")
    if facts.handover.is_service and instance.pk in facts.dead:
        return Departure(Ending.WITHDRAWN, CARD_DIED)
    return None


def _cut_short(facts: Facts, ending: Ending, reason: str) -> Departure:
    """A service is placed anew. A batch job may have had effects, so it is not run again."""
    return Departure(Ending.WITHDRAWN if facts.handover.is_service else ending, reason)


def _obstacle(allocation: Allocation, facts: Facts) -> str:
    """Why Nomad cannot place it where it is pinned, if that is known."""
    node = allocation.node_id
    if facts.found.is_taken:
        return "A job that is not ours has its ID in Nomad."
    if allocation.id in facts.dead:
        return CARD_DIED
    if not (offer := facts.offers.get(node)):
        return f"The mirror {facts.handover.via} no longer offers {node}."
    if offer.unavailable:
        return f"{node} is {offer.unavailable}."
    for uuid in allocation.uuids:
        if uuid in offer.withheld or uuid not in offer.uuids:
            return f"{uuid} is {offer.withheld.get(uuid, 'not listed by Nomad')}."
    return ""


def _with_cause(what: str, instance: HandedInstance, facts: Facts) -> str:
    # The reason is public, and Nomad's words may quote the job.
    if instance.allocation.job.private:
        return what
    obstacles = facts.found.obstacles(instance.group)
    said = f" It says: {printable('; '.join(obstacles), MAX_OBSTACLES)}." if obstacles else ""
    return f"{what}{said} {facts.handover.error}".strip()

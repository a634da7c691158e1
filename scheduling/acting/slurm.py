"""Takes Slurm's nodes out of service, each through its own agent."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from urllib.parse import urlencode

import msgspec
from django.conf import settings

from gpuledger_agent.observation import SLURM
from gpuledger_agent.wire import DRAIN, DRAIN_PATH, LOOK, UNDRAIN, DrainReply
from gpuledger_common import bulk
from inventory.models import Agent, Node
from inventory.polling import transport
from inventory.readers.reply import printable
from scheduling.acting.clusters import (
    Cluster,
    Memo,
    Outcome,
    Power,
    Standing,
    TryAgain,
    default_cap,
)
from scheduling.models.acting import Removal

WAIT_SECONDS = 20  # longer than the agent waits for scontrol, so that its own error gets through
MAX_TEXT = 300
_WAS_OURS = "was_ours"
_NO_FLAG = "To allow that, install the node's agent with --drain-slurm."
_NO_STOPS = "gpuledger does not stop Slurm's jobs."


def clusters() -> Iterator[Cluster]:
    yield SlurmCluster()


class SlurmCluster(Cluster):
    """Agents do not say which Slurm they belong to, so all share one cap and one dry run."""

    name = scheduler = SLURM
    look_every = timedelta(seconds=30)  # nothing tells us when a person lifts a drain

    def __init__(self) -> None:
        self.dry_run = settings.SLURM_DRY_RUN

    def has(self, node: Node) -> bool:
        return node.source == Node.Source.AGENT

    def cap(self) -> int:
        chosen: int | None = settings.SLURM_MAX_REMOVALS
        if chosen is not None:
            return chosen
        nodes = Node.objects.filter(scheduler=SLURM).exclude(state=Node.State.RETIRED)
        return default_cap(nodes.count())

    def refusals(self, power: Power, nodes: Sequence[Node]) -> dict[str, str]:
        names = [node.name for node in nodes]
        if power == Power.STOP:
            return dict.fromkeys(names, _NO_STOPS)
        draining = Agent.objects.filter(drains_slurm=True).values_list("node", flat=True)
        allowed = set(bulk.filter_in(draining, "node", names))
        return {name: _NO_FLAG for name in names if name not in allowed}

    def take_out(self, removal: Removal, memo: Memo) -> Outcome:
        query = urlencode({"reason": removal.reason[:MAX_TEXT]})
        outcome = _outcome(_ask(removal, DRAIN, f"{DRAIN_PATH}?{query}"), memo)
        if outcome.standing == Standing.IN_SERVICE:
            raise TryAgain("Slurm accepted the drain, but does not show it.")
        return outcome

    def give_back(self, removal: Removal, memo: Memo) -> Outcome:
        node = _ask(removal, UNDRAIN, DRAIN_PATH)
        if node.is_ours:
            raise TryAgain(
                f"{node.name} is {node.state} in Slurm, so it stays drained until it is up, or "
                "until a person resumes it."
            )
        return _outcome(node, memo)

    def look(self, removal: Removal, memo: Memo) -> Outcome:
        was_ours, node = memo.get(_WAS_OURS), _ask(removal, LOOK, DRAIN_PATH)
        outcome = _outcome(node, memo)
        if was_ours and outcome.standing == Standing.IN_SERVICE:
            return Outcome(Standing.PUT_BACK, f"Someone has resumed {node.name} in Slurm.")
        return outcome


def _outcome(node: DrainReply, memo: Memo) -> Outcome:
    memo[_WAS_OURS] = node.is_ours
    if node.is_ours:
        return Outcome(Standing.OURS, f"gpuledger drained {node.name} in Slurm.")
    if node.is_theirs:
        why = f" ({node.reason})" if node.reason else ""
        text = f"Slurm or a person has {node.name} out of service{why}, and that is left alone."
        return Outcome(Standing.THEIRS, text)
    return Outcome(Standing.IN_SERVICE, f"{node.name} is in service in Slurm.")


def _ask(removal: Removal, method: str, target: str) -> DrainReply:
    agent = Agent.objects.filter(node=removal.node_id, revoked_at=None).first()
    if not agent:
        raise TryAgain(f"The certificate of {removal.node_id} is revoked. Readmit the node.")
    try:
        body = transport.call(agent, method, target, seconds=WAIT_SECONDS)
        sent = msgspec.json.decode(body, type=DrainReply)
    except transport.CallError as error:
        raise TryAgain(str(error)) from error
    except (msgspec.MsgspecError, UnicodeError) as error:
        raise TryAgain("The agent's answer cannot be read. Upgrade the agent.") from error
    if sent.error:
        raise TryAgain(printable(sent.error, MAX_TEXT))
    name, state, reason = (printable(e, MAX_TEXT) for e in (sent.name, sent.state, sent.reason))
    return DrainReply(name, state, reason, sent.is_ours, sent.is_theirs)

import random
from contextlib import suppress

from celery import shared_task

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.kubernetes import lookups
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_agent.observation import KUBERNETES
from gpuledger_common.errors import Conflict
from inventory.enrolment import pods
from inventory.nodes import retire_node
from scheduling.external import allocations as external_allocations

MAX_LOOKUPS = 50  # in each cluster at each turn


@shared_task
def retire_departed_nodes() -> None:
    """Retires each node whose pod has stopped answering and whose Node object has gone."""
    for mirror in Mirror.objects.filter(kind=Mirror.Kind.KUBERNETES):
        if not mirror.problem:
            with suppress(MirrorError):  # the mirror's next sync reports it
                _retire_departed(mirror)


def _retire_departed(mirror: Mirror) -> None:
    silent = dict(pods.silent_agents(mirror.name).values_list("cluster_node", "identity"))
    # Chosen at random, so that nodes which stay down do not keep others from their turn.
    names = random.sample(list(silent), min(len(silent), MAX_LOOKUPS))
    for name in lookups.missing_nodes(mirror, names) if names else ():
        with suppress(Conflict):  # it holds work that is not Kubernetes', and stays stale
            _retire(mirror, silent[name])


@trail.write_transaction()
def _retire(mirror: Mirror, identity: str) -> None:
    """Does nothing if the agent has answered or joined again since the cluster was asked."""
    if agent := pods.silent_agents(mirror.name).filter(identity=identity).first():
        reason = f"The cluster {mirror} no longer has the node {agent.cluster_node}."
        # Only the agent's polls would have ended those that came from the device plugin.
        left = external_allocations.live(KUBERNETES, [agent.node_id])
        external_allocations.end(list(left.values()), actor=mirror.actor, reason=reason)
        retire_node(name=agent.node_id, reason=reason, actor=Actor(mirror.actor, Role.OPERATOR))

import random
from collections import defaultdict
from contextlib import suppress

from celery import shared_task

from gpuledger.integrations.kubernetes import lookups
from gpuledger.integrations.mirrors.errors import MirrorError
from gpuledger.integrations.mirrors.models import Mirror
from inventory.enrolment import pods

MAX_LOOKUPS = 50  # in each cluster at each turn


@shared_task
def retire_departed_nodes() -> None:
    """Retires each node whose pod has stopped answering and whose Node object has gone."""
    silent = defaultdict[str, dict[str, str]](dict)
    for cluster, name, identity in pods.silent_agents().values_list(
        "cluster", "cluster_node", "identity"
    ):
        silent[cluster][name] = identity
    for mirror in Mirror.objects.filter(name__in=silent, kind=Mirror.Kind.KUBERNETES):
        if mirror.problem:
            continue
        identities = silent[mirror.name]
        # Chosen at random, so that nodes which stay down do not keep others from their turn.
        names = random.sample(list(identities), min(len(identities), MAX_LOOKUPS))
        with suppress(MirrorError):  # the mirror's next sync reports it
            if gone := lookups.missing_nodes(mirror, names):
                departed = [identities[name] for name in gone]
                pods.retire_departed(identities=departed, actor_name=mirror.actor)

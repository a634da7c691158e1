import random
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
    for mirror in Mirror.objects.filter(kind=Mirror.Kind.KUBERNETES):
        if not mirror.problem:
            with suppress(MirrorError):  # the mirror's next sync reports it
                _retire_departed(mirror)


def _retire_departed(mirror: Mirror) -> None:
    silent = dict(pods.silent_agents(mirror.name).values_list("cluster_node", "identity"))
    # Chosen at random, so that nodes which stay down do not keep others from their turn.
    names = random.sample(list(silent), min(len(silent), MAX_LOOKUPS))
    if names and (gone := lookups.missing_nodes(mirror, names)):
        identities = [silent[name] for name in gone]
        pods.retire_departed(cluster=mirror.name, identities=identities, actor_name=mirror.actor)

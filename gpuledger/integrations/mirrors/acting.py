"""A mirror as a cluster in which bad cards are taken out of service and work is stopped."""

from collections.abc import Iterator, Sequence

from django.db.models import QuerySet

from audit import trail
from gpuledger.integrations.mirrors.errors import NotAllowed
from gpuledger.integrations.mirrors.kinds import kind_of
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger_common import bulk
from inventory.models import Node
from scheduling.acting import actions, removals
from scheduling.acting.clusters import Cluster, Power
from scheduling.models.acting import Removal, SchedulerAction


class MirrorCluster(Cluster):
    def __init__(self, mirror: Mirror) -> None:
        self.mirror = mirror
        self.name, self.scheduler, self.dry_run = mirror.actor, mirror.kind, mirror.dry_run
        self.error = mirror.problem

    def has(self, node: Node) -> bool:
        return node.mirror == self.mirror.name

    def keeps(self, retired: Node) -> bool:
        return self.mirror.nodes.filter(node=retired).exists()  # retiring clears `Node.mirror`

    def cap(self) -> int:
        return self.mirror.removal_cap(Node.objects.filter(mirror=self.mirror.name).count())

    def hides_second_cordon(self, removal: Removal) -> bool:
        return True

    def refusals(self, power: Power, nodes: Sequence[Node]) -> dict[str, str]:
        try:
            self.mirror.require(power)
        except NotAllowed as refusal:
            return {node.name: str(refusal) for node in nodes}
        return {}

    def names(self, nodes: Sequence[Node]) -> dict[str, str]:
        rows = self.mirror.nodes.order_by("is_up", "modify_index")
        its = bulk.filter_in(rows, "node", [node.name for node in nodes])
        return {str(row.node_id): row.description.name for row in its}


def find_clusters() -> Iterator[Cluster]:
    return (kind_of(mirror).cluster(mirror) for mirror in Mirror.objects.all())


def held(mirror: Mirror) -> list[str]:
    """A sentence for each node that we have out of service there."""
    ours = Removal.objects.held_in(mirror.actor).exclude(node__state=Node.State.RETIRED)
    rows, cluster = (
        list(ours.select_related("node").order_by("node")),
        kind_of(mirror).cluster(mirror),
    )
    names = cluster.names([each.node for each in rows])
    return [
        f"{each} is out of service (`{cluster.undo_command(each, names[each.node_id])}`)."
        for each in rows
        if each.node_id in names
    ]


@trail.requires_write
def abandon(mirror: Mirror, *, actor: str) -> None:
    removals.abandon(mirror.actor, actor=actor)


@trail.requires_write
def on_edit(mirror: Mirror) -> None:
    """Acts on its rights, cap and dry run as they are now, and tries again what had failed."""
    actions.retry_now(mirror.actor)
    removals.review(removals.to_sweep())


def latest_actions(mirror: Mirror, limit: int) -> QuerySet[SchedulerAction]:
    return SchedulerAction.objects.filter(cluster=mirror.actor).order_by("-id")[:limit]

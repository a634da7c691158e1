"""Which of the ledger's nodes each of Nomad's is. GPUs decide that, never names."""

from collections.abc import Sequence

from audit import trail
from gpuledger.integrations.nomad.models import Mirror, MirroredNode
from inventory import ingest
from inventory.events import NodeEvent
from inventory.models import Node
from inventory.nodes import set_labels, start_afresh
from inventory.polling.uuid_conflicts import is_same_machine, uuids_of
from inventory.selectors import stored_spellings


class Matcher:
    """Inside a write. It changes nodes in memory only, and lists those for the caller to store."""

    def __init__(self, mirror: Mirror, rows: Sequence[MirroredNode]) -> None:
        self._mirror = mirror
        self._homes = ingest.owners({uuid for row in rows for uuid in row.uuids})
        names = {name for row in rows for name in (row.node_id, *_names(row)) if name}
        self._nodes = Node.objects.with_fingerprints().in_bulk(
            sorted({*names, *self._homes.values()})
        )
        self._taken = {name.lower() for name in stored_spellings(names)}  # in another case
        self._founders: dict[str, MirroredNode] = {}
        self.new: list[Node] = []
        self.changed: list[Node] = []

    def match(self, row: MirroredNode) -> None:
        row.warning = ""
        if row.node_id and self._still_is(row, self._nodes[row.node_id]):
            return
        node = self._with_its_gpus(row)
        if node and node.mirror not in ("", self._mirror.name):
            row.warning = f"{node} is left out, since the mirror {node.mirror} has its GPUs."
            node = None
        elif node and not node.mirror:
            self._claim(node, row)
            self.changed.append(node)
        elif not node and row.uuids:
            node = self._found(row)
        row.node_id = node.name if node else None

    def _still_is(self, row: MirroredNode, node: Node) -> bool:
        if node.state == Node.State.RETIRED or node.mirror != self._mirror.name:
            return not row.is_up  # one that an operator retired stays so while it is down
        ours = self._uuids(node)
        is_unknown = not (ours and row.uuids)
        return node.source == Node.Source.NOMAD or is_unknown or bool(ours & row.uuids)

    def _with_its_gpus(self, row: MirroredNode) -> Node | None:
        names = sorted({self._homes[uuid] for uuid in row.uuids if uuid in self._homes})
        nodes = (self._nodes[name] for name in names)
        return next((node for node in nodes if is_same_machine(row.uuids, self._uuids(node))), None)

    def _uuids(self, node: Node) -> set[str]:
        founder = self._founders.get(node.name)
        return founder.uuids if founder else uuids_of(node.fingerprint)

    def _found(self, row: MirroredNode) -> Node | None:
        if not (name := next(filter(self._is_free, _names(row)), None)):
            row.warning = f"{row.description.name} is left out, since other nodes have its names."
            return None
        to_store = self.changed if name in self._nodes else self.new
        node = self._nodes.setdefault(name, Node(name=name, created_at=trail.now()))
        to_store.append(node)
        self._taken.add(name.lower())
        start_afresh([node], actor=self._mirror.actor)
        node.source = Node.Source.NOMAD
        node.state = Node.State.READY if row.is_up else Node.State.STALE
        set_labels(node, row.description.labels)
        self._claim(node, row)
        self._founders[name] = row
        self._homes |= {uuid: name for uuid in row.uuids if uuid not in self._homes}
        return node

    def _is_free(self, name: str) -> bool:
        if node := self._nodes.get(name):
            return node.state == Node.State.RETIRED
        return name.lower() not in self._taken

    def _claim(self, node: Node, row: MirroredNode) -> None:
        node.mirror = self._mirror.name
        trail.record(
            NodeEvent.MIRRORED,
            f"{node} is {row.description.name} in the mirror {self._mirror}",
            actor=self._mirror.actor,
            node=node.name,
            after={"mirror": node.mirror, "nomad_id": row.nomad_id},
        )


def _names(row: MirroredNode) -> tuple[str, ...]:
    """Nomad lets nodes share a name, and another machine may have it here."""
    name = row.description.name
    return name, f"{name}-{row.nomad_id[:8]}", f"{name}-{row.nomad_id[:36]}"

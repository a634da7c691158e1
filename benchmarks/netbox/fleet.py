"""The fleet in gpuledger's database, as plain values. Import it once Django is set up."""

from collections import Counter

from benchmarks.showing.work import SOUGHT
from inventory.models import Gpu, Node, ReadingSpan
from inventory.models.telemetry import COARSE
from scheduling.models import Allocation


class Fleet:
    def __init__(self):
        self.nodes = list(Node.objects.values("name", "datacenter", "node_class"))
        gpus = Gpu.objects.order_by("node", "index", "uuid")
        self.gpus = list(gpus.values("uuid", "node", "model", "memory_mib", "serial"))
        self.names = {each["name"] for each in self.nodes}
        self.uuids = {each["uuid"] for each in self.gpus}
        self.node, self.gpu = self._with_most_to_show()
        self.model, self.text = SOUGHT[0], "ab1"
        self.on_node = {each["uuid"] for each in self.gpus if each["node"] == self.node}
        self.of_model = {each["uuid"] for each in self.gpus if each["model"] == self.model}
        self.with_text = {each for each in self.uuids if self.text in each}

    def _with_most_to_show(self):
        """The largest node that has a job and four weeks of readings, and a held GPU of it."""
        sizes = Counter(each["node"] for each in self.gpus)
        with_history = ReadingSpan.objects.filter(step=COARSE.step).values("node")
        live = Allocation.objects.filter(ended_at=None, node__in=with_history).order_by("number")
        chosen = max(live, key=lambda each: sizes[each.node_id])
        return chosen.node_id, chosen.uuids[0]

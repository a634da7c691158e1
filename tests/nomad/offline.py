"""The job reader and the engine as a backend for `cases`, with no server."""

import json

from inventory.readers.fleet import read_fleet
from scheduling.engine.admission import check_admissible
from scheduling.engine.checker import violations
from scheduling.engine.fleet import Fleet
from scheduling.engine.planner import plan
from scheduling.engine.types import Hold, Node, Request
from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError
from tests.nomad.cases import Placed, RefusedError


class OfflineBackend:
    """Every plan that it makes must also pass the checker."""

    def __init__(self):
        self._nodes, self._holds, self._fleet = [], [], Fleet()

    def declare(self, fleet):
        for description in read_fleet(json.dumps(fleet)):
            self._nodes.append(Node(description))
            self._fleet.put_node(Node(description))

    def fits(self, job, node):
        return self._plan(Request("preview", self._read(job).demand, only_node=node)).fits

    def submit(self, job):
        spec = self._read(job)
        placements = self._plan(Request(spec.name, spec.demand)).placements
        for placement in placements:
            self._holds.append(Hold(str(len(self._holds)), spec.name, spec.name, placement))
            self._fleet.hold(self._holds[-1])
        return [Placed(placement.node, placement.uuids) for placement in placements]

    def _read(self, job):
        try:
            spec = read_job(job)
            check_admissible(self._fleet, spec)
        except SpecError as error:
            raise RefusedError(str(error)) from error
        return spec

    def _plan(self, request):
        proposal = plan(self._fleet, request)
        broken = violations(self._nodes, self._holds, request, proposal.placements)
        assert not broken, broken
        return proposal

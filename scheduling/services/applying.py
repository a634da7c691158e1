"""Turning the engine's plans into allocations, in the snapshot and the database together."""

from collections import defaultdict

from audit import trail
from audit.kinds import Touches
from gpuledger_common import bulk
from scheduling.engine.types import Hold, Placement, Plan
from scheduling.models import Allocation, Job
from scheduling.services import records
from scheduling.services.snapshot import Snapshot
from scheduling.services.waiting import Waiting


class Changes:
    """The rows of one pass over the queue, gathered so that each table is written once."""

    JOB_FIELDS = ("state", "in_queue", "ended_at")

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.arrivals: dict[str, Job] = {}
        self.allocations: dict[str, list[Allocation]] = defaultdict(list)
        self._advanced: list[Job] = []

    def add_job(self, job: Job) -> Waiting:
        records.note_submitted(job)
        self.arrivals[job.id] = job
        return self._snapshot.waiting.put(job)

    def apply(self, waiting: Waiting, plan: Plan) -> None:
        for placement in plan.placements:
            self._allocate(waiting, placement)
        is_over = plan.fits and not self._snapshot.fleet.holdings.of_job(waiting.id)
        # A system job stays, for nodes that are yet to join.
        leaves_queue = is_over or (plan.fits and not waiting.shape.demand.system)
        if not (plan.placements or leaves_queue):
            return
        job = self.arrivals.get(waiting.id)
        if not job:
            self._advanced.append(job := Job(id=waiting.id, name=waiting.name, team=waiting.team))
        job.state, job.in_queue = Job.State.PLACED, not leaves_queue
        if leaves_queue:
            self._snapshot.waiting.remove(job.id)
            trail.touch(Touches.JOB, [job.id])
        if is_over:
            records.conclude(job)

    def _allocate(self, job: Waiting, placement: Placement) -> None:
        allocation = records.new_allocation(job, placement, actor=trail.SYSTEM)
        self.allocations[job.id].append(allocation)
        self._snapshot.hold(Hold(allocation.id, job.id, job.name, placement), job.team)

    def save(self) -> None:
        allocations = [each for of_job in self.allocations.values() for each in of_job]
        bulk.insert(list(self.arrivals.values()))
        bulk.update(self._advanced, self.JOB_FIELDS)
        records.insert_allocations(allocations)

"""Applies plans to the snapshot and the database together."""

from collections import defaultdict

from msgspec.structs import replace

from audit import trail
from audit.kinds import Touches
from gpuledger_common import bulk
from scheduling.engine.types import Placement, Plan
from scheduling.handover import outbox as handovers
from scheduling.lifecycle import records
from scheduling.models import Allocation, Job
from scheduling.placement.holds import Held
from scheduling.placement.requests import ends_by_from
from scheduling.placement.snapshot import Snapshot
from scheduling.placement.waiting import Waiting
from scheduling.starting import outbox


class Changes:
    """The rows of one pass over the queue, gathered so that each table is written once."""

    JOB_FIELDS = ("state", "in_queue", "ended_at", "ends_by")

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.arrivals: dict[str, Job] = {}
        self.allocations: dict[str, list[Allocation]] = defaultdict(list)
        self._advanced: list[Job] = []
        self._to_start: list[Allocation] = []
        self._to_hand_over: list[Allocation] = []

    def add_job(self, job: Job, actor: str) -> Waiting:
        records.note_submitted(job, actor)
        self.arrivals[job.id] = job
        return self._snapshot.waiting.put(job)

    def apply(self, waiting: Waiting, plan: Plan) -> None:
        if plan.placements:
            self._start_clock(waiting)
        for placement in plan.placements:
            self._allocate(waiting, placement)
        is_over = plan.fits and not self._snapshot.fleet.holdings.of_job(waiting.id)
        # A system job stays in the queue, so that it is placed on nodes that join later.
        leaves_queue = is_over or (plan.fits and not waiting.shape.demand.system)
        if not (plan.placements or leaves_queue):
            return
        job, terms = self.arrivals.get(waiting.id), waiting.terms
        if not job:
            job = Job(terms.id, name=terms.name, team=terms.team, via=terms.via)
            job.started_by_agent = terms.started_by_agent
            self._advanced.append(job)
        job.state, job.in_queue, job.ends_by = Job.State.PLACED, not leaves_queue, terms.ends_by
        if leaves_queue:
            self._snapshot.waiting.remove(job.id)
            trail.touch(Touches.JOB, [job.id])
        if is_over:
            records.conclude(job)

    def _start_clock(self, job: Waiting) -> None:
        if (ends_by := ends_by_from(self._snapshot, job, trail.now())) != job.terms.ends_by:
            job.terms = replace(job.terms, ends_by=ends_by)
            trail.touch(Touches.JOB, [job.id])

    def _allocate(self, job: Waiting, placement: Placement) -> None:
        allocation = records.new_allocation(job.terms, placement, actor=trail.SYSTEM)
        self.allocations[job.id].append(allocation)
        if job.terms.started_by_agent:
            self._to_start.append(allocation)
        elif job.terms.via:
            self._to_hand_over.append(allocation)
        self._snapshot.hold(Held(allocation.id, job.terms, allocation.number, placement))

    def save(self) -> None:
        allocations = [each for of_job in self.allocations.values() for each in of_job]
        bulk.insert(list(self.arrivals.values()))
        bulk.update(self._advanced, self.JOB_FIELDS)
        records.insert_allocations(allocations)
        outbox.order_starts(self._to_start)
        handovers.order_starts(self._to_hand_over)

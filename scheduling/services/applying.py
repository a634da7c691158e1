"""Turning the engine's plans into allocations, in the snapshot and the database together."""

from collections import defaultdict

import msgspec

from audit import bulk, trail
from scheduling.asked import asked_by
from scheduling.engine.types import Hold, Placement, Plan
from scheduling.models import Allocation, Holding, Job, new_id
from scheduling.services.snapshot import Snapshot, Waiting


class Changes:
    """The rows of one pass over the queue, gathered so that each table is written once."""

    JOB_FIELDS = ("state", "in_queue", "ended_at")

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self.arrivals: dict[str, Job] = {}
        self.allocations: dict[str, list[Allocation]] = defaultdict(list)
        self._advanced: list[Job] = []

    def add_job(self, job: Job) -> None:
        groups = job.spec.demand.groups
        job.number = trail.record(
            "job.submitted",
            f"Job {job.name} was submitted",
            actor=job.submitter,
            job=job.id,
            team=job.team,
            after={
                "name": job.name,
                "form": job.form,
                "priority": job.priority,
                "asked": {
                    group.name: {"count": group.count, "gpus": asked_by(group)} for group in groups
                },
            },
        )
        self.arrivals[job.id] = job
        self._snapshot.waiting[job.id] = Waiting.of(job)

    def apply(self, waiting: Waiting, plan: Plan) -> None:
        for placement in plan.placements:
            self._allocate(waiting, placement)
        is_over = plan.fits and not self._snapshot.fleet.holdings.of_job(waiting.id)
        # A system job stays, for nodes that are yet to join.
        leaves_queue = is_over or (plan.fits and not waiting.demand.system)
        if not (plan.placements or leaves_queue):
            return
        job = self.arrivals.get(waiting.id)
        if not job:
            self._advanced.append(job := Job(id=waiting.id, name=waiting.name, team=waiting.team))
        job.state, job.in_queue = Job.State.PLACED, not leaves_queue
        if leaves_queue:
            del self._snapshot.waiting[job.id]
        if is_over:
            conclude(job)

    def _allocate(self, job: Waiting, placement: Placement) -> None:
        id, uuids = new_id("alloc"), placement.uuids
        gpus = "1 GPU" if len(uuids) == 1 else f"{len(uuids)} GPUs"
        number = trail.record(
            "allocation.started",
            f"Job {job.name} was given {gpus} on {placement.node}",
            actor=trail.SYSTEM,
            node=placement.node,
            gpus=uuids,
            job=job.id,
            allocation=id,
            team=job.team,
        )
        allocation = Allocation(
            id=id,
            number=number,
            job_id=job.id,
            node_id=placement.node,
            placement_json=msgspec.json.encode(placement).decode(),
            started_at=trail.now(),
        )
        allocation.placement = placement
        self.allocations[job.id].append(allocation)
        self._snapshot.hold(Hold(id, job.id, job.name, placement), job.team)

    def save(self) -> None:
        allocations = [each for of_job in self.allocations.values() for each in of_job]
        bulk.insert(list(self.arrivals.values()))
        bulk.update(self._advanced, self.JOB_FIELDS)
        bulk.insert(allocations)
        bulk.insert(
            [
                Holding(allocation_id=each.id, gpu_id=uuid)
                for each in allocations
                for uuid in each.placement.uuids
            ]
        )


def conclude(job: Job) -> None:
    """Ends a job whose instances have all finished. The caller saves it."""
    failed = Allocation.objects.filter(job=job.id).exclude(exit_code=0).exists()
    job.state = Job.State.FAILED if failed else Job.State.COMPLETE
    job.ended_at = trail.now()
    summary = f"Job {job.name} {'failed' if failed else 'is complete'}"
    trail.record(f"job.{job.state}", summary, actor=trail.SYSTEM, job=job.id, team=job.team)

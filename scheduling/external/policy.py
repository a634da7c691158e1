"""What the ledger leaves to another scheduler: starting, ordering and ending that scheduler's jobs.

`Job.placed_by` and `Job.run_by` say whose job it is.
"""

from gpuledger_common.errors import Conflict
from scheduling.models import Allocation, Job


def check_may_start(job: Job) -> None:
    if job.is_run_externally:
        raise Conflict(f"Job {job.name} is {job.run_by}'s to start.")
    if job.started_by_agent:
        raise Conflict(f"Job {job.name} is started by its node's agent.")


def check_may_stop(job: Job) -> None:
    if job.is_placed_externally:
        raise _belongs_to(job.placed_by, job)


def check_may_end(job: Job) -> None:
    """Only whoever runs a job's work can say how that ended."""
    if job.is_run_externally:
        raise _belongs_to(job.run_by, job)


def check_may_change_priority(job: Job) -> None:
    if job.is_placed_externally:
        raise _belongs_to(job.placed_by, job)


def ends_when_workloads_leave(allocation: Allocation) -> bool:
    """Another scheduler's allocation ends only when that scheduler says so.

    Its containers may be absent for a while, as when the scheduler restarts them. Work that an
    agent started waits for that agent's report, which has the exit code.
    """
    job = allocation.job
    awaits_report = job.started_by_agent and allocation.exit_code is None
    return not (job.is_run_externally or awaits_report)


def _belongs_to(scheduler: str, job: Job) -> Conflict:
    return Conflict(f"Job {job.name} is run by {scheduler}, and ends when it ends there.")

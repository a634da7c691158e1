"""Submitting a job, and previewing one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from django.db import connection
from django.utils import timezone

from accounts.roles import Actor, Role
from accounts.services import check_name
from audit import trail
from audit.refusals import Forbidden, Invalid, Refusal
from inventory.selectors import get_node
from scheduling.engine.admission import check_admissible
from scheduling.engine.explain import explain
from scheduling.engine.planner import plan
from scheduling.engine.types import Explanation, Plan
from scheduling.models import Allocation, Job
from scheduling.selectors import allocations_of
from scheduling.services import queue, records
from scheduling.services import snapshot as snapshots
from scheduling.services.applying import Changes
from scheduling.services.batching import Batcher
from scheduling.services.deadlines import set_deadlines
from scheduling.services.identity import Admission, Submission
from scheduling.services.running import launch_of
from scheduling.services.terms import NO_TERMS, Terms
from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError


class Submitted(NamedTuple):
    job: Job
    reused: bool
    allocations: list[Allocation]
    explanation: Explanation | None


class Preview(NamedTuple):
    plan: Plan
    explanation: Explanation | None
    warnings: tuple[str, ...]


def submit_job(
    *,
    source: str,
    variables: Mapping[str, str] | None = None,
    team: str = "",
    replace: bool = False,
    terms: Terms = NO_TERMS,
    actor: Actor,
) -> Submitted:
    """Returns once the job is placed or queued, and that is on disk."""
    actor.require(Role.SUBMITTER)
    job = _draft(source, variables, team, actor, terms)
    if terms.launch:
        launch_of(job)
    submission = Submission(job, actor, replace)
    # A caller's own transaction must not carry other people's jobs.
    alone = replace or connection.in_atomic_block
    outcome = _submit_all([submission])[0] if alone else _batcher.submit(submission)
    if isinstance(outcome, Refusal):
        raise outcome
    return outcome


def preview_job(
    *,
    source: str,
    variables: Mapping[str, str] | None = None,
    team: str = "",
    node: str | None = None,
    actor: Actor,
) -> Preview:
    """What the job would get if it were submitted now, whatever its name."""
    actor.require(Role.VIEWER)
    job = _draft(source, variables, team, actor)
    if node is not None:
        get_node(node)
    with trail.writing():
        snapshot = queue.served_snapshot()
        if not (refusal := _inadmissible(snapshot, job)):
            job.number = trail.position().number + 1
            waiting = snapshots.Waiting.of(job)
            question = snapshot.fleet, snapshot.request(waiting, node)
            reservation = snapshot.reservation_against(waiting)
            proposal = plan(*question, reservation)
            why = None if proposal.fits else explain(*question, reservation)
            return Preview(proposal, why, job.spec.warnings)
    raise refusal


def _draft(
    source: str,
    variables: Mapping[str, str] | None,
    team: str,
    actor: Actor,
    terms: Terms = NO_TERMS,
) -> Job:
    spec = terms.applied_to(read_job(source, variables or {}))
    if team and spec.team and team != spec.team:
        raise Invalid(f"The job names the team {spec.team}, but the request names {team}.")
    team = team or spec.team or actor.team
    if team:
        check_name(team, "team")
    if team != actor.team and not actor.can(Role.OPERATOR):
        raise Forbidden(f"{actor.name} is not in the team {team}. Only operators act for any team.")
    job = records.new_job(
        spec,
        submitter=actor.name,
        team=team,
        state=Job.State.QUEUED,
        in_queue=True,
        source=source,
        variables=dict(variables or {}),
        unix_user=terms.unix_user,
        run_key=terms.run,
        submitted_at=timezone.now(),
    )
    set_deadlines(job)
    return job


def _inadmissible(snapshot: snapshots.Snapshot, job: Job) -> Refusal | None:
    try:
        check_admissible(snapshot.fleet, job.spec)
    except SpecError as error:
        return error
    return None


@trail.writing()
def _submit_all(submissions: Sequence[Submission]) -> list[Submitted | Refusal]:
    """Refusals are returned, not raised, so that they undo nothing for the others."""
    snapshot = snapshots.current()
    admission = Admission([each.job for each in submissions])
    admitted = [_inadmissible(snapshot, each.job) or admission.admit(each) for each in submissions]
    snapshot.advance()
    with snapshot.changing():
        changes = Changes(snapshot)
        for job in admission.new:
            changes.add_job(job)
        queue.serve(snapshot, changes)
        answers = [job for job in admitted if isinstance(job, Job)]
        reasons = queue.explain_waiting(snapshot, [job.id for job in answers], {})
        for job in admission.new:
            if job.id in reasons:
                records.note_waiting(job, reasons[job.id])
    earlier = [job for job in answers if job.id not in changes.arrivals]
    for job in earlier:
        job.refresh_from_db(fields=Changes.JOB_FIELDS)
    allocations = changes.allocations | allocations_of([job.id for job in earlier])
    return [
        Submitted(job, job is not each.job, allocations.get(job.id, []), reasons.get(job.id))
        if isinstance(job, Job)
        else job
        for each, job in zip(submissions, admitted, strict=True)
    ]


_batcher = Batcher(_submit_all)

"""Submitting a job, and previewing one."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from copy import copy
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

from django.db import connection

from accounts.roles import Actor, Role
from accounts.services import team_meant
from audit import trail
from gpuledger_common import ledger_time
from gpuledger_common.errors import Conflict, Forbidden, Invalid, Refusal
from inventory.selectors import get_node
from scheduling.caching import MIB
from scheduling.engine.admission import check_against, check_effort
from scheduling.engine.allowance import OutOfTime
from scheduling.engine.types import Explanation, Plan
from scheduling.handover import outbox as handovers
from scheduling.lifecycle import records, stopping
from scheduling.lifecycle.deadlines import set_deadlines
from scheduling.lifecycle.renewals import launch_of
from scheduling.models import Allocation, Job
from scheduling.placement import deferred, previews, queue, reasons
from scheduling.placement import snapshot as snapshots
from scheduling.placement.changes import Changes
from scheduling.placement.deduplication import Deduplicator, Match, Outcome, Submission
from scheduling.placement.group_commit import GroupCommit
from scheduling.placement.options import NO_OPTIONS, SubmitOptions
from scheduling.placement.snapshot import Snapshot
from scheduling.selectors import allocations_of
from scheduling.spec.handover.prepared import Prepared
from scheduling.spec.reader import read_job
from scheduling.spec.types import SpecError
from scheduling.starting import requests as starting
from scheduling.starting.reasons import amended
from scheduling.starting.requests import StartRequest
from scheduling.starting.workplaces import starting_nodes
from scheduling.turns.admission import admit

# These limits are for each submitter. A pass looks at every waiting job, and every process keeps
# the waiting jobs' requests in memory.
MAX_WAITING_JOBS = 50_000
MAX_WAITING_MIB = 64
LARGE_JOB = 32_768  # characters; a caller's larger jobs are stored one at a time

# Takes a job's text and variables, and asks the Nomad that is to run the job.
Preparer = Callable[[str, Mapping[str, str]], Prepared]


class Submitted(NamedTuple):
    job: Job
    reused: bool
    allocations: list[Allocation]
    explanation: Explanation | None


class _Stored(NamedTuple):
    submitted: Submitted
    is_complete: bool  # if false, `_finish` has work to do
    stopping: Sequence[Job]  # replaced jobs that were too large to release at once


class Preview(NamedTuple):
    plan: Plan
    explanation: Explanation | None
    warnings: tuple[str, ...]
    # What submitting would do about an earlier job of the same name or content.
    match: Match | Refusal
    held_because: str = ""  # why no agent would start it, if that was asked
    handover: Prepared | None = None

    @property
    def about_earlier_job(self) -> str:
        if isinstance(self.match, Refusal):
            return f"Submitting it would be refused. {self.match}"
        outcome, job = self.match
        if job and outcome == Outcome.REUSED:
            return (
                f"The job {job.name} ({job.id}) is the same, and is {job.state}. Submitting would "
                "give you that job, and start nothing new."
            )
        if job and outcome == Outcome.REPLACES:
            return (
                f"Submitting would first stop your live job {job.name} ({job.id}). Any GPU on "
                "which its work has been seen stays held until that work has gone."
            )
        return ""


def submit_job(
    *,
    source: str,
    variables: Mapping[str, str] | None = None,
    team: str = "",
    replace: bool = False,
    options: SubmitOptions = NO_OPTIONS,
    start: StartRequest | None = None,
    handover: Preparer | None = None,
    actor: Actor,
) -> Submitted:
    """Returns once the job is placed or queued and the transaction is on disk."""
    actor.require(Role.SUBMITTER)
    with _lock_for(actor):
        prepared = _prepared(handover, source, variables, options)
        job = _draft(source, variables, team, actor, options, prepared)
        if options.launch:
            launch_of(job)
        pending = None if prepared else starting.prepare(job, start, options, actor)
        submission = Submission(job, actor, replace, pending, prepared)
        if len(job.spec_json) > LARGE_JOB:
            return _submit(submission)
    return _submit(submission)


def _submit(submission: Submission) -> Submitted:
    # A caller's own transaction or guard must not carry other people's jobs.
    alone = submission.replace or connection.in_atomic_block or trail.is_guarded()
    outcome = _submit_all([submission])[0] if alone else _batcher.submit(submission)
    if isinstance(outcome, Refusal):
        raise outcome
    for replaced in outcome.stopping:
        stopping.finish_stops(job=replaced)
    if outcome.is_complete:
        return outcome.submitted
    with _lock_for(submission.actor):
        return _finish(outcome.submitted)


def _finish(submitted: Submitted) -> Submitted:
    """Finishes placing the job and finds why it waits, if the transaction had no time to."""
    job, allocations = submitted.job, list(submitted.allocations)
    if not submitted.reused:
        deferred.finish_placing(job.id, allocations)
    job.refresh_from_db(fields=Changes.JOB_FIELDS)
    why = reasons.explanations([job]).get(job.id)
    if why and not submitted.reused:
        with trail.write_transaction():
            records.note_waiting(job, why)
    # Reading thousands back is slow, and needless unless another writer has made or ended some.
    if submitted.reused or job.ended_at or job.allocations.count() != len(allocations):
        allocations = allocations_of([job.id])[job.id]
    return Submitted(job, submitted.reused, allocations, why)


def _lock_for(actor: Actor) -> AbstractContextManager[object]:
    """Makes a caller's jobs be read one at a time.

    Reading a job can take a second, and each thread that does so slows all the others.
    """
    with _locks_guard:
        return _locks.setdefault(actor.submitter, threading.RLock())


def preview_job(
    *,
    source: str,
    variables: Mapping[str, str] | None = None,
    team: str = "",
    node: str | None = None,
    replace: bool = False,
    options: SubmitOptions = NO_OPTIONS,
    asks_if_started: bool = False,
    handover: Preparer | None = None,
    actor: Actor,
) -> Preview:
    """What submitting would do now. If it would make no job, the plan is that of a new one."""
    # Preparing a job uses the mirror's token.
    actor.require(Role.SUBMITTER if handover else Role.VIEWER)
    with _lock_for(actor):
        prepared = _prepared(handover, source, variables, options)
        job = _draft(source, variables, team, actor, options, prepared)
        if node is not None:
            get_node(node)
        held_because = ""
        if not prepared and starting.prepare(job, None, options, actor):
            job.start_nodes = list(starting_nodes())
        elif not prepared and asks_if_started:
            held_because = starting.why_job_is_held(
                job.spec, job.source, job.variables, actor, options.node
            )
        match: Match | Refusal = Match(Outcome.NEW)
        if actor.can(Role.SUBMITTER):
            match = Deduplicator([job]).match(Submission(job, actor, replace))
        replaced = match.replaced if isinstance(match, Match) else None
        return Preview(
            *previews.preview(job, node, replaced), job.spec.warnings, match, held_because, prepared
        )


def _prepared(
    handover: Preparer | None,
    source: str,
    variables: Mapping[str, str] | None,
    options: SubmitOptions,
) -> Prepared | None:
    if handover and (options.run or options.launch or not options.start):
        raise Invalid("Nomad starts a job that has via, so it can have no run, launch or start.")
    return handover(source, variables or {}) if handover else None


def _draft(
    source: str,
    variables: Mapping[str, str] | None,
    team: str,
    actor: Actor,
    options: SubmitOptions,
    handover: Prepared | None,
) -> Job:
    spec = options.applied_to(handover.spec if handover else read_job(source, variables or {}))
    check_effort(spec.demand)
    team, own = (
        name if name in ("", actor.team) else team_meant(name) for name in (team, spec.team)
    )
    if team and own and team != own:
        raise Invalid(f"The job names the team {own}, but the request names {team}.")
    team = team or own or actor.team
    if team != actor.team and not actor.can(Role.OPERATOR):
        raise Forbidden(f"{actor.name} is not in the team {team}. Only operators act for any team.")
    job = records.new_job(
        spec,
        submitter=actor.submitter,
        owner=actor.person,
        team=team,
        state=Job.State.QUEUED,
        in_queue=True,
        source=source,
        variables=dict(variables or {}),
        unix_user=options.unix_user,
        run_key=options.run,
        booking=options.booking,
        via=handover.via if handover else "",
        submitted_at=ledger_time.now(),
    )
    admit(job, actor)
    if handover:
        handover.check(spec, job.team)  # a booking may have given it a team
    set_deadlines(job)
    return job


def _refusal_for(snapshot: Snapshot, job: Job) -> Refusal | None:
    try:
        check_against(snapshot.fleet, job.spec)
    except SpecError as error:
        return error
    return None


@trail.write_transaction()
def _submit_all(submissions: Sequence[Submission]) -> list[_Stored | Refusal]:
    """Returns refusals instead of raising them, so that one does not roll back the whole batch."""
    # Work on copies, because a failed batch is run again and must start from unchanged jobs.
    submissions = [each._replace(job=copy(each.job)) for each in submissions]
    snapshot = snapshots.current()
    deduplicator = Deduplicator([each.job for each in submissions])
    admitted = [
        _refusal_for(snapshot, each.job) or deduplicator.admit(each) for each in submissions
    ]
    _check_room_in_queue(snapshot, deduplicator.new)
    starting.store([(e.job, e.start) for e in submissions if e.start and e.job in deduplicator.new])
    handed = [(e.job, e.handover) for e in submissions if e.handover and e.job in deduplicator.new]
    handovers.store(handed)
    snapshot.advance(trail.revision())
    changes = queue.serve(snapshot, arrivals=deduplicator.new.items())
    found = {} if deduplicator.stopping else _reasons(snapshot, list(deduplicator.new))
    for job in deduplicator.new:
        if why := found.get(job.id):
            records.note_waiting(job, why)
    # A reused job may have any number of allocations, so `_finish` reads them without the lock.
    return [
        _Stored(
            Submitted(job, job is not each.job, changes.allocations[job.id], found.get(job.id)),
            is_complete=job.id in found,
            stopping=deduplicator.stopping,
        )
        if isinstance(job, Job)
        else job
        for each, job in zip(submissions, admitted, strict=True)
    ]


def _check_room_in_queue(snapshot: Snapshot, arrivals: Iterable[Job]) -> None:
    """Raises, so that the transaction rolls back and a replaced job does not stay stopped."""
    for job in arrivals:
        if snapshot.waiting.jobs_of[job.submitter] >= MAX_WAITING_JOBS:
            limit = f"{MAX_WAITING_JOBS:,} jobs"
        elif snapshot.waiting.length_of[job.submitter] >= MAX_WAITING_MIB * MIB:
            limit = f"{MAX_WAITING_MIB} MiB of requests"
        else:
            continue
        raise Conflict(
            f"{job.submitter} has {limit} in the queue, which is the limit. "
            "Stop some, or let them start."
        )


def _reasons(snapshot: Snapshot, arrivals: Sequence[Job]) -> dict[str, Explanation | None]:
    """Why each new job waits. Jobs that are still being placed or are too slow are left out."""
    found: dict[str, Explanation | None] = {}
    budget = queue.Budget(snapshot)
    for job in arrivals:
        if not (waiting := snapshot.waiting.get(job.id)):
            found[job.id] = None
        elif not (waiting.proposal or snapshot.waiting.deferral_of(waiting)):
            with suppress(OutOfTime):
                why = budget.spend(waiting, partial(reasons.why_it_waits, snapshot, waiting))
                if why or waiting.shape.demand.system:
                    found[job.id] = why
    return amended(arrivals, found)


_batcher = GroupCommit(_submit_all)
_locks_guard = threading.Lock()
_locks: WeakValueDictionary[str, AbstractContextManager[object]] = WeakValueDictionary()

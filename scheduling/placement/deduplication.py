"""Whether a submission repeats a stored job. Jobs match by name, or by content for Arvados."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from django.db.models import Count, Exists, Max, Min, OuterRef, Q, QuerySet

from accounts.roles import Actor, Role
from accounts.services import ensure_team
from audit import trail
from gpuledger_common import bulk, ledger_time
from gpuledger_common.errors import Conflict, Refusal
from scheduling.events import JobEvent
from scheduling.lifecycle import editing, records, stopping
from scheduling.models import Allocation, Finding, Job
from scheduling.spec.handover.prepared import Prepared
from scheduling.starting.requests import Pending
from scheduling.verification.rules.types import Kind

_ITS_OWN = Allocation.objects.filter(job=OuterRef("pk"))
_CUT_SHORT = (Allocation.Ending.FORCED, Allocation.Ending.STOPPED)


def is_failing(job: Job) -> bool:
    return Job.objects.filter(_failing(), pk=job.pk).exists()


def has_finished(job: Job) -> bool:
    """Whether every instance has finished, though some may hold GPUs until the next poll."""
    unfinished = Q(stopping_since=None) | Q(ending__in=Allocation.WAITS_AGAIN)
    return not (job.in_queue or job.allocations.filter(unfinished, ended_at=None).exists())


def _failing() -> Q:
    """Live jobs that cannot be counted on to complete, though the ledger has yet to end them."""
    failed = Q(exit_code__lt=0) | Q(exit_code__gt=0) | Q(ending__in=_CUT_SHORT)
    live = _ITS_OWN.filter(ended_at=None, stopping_since=None)
    gone, there = live.filter(gone_since__isnull=False), live.filter(gone_since=None)
    cut_off = Finding.objects.filter(kind=Kind.ACCESS_LOST, closed_at=None)
    return (
        Q(Exists(_ITS_OWN.filter(failed).exclude(ending__in=Allocation.WAITS_AGAIN)))
        | Q(ends_by__isnull=False, ends_by__lte=ledger_time.now())
        | Q(Exists(gone), ~Exists(there), in_queue=False)
        | Q(Exists(cut_off.filter(allocation__job=OuterRef("pk"))))
    )


def find_reusable(alike: QuerySet[Job]) -> Job | None:
    """The best job for an Arvados request to reuse.

    A complete job comes first, then a running one, then one that is placed but has not reported
    (Locked, in Arvados), then a queued one.
    """
    # The result of a run that ever drifted came from other hardware than was asked for.
    sound = alike.exclude(allocations__ever_drifted=True)
    # A job that vanished with no exit code may have left no result.
    succeeded = sound.filter(state=Job.State.COMPLETE, allocations__exit_code=0)
    if complete := succeeded.order_by("ended_at", "number").first():
        return complete
    live = list(
        sound.filter(~_failing(), ended_at=None).annotate(
            progress=Max("allocations__progress"),
            started_at=Min("allocations__started_at"),
            readings=Count("allocations__evidence"),
        )
    )
    # In Arvados, priority 0 means that nobody wants the run finished. Such a run is the last
    # choice, but it does have a GPU.
    wanted = [job for job in live if job.priority or job.state != Job.State.PLACED] or live
    if running := [job for job in wanted if job.progress is not None or job.readings]:
        return min(running, key=lambda job: (-(job.progress or 0), job.started_at, job.number))
    return min(
        wanted,
        key=lambda job: (job.state != Job.State.PLACED, -job.priority, job.number),
        default=None,
    )


class Submission(NamedTuple):
    job: Job  # not yet stored
    actor: Actor
    replace: bool
    start: Pending | None = None  # if agents are to start it
    handover: Prepared | None = None  # if a Nomad is to run it


class Outcome(StrEnum):
    NEW = "new"
    REUSED = "reused"
    REPLACES = "replaces"
    FOLLOWS = "follows"  # it takes the name of a job whose instances have all finished


class Match(NamedTuple):
    outcome: Outcome
    earlier: Job | None = None

    @property
    def replaced(self) -> Job | None:
        return self.earlier if self.outcome == Outcome.REPLACES else None


class Deduplicator:
    """Matches the submissions of one transaction against stored jobs and against each other."""

    def __init__(self, drafts: Sequence[Job]) -> None:
        # This is plain SQL because the ORM would add about a fifth to the cost of a submission.
        marks = ", ".join(["%s"] * len(drafts))
        live = f"SELECT id FROM scheduling_job WHERE name IN ({marks}) AND ended_at IS NULL"
        ours = "scheduler = '' AND (form <> 'arvados' OR run_key <> '')"
        keys = f"run_key IN ({marks})"
        names_and_keys = [*(job.name for job in drafts), *(job.run_key for job in drafts)]
        ids = [id for (id,) in bulk.fetch(f"{live} AND {ours} AND {keys}", *names_and_keys)]
        self._by_name = {_name_key(job): job for job in Job.objects.in_bulk(ids).values()}
        self.new: dict[Job, str] = {}  # with the actor that submitted each
        self.stopping: list[Job] = []  # replaced jobs that `finish_stops` must still release

    def match(self, submission: Submission) -> Match | Refusal:
        """What submitting would do. It changes nothing, so previews use it too."""
        if _goes_by_content(submission.job):
            earlier = self._by_content(submission)
            return Match(Outcome.REUSED, earlier) if earlier else Match(Outcome.NEW)
        return self._by_its_name(submission)

    @trail.requires_write
    def admit(self, submission: Submission) -> Job | Refusal:
        """Carries out the match. Returns the job that serves the submission."""
        job, actor, match = submission.job, submission.actor, self.match(submission)
        if isinstance(match, Refusal):
            return match
        outcome, earlier = match
        if earlier and outcome == Outcome.REUSED:
            return self._share(earlier, submission) if _goes_by_content(job) else earlier
        if earlier and outcome == Outcome.FOLLOWS:
            records.conclude(earlier)
            earlier.save(update_fields=["state", "ended_at"])
        elif earlier and not stopping.end_job(earlier, reason=f"Replaced by {job.id}", actor=actor):
            self.stopping.append(earlier)
        if not _goes_by_content(job):
            self._by_name[_name_key(job)] = job
        if job.team:
            job.team = ensure_team(name=job.team, actor=actor)
        job.submitted_at = trail.now()
        self.new[job] = actor.name
        return job

    def _by_its_name(self, submission: Submission) -> Match | Refusal:
        job = submission.job
        if not (earlier := self._by_name.get(_name_key(job))):
            return Match(Outcome.NEW)
        # A job with a run key matches its own retry, whatever state the job is in.
        if not job.run_key and has_finished(earlier):
            return Match(Outcome.FOLLOWS, earlier)
        is_same = (earlier.digest, earlier.team) == (job.digest, job.team)
        if is_same and (job.run_key or not is_failing(earlier)):
            return Match(Outcome.REUSED, earlier)
        if not submission.actor.may_change(earlier):
            return Conflict(f"The live job {job.name} is of the team {earlier.team}. Rename yours.")
        if not submission.replace:
            trouble = "that is failing" if is_same else "with other content"
            return Conflict(
                f"You have a live job named {job.name} ({earlier.id}) {trouble}. "
                "Rename this one, or replace that one (in the API, with ?replace=true)."
            )
        return Match(Outcome.REPLACES, earlier)

    def _by_content(self, submission: Submission) -> Job | None:
        job = submission.job
        if not job.spec.use_existing:
            return None
        # Nobody is handed a job that they could neither start nor stop.
        is_operator = submission.actor.can(Role.OPERATOR)
        criteria = {"form": job.form, "digest": job.digest, "team": job.team, "run_key": ""}
        criteria |= {} if job.team or is_operator else {"submitter": job.submitter}
        alike = Job.objects.placed_here().filter(**criteria)
        if not is_operator:
            alike = alike.filter(Q(owner__in=("", job.owner)) | Q(state=Job.State.COMPLETE))
        twins = (e for e in self.new if all(getattr(e, k) == v for k, v in criteria.items()))
        return find_reusable(alike) or next(filter(submission.actor.may_change, twins), None)

    def _share(self, earlier: Job, submission: Submission) -> Job:
        """A shared job waits no longer than its most urgent request would have."""
        job = submission.job
        if any(earlier is each for each in self.new):
            earlier.priority = max(earlier.priority, job.priority)
            return earlier
        trail.record(
            JobEvent.REUSED,
            f"Job {earlier.name} also serves the request {job.name}",
            actor=submission.actor.name,
            job=earlier.id,
            team=job.team,
        )
        if earlier.in_queue and job.priority > earlier.priority:
            editing.change_priority(earlier, job.priority, actor=submission.actor)
        return earlier


def _goes_by_content(job: Job) -> bool:
    return job.form == "arvados" and not job.run_key


def _name_key(job: Job) -> tuple[str, ...]:
    """Each `gpuledger run` has its own key, so only a retry of the same run matches its job."""
    return job.submitter, job.namespace, job.name, job.run_key

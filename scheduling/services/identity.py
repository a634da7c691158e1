"""Whether a submission is a new job, or one that we have: by name, or for Arvados by content."""

from collections.abc import Sequence
from typing import NamedTuple

from accounts.roles import Actor, Role
from accounts.services import ensure_team
from audit import trail
from gpuledger_common import bulk
from gpuledger_common.errors import Conflict, Refusal
from scheduling.events import JobEvent
from scheduling.models import Job
from scheduling.services import jobs, records, reuse


class Submission(NamedTuple):
    job: Job  # not yet stored
    actor: Actor
    replace: bool


class Admission:
    """Decides for the submissions of one transaction, which may match each other."""

    def __init__(self, drafts: Sequence[Job]) -> None:
        marks = ", ".join(["%s"] * len(drafts))
        live = f"SELECT id FROM scheduling_job WHERE name IN ({marks}) AND ended_at IS NULL"
        ours = "scheduler = '' AND (form <> 'arvados' OR run_key <> '')"
        keys = f"run_key IN ({marks})"
        names_and_keys = [*(job.name for job in drafts), *(job.run_key for job in drafts)]
        ids = [id for (id,) in bulk.fetch(f"{live} AND {ours} AND {keys}", *names_and_keys)]
        self._by_name = {_name_key(job): job for job in Job.objects.in_bulk(ids).values()}
        self.new: list[Job] = []
        self.stopping: list[Job] = []  # replaced, and left for `finish_stops`

    def admit(self, submission: Submission) -> Job | Refusal:
        job = submission.job
        by_content = job.form == "arvados" and not job.run_key
        earlier = self._by_content(submission) if by_content else self._named(submission)
        if earlier:
            return earlier
        if job.team:
            job.team = ensure_team(name=job.team, actor=submission.actor)
        job.submitted_at = trail.now()
        self.new.append(job)
        return job

    def _named(self, submission: Submission) -> Job | Refusal | None:
        job = submission.job
        earlier = self._by_name.get(_name_key(job))
        # A run's key stands for that one run, however it fares.
        if earlier and not job.run_key and reuse.has_finished(earlier):
            records.conclude(earlier)
            earlier.save(update_fields=["state", "ended_at"])
        elif earlier:
            is_same = (earlier.digest, earlier.team) == (job.digest, job.team)
            if is_same and (job.run_key or not reuse.is_failing(earlier)):
                return earlier
            if not submission.actor.owns(submitter=earlier.submitter, team=earlier.team):
                return Conflict(
                    f"The live job {job.name} is of the team {earlier.team}. Rename yours."
                )
            if not submission.replace:
                trouble = "that is failing" if is_same else "with other content"
                return Conflict(
                    f"You have a live job named {job.name} ({earlier.id}) {trouble}. "
                    "Rename this one, or replace that one (in the API, with ?replace=true)."
                )
            if not jobs.end_job(earlier, reason=f"Replaced by {job.id}", actor=submission.actor):
                self.stopping.append(earlier)
        self._by_name[_name_key(job)] = job
        return None

    def _by_content(self, submission: Submission) -> Job | None:
        job = submission.job
        if not job.spec.use_existing:
            return None
        # Nobody is handed a job that they could neither start nor stop.
        shares = job.team or submission.actor.can(Role.OPERATOR)
        among = {"form": job.form, "digest": job.digest, "team": job.team}
        among |= {"scheduler": "", "run_key": ""}
        among |= {} if shares else {"submitter": job.submitter}
        if earlier := reuse.find_reusable(Job.objects.filter(**among)):
            trail.record(
                JobEvent.REUSED,
                f"Job {earlier.name} also serves the request {job.name}",
                actor=job.submitter,
                job=earlier.id,
                team=job.team,
            )
            # A shared job waits no longer than its most urgent request would have.
            if earlier.in_queue and job.priority > earlier.priority:
                jobs.change_priority(earlier, job.priority, actor=submission.actor)
            return earlier
        for twin in self.new:
            if all(getattr(twin, name) == value for name, value in among.items()):
                twin.priority = max(twin.priority, job.priority)
                return twin
        return None


def _name_key(job: Job) -> tuple[str, ...]:
    """Each run has a key of its own, so only its own retry matches it."""
    return job.submitter, job.namespace, job.name, job.run_key

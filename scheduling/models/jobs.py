import secrets
from functools import cached_property
from typing import Self

import msgspec
from django.db import models
from django.db.models import Q

from gpuledger_agent.observation import NOMAD
from scheduling.spec.types import JobSpec


def new_id(prefix: str) -> str:
    # Random, so that a container left from another installation cannot match an allocation.
    return f"{prefix}-{secrets.token_hex(8)}"


class Jobs(models.QuerySet["Job"]):
    def placed_here(self) -> Self:
        """Leaves out the jobs whose GPUs another scheduler chose."""
        return self.filter(scheduler="")


_OWNERS = {
    "token": "the token {}",
    "agent": "the scheduler on {}",
    "mirror": "the cluster {}",
}


def owner_name(submitter: str, unix_user: str, owner: str = "") -> str:
    """Whose job it is, in plain words. A submitter is an actor, such as user:ada or agent:n1."""
    kind, _, name = submitter.partition(":")
    return owner or unix_user or _OWNERS.get(kind, "{}").format(name or submitter)


class Job(models.Model):
    """A request, and its current state."""

    class State(models.TextChoices):
        QUEUED = "queued"
        PLACED = "placed"
        COMPLETE = "complete"
        FAILED = "failed"
        STOPPED = "stopped"

    id = models.CharField(primary_key=True, max_length=40)
    number = models.BigIntegerField(unique=True, help_text="Of the event that submitted it")
    name = models.CharField(max_length=200)
    namespace = models.CharField(max_length=200)
    form = models.CharField(max_length=20)
    scheduler = models.CharField(
        max_length=20, blank=True, help_text="Set if another scheduler placed it, and we only check"
    )
    via = models.CharField(
        max_length=200, blank=True, default="", help_text="The mirror whose Nomad runs it for us"
    )
    external_id = models.CharField(max_length=500, blank=True, help_text="What groups it there")
    unix_user = models.CharField(max_length=200, blank=True)
    submitter = models.CharField(max_length=220)
    owner = models.CharField(max_length=150, blank=True, help_text="A person. Empty for a service.")
    team = models.CharField(max_length=200, blank=True)
    priority = models.FloatField()
    count = models.PositiveIntegerField(default=1, help_text="The instances that it asks for")
    preemptible = models.BooleanField(default=False)
    nvlink = models.BooleanField(default=False, help_text="It takes only GPUs that NVLink joins")
    booking = models.CharField(max_length=40, blank=True, help_text="It runs on that one's GPUs")
    started_by_agent = models.BooleanField(default=False, help_text="Its nodes start and stop it")
    start_nodes = models.JSONField(default=list, help_text="The nodes that can start it")
    state = models.CharField(max_length=20, choices=State.choices)
    in_queue = models.BooleanField(help_text="Some of it waits, or it awaits new nodes")
    source = models.TextField(help_text="As submitted. It may hold secrets.")
    variables = models.JSONField(default=dict, help_text="For its HCL. They may hold secrets.")
    private = models.BooleanField(
        default=False, help_text="What it asks for was worked out from its variables"
    )
    spec_json = models.TextField()
    digest = models.CharField(max_length=64)
    submitted_at = models.DateTimeField()
    requeued_at = models.DateTimeField(null=True, help_text="When it last went back to the queue")
    ended_at = models.DateTimeField(null=True)
    start_by = models.DateTimeField(null=True, help_text="Cleared once it is known to have started")
    time_limit = models.DurationField(null=True, help_text="From its first allocation")
    ends_by = models.DateTimeField(null=True, help_text="When its time limit or booking runs out")
    run_key = models.CharField(
        max_length=64, blank=True, help_text="Set by `gpuledger run`, which holds a lease on it"
    )
    renew_by = models.DateTimeField(null=True, help_text="When its lease becomes overdue")
    overdue_seconds = models.FloatField(default=0, help_text="Counted only while the server runs")

    objects = Jobs.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["name", "ended_at"]),
            models.Index(fields=["team", "number", "id", "state"], name="job_of_team"),
            models.Index(fields=["digest"], condition=Q(form="arvados"), name="job_reusable"),
            models.Index(
                fields=["-priority", "number", "id", "in_queue"],
                condition=Q(in_queue=True),
                name="job_in_queue",
            ),
            models.Index(fields=["external_id"], condition=~Q(external_id=""), name="job_external"),
            *(
                models.Index(
                    fields=[name],
                    condition=Q(ended_at=None, **{f"{name}__isnull": False}),
                    name=f"job_{name}",
                )
                for name in ("start_by", "ends_by", "renew_by")
            ),
            models.Index(fields=["booking"], condition=~Q(booking=""), name="job_of_booking"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["submitter", "namespace", "name", "run_key"],
                condition=Q(ended_at=None, scheduler="") & ~Q(form="arvados"),
                name="one_live_job_of_a_name",
            )
        ]

    def __str__(self) -> str:
        return self.name

    @cached_property
    def spec(self) -> JobSpec:
        return msgspec.json.decode(self.spec_json, type=JobSpec)

    @property
    def owner_name(self) -> str:
        return owner_name(self.submitter, self.unix_user, self.owner)

    @property
    def can_be_stopped(self) -> bool:
        """Whether something of ours ends the job's processes when the ledger says to."""
        return bool(self.run_key or self.started_by_agent or self.via)

    @property
    def is_foreground(self) -> bool:
        """Whether a `gpuledger run` waits for it in somebody's terminal."""
        return bool(self.run_key) and not self.started_by_agent

    @property
    def placed_by(self) -> str:
        """The other scheduler that chose the job's GPUs, or empty if the ledger chose them."""
        return self.scheduler

    @property
    def run_by(self) -> str:
        """The other scheduler that starts and ends the job's work, or empty if there is none."""
        return NOMAD if self.via else self.scheduler

    @property
    def is_placed_externally(self) -> bool:
        return bool(self.placed_by)

    @property
    def is_run_externally(self) -> bool:
        return bool(self.run_by)

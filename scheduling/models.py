import secrets
from functools import cached_property

import msgspec
from django.db import models
from django.db.models import Q
from django.utils import timezone

from inventory.models import Gpu, Node
from scheduling.drift.types import Verdict
from scheduling.engine.types import Placement
from scheduling.spec.types import JobSpec


def new_id(prefix: str) -> str:
    # Random, so that a container left from another installation cannot match an allocation.
    return f"{prefix}-{secrets.token_hex(8)}"


class Job(models.Model):
    """An immutable request, and how far it has come."""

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
    submitter = models.CharField(max_length=220)
    team = models.CharField(max_length=200, blank=True)
    priority = models.FloatField()
    state = models.CharField(max_length=20, choices=State.choices)
    in_queue = models.BooleanField(help_text="Some of it waits, or it awaits new nodes")
    source = models.TextField(help_text="As submitted. It may hold secrets.")
    spec_json = models.TextField()
    digest = models.CharField(max_length=64)
    submitted_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)

    class Meta:
        indexes = [
            models.Index(fields=["name", "ended_at"]),
            models.Index(fields=["digest"], condition=Q(form="arvados"), name="job_reusable"),
            models.Index(fields=["number"], condition=Q(in_queue=True), name="job_in_queue"),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["submitter", "namespace", "name"],
                condition=Q(ended_at=None) & ~Q(form="arvados"),
                name="one_live_job_of_a_name",
            )
        ]

    def __str__(self) -> str:
        return self.name

    @cached_property
    def spec(self) -> JobSpec:
        return msgspec.json.decode(self.spec_json, type=JobSpec)


class Allocation(models.Model):
    """One instance of a job's group on one node."""

    id = models.CharField(primary_key=True, max_length=40)
    number = models.BigIntegerField(unique=True, help_text="Of the event that started it")
    job = models.ForeignKey(Job, related_name="allocations", on_delete=models.PROTECT)
    node = models.ForeignKey(Node, related_name="allocations", on_delete=models.PROTECT)
    placement_json = models.TextField()
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True)
    exit_code = models.IntegerField(null=True, help_text="Empty while live, and if it was stopped")
    progress = models.FloatField(null=True, help_text="From 0 to 1, as it last said")
    verdict = models.CharField(max_length=20, default=Verdict.UNVERIFIED.value)
    basis = models.CharField(max_length=20, blank=True)
    verified_until = models.DateTimeField(null=True)
    ever_drifted = models.BooleanField(default=False)

    class Meta:
        indexes = [
            models.Index(fields=["verdict"], condition=Q(ended_at=None), name="allocation_live")
        ]

    def __str__(self) -> str:
        return self.id

    @cached_property
    def placement(self) -> Placement:
        return msgspec.json.decode(self.placement_json, type=Placement)

    @property
    def gpus_by_task(self) -> dict[str, list[str]]:
        return self.placement.uuids_by_task

    @property
    def current_verdict(self) -> tuple[str, str]:
        """The verdict and its basis, right even while no worker runs to expire old evidence."""
        if self.verified_until and self.verified_until <= (self.ended_at or timezone.now()):
            return Verdict.UNVERIFIED.value, ""
        return self.verdict, self.basis

    @property
    def env(self) -> dict[str, str]:
        # NVIDIA's images default to every GPU, so having none must be said.
        visible = ",".join(self.placement.uuids) or "void"
        return {"GPULEDGER_ALLOCATION": self.id, "NVIDIA_VISIBLE_DEVICES": visible}


class Holding(models.Model):
    """One GPU of one allocation. The database refuses a second live one for a GPU."""

    allocation = models.ForeignKey(Allocation, related_name="holdings", on_delete=models.PROTECT)
    gpu = models.ForeignKey(Gpu, related_name="holdings", on_delete=models.PROTECT)
    live = models.BooleanField(default=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["gpu"], condition=Q(live=True), name="one_holder")
        ]


class Evidence(models.Model):
    """A source's last reading of a task and, apart from it, its last failure to read."""

    allocation = models.ForeignKey(Allocation, related_name="evidence", on_delete=models.PROTECT)
    source = models.CharField(max_length=20)
    task = models.CharField(max_length=200, blank=True, help_text="Empty: the whole allocation")
    seen = models.JSONField(help_text="UUIDs")
    error = models.TextField(blank=True)
    author = models.CharField(max_length=220)
    taken_at = models.DateTimeField()


class Finding(models.Model):
    """One problem. It opens once, is updated in place, and closes when its cause is gone."""

    key = models.CharField(max_length=500, help_text="What it is about; unique while open")
    kind = models.CharField(max_length=20)
    severity = models.CharField(max_length=20)
    node = models.ForeignKey(Node, related_name="findings", on_delete=models.PROTECT)
    allocation = models.ForeignKey(
        Allocation, null=True, related_name="findings", on_delete=models.PROTECT
    )
    gpus = models.JSONField()
    missing = models.JSONField()
    unexpected = models.JSONField()
    summary = models.TextField()
    next_step = models.TextField()
    opened_at = models.DateTimeField()
    closed_at = models.DateTimeField(null=True, db_index=True)

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["key"], condition=Q(closed_at=None), name="opens_once")
        ]

    def __str__(self) -> str:
        return self.summary

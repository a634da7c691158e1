from datetime import datetime
from functools import cached_property
from typing import Self, TypedDict

import msgspec
from django.db import models
from django.db.models import F, Q
from django.db.models.functions import Cast, Coalesce

from gpuledger_common import ledger_time
from inventory.models import Gpu, Node
from scheduling.engine.types import Placement
from scheduling.models.jobs import Job
from scheduling.verification.rules.types import Allocated, Reading, Verdict

read_placement = msgspec.json.Decoder(Placement).decode
# The part of its card that a holding has, for a query of holdings.
FRACTION = Coalesce(
    Cast("memory_mib", models.FloatField()) / F("card_mib"), 1.0, output_field=models.FloatField()
)


class Subjects(TypedDict):
    node: str
    job: str
    allocation: str
    team: str


class Allocations(models.QuerySet["Allocation"]):
    def placed_here(self) -> Self:
        """Leaves out the allocations whose GPUs another scheduler chose."""
        return self.filter(job__scheduler="")

    def run_here(self) -> Self:
        """Leaves out the allocations that another scheduler starts and ends."""
        return self.filter(job__scheduler="", job__via="")

    def placed_by(self, scheduler: str) -> Self:
        return self.filter(job__scheduler=scheduler)


class Allocation(models.Model):
    """One instance of a job's group on one node."""

    class Ending(models.TextChoices):
        FINISHED = "finished"
        STOPPED = "stopped"
        GONE = "gone"  # its container left, and nobody said how
        FORCED = "forced"
        LOST = "lost"  # its node rebooted, or systemd stopped it
        PREEMPTED = "preempted"
        DECLINED = "declined"  # `gpuledger run` found its GPUs busy or faulty
        WITHDRAWN = "withdrawn"  # Nomad did not place it, or its node or card died

    # Its instance goes back to the queue.
    WAITS_AGAIN = (Ending.PREEMPTED, Ending.DECLINED, Ending.WITHDRAWN)

    id = models.CharField(primary_key=True, max_length=40)
    number = models.BigIntegerField(unique=True, help_text="Of the event that started it")
    job = models.ForeignKey(
        Job, related_name="allocations", on_delete=models.PROTECT, db_index=False
    )
    node = models.ForeignKey(
        Node, related_name="allocations", on_delete=models.PROTECT, db_index=False
    )
    team = models.CharField(
        max_length=200, blank=True, help_text="Its job's, for as long as it is live. See Tenure."
    )
    placement_json = models.TextField()
    gpu_memory_mib = models.PositiveIntegerField(null=True, help_text="Empty unless it has a share")
    binding = models.CharField(
        max_length=500,
        blank=True,
        help_text="How its containers are known if not by our variable: SCHEDULER:ID or adopted:ID",
    )
    shared = models.BooleanField(default=False, help_text="Its scheduler shares cards by design")
    violations = models.JSONField(
        default=list, help_text="How its GPUs break its job's constraints"
    )
    started_at = models.DateTimeField()
    noticed_at = models.DateTimeField(
        null=True, help_text="When we heard of it, if its scheduler had started it earlier"
    )
    timed_from = models.DateTimeField(
        null=True, help_text="known_since by today's clock, if that has been stepped since"
    )
    seen_at = models.DateTimeField(null=True, help_text="When an agent first saw it running")
    gone_since = models.DateTimeField(null=True, help_text="Since when polls have shown it gone")
    stopping_since = models.DateTimeField(
        null=True, help_text="It was stopped or finished, and ends once a later poll shows it gone"
    )
    review_at = models.DateTimeField(
        null=True, help_text="The first poll after this is judged even if it shows nothing new"
    )
    ended_at = models.DateTimeField(null=True)
    ending = models.CharField(max_length=20, blank=True, choices=Ending.choices)
    exit_code = models.IntegerField(null=True, help_text="Empty unless it said how it finished")
    progress = models.FloatField(null=True, help_text="From 0 to 1, as it last said")
    verdict = models.CharField(max_length=20, default=Verdict.UNVERIFIED.value)
    basis = models.CharField(max_length=20, blank=True)
    verified_until = models.DateTimeField(null=True)
    rests_on_polls = models.BooleanField(
        default=False, help_text="It is verified only while its node's polls keep showing the same"
    )
    verdict_since = models.DateTimeField(null=True)
    seconds_verified = models.FloatField(default=0, help_text="Before verdict_since")
    seconds_drifting = models.FloatField(default=0, help_text="Before verdict_since")
    ever_verified = models.BooleanField(default=False)
    ever_drifted = models.BooleanField(default=False)

    objects = Allocations.as_manager()

    class Meta:
        # Every index that a new allocation enters slows placing. No index starts with a null
        # `ended_at`, because SQLite would take null for a rare value and read all live allocations
        # to find a few.
        indexes = [
            models.Index(fields=["job", "ended_at"], name="allocation_of_job"),
            models.Index(fields=["node", "ended_at"], name="allocation_on_node"),
            models.Index(fields=["started_at"], condition=Q(ended_at=None), name="allocation_live"),
            models.Index(
                fields=["ended_at"], condition=Q(ended_at__isnull=False), name="allocation_ended"
            ),
            models.Index(
                fields=["verdict", "ended_at"],
                condition=Q(verdict=Verdict.DRIFT.value),
                name="allocation_drifting",
            ),
            models.Index(
                fields=["node", "review_at"],
                condition=Q(review_at__isnull=False),
                name="allocation_due",
            ),
            models.Index(
                fields=["verified_until"],
                condition=Q(ended_at=None, verified_until__isnull=False),
                name="allocation_expiring",
            ),
            models.Index(
                fields=["stopping_since"],
                condition=Q(ending="preempted", ended_at=None),
                name="allocation_preempted",
            ),
            models.Index(fields=["binding"], condition=~Q(binding=""), name="allocation_binding"),
        ]

    def __str__(self) -> str:
        return self.id

    @cached_property
    def placement(self) -> Placement:
        return read_placement(self.placement_json)

    @property
    def gpus_by_task(self) -> dict[str, list[str]]:
        return self.placement.uuids_by_task

    @property
    def uuids(self) -> list[str]:
        """The UUIDs without repeats, since another scheduler may give two tasks one card."""
        return list(dict.fromkeys(self.placement.uuids))

    @property
    def known_since(self) -> datetime:
        """When the ledger first knew of the allocation. Earlier evidence is ignored."""
        return self.noticed_at or self.started_at

    @property
    def timers_start(self) -> datetime:
        """When the allocation's time limit and its grace periods start counting."""
        return self.timed_from or self.known_since

    @property
    def evidence_runs_out_at(self) -> datetime | None:
        """When a verified verdict expires. Polls extend this, so it may query the node."""
        observed_at = self.node.observed_at if self.rests_on_polls else None
        polled_until = observed_at and observed_at + ledger_time.evidence_lifetime()
        return min(filter(None, (self.verified_until, polled_until)), default=None)

    @property
    def current_verdict(self) -> tuple[str, str]:
        """The verdict and its basis, right even while no worker runs to expire old evidence."""
        return self.verdict_as_of(ledger_time.now())

    def verdict_as_of(self, now: datetime) -> tuple[str, str]:
        """The verdict and its basis, for a row that was read at that time."""
        until = self.evidence_runs_out_at
        if until and until <= (self.ended_at or now):
            return Verdict.UNVERIFIED.value, ""
        return self.verdict, self.basis

    def seconds_by_verdict(self, now: datetime) -> dict[str, float]:
        """How many seconds the allocation has spent under each verdict."""
        end = self.ended_at or now
        seconds = {Verdict.VERIFIED: self.seconds_verified, Verdict.DRIFT: self.seconds_drifting}
        if self.verdict_since and self.verdict in seconds:
            held = min(end, self.evidence_runs_out_at or end) - self.verdict_since
            seconds[Verdict(self.verdict)] += max(0.0, held.total_seconds())
        rest = (end - self.started_at).total_seconds() - sum(seconds.values())
        return {**{k.value: v for k, v in seconds.items()}, Verdict.UNVERIFIED: max(0.0, rest)}

    @cached_property
    def allocated(self) -> Allocated:
        job = self.job
        owner = job.team or job.owner_name
        kind, _, id = self.binding.partition(":")
        return Allocated(
            *(self.id, job.name, owner, self.node_id, self.gpus_by_task, job.placed_by, job.run_by),
            scheduler_id=id if kind == job.run_by else "",
            namespace=job.namespace,
        )

    @property
    def subjects(self) -> Subjects:
        """The keyword arguments that tie an event to this allocation."""
        return Subjects(node=self.node_id, job=self.job_id, allocation=self.id, team=self.job.team)

    @property
    def env(self) -> dict[str, str]:
        # NVIDIA's images default to every GPU, so having none must be said.
        visible = ",".join(self.placement.uuids) or "void"
        return {"GPULEDGER_ALLOCATION": self.id, "NVIDIA_VISIBLE_DEVICES": visible}


class Tenure(models.Model):
    """A past period in which an allocation had a different team or node from its current one."""

    allocation = models.ForeignKey(Allocation, related_name="tenures", on_delete=models.PROTECT)
    team = models.CharField(max_length=200, blank=True)
    node = models.ForeignKey(Node, related_name="+", on_delete=models.PROTECT, db_index=False)
    since = models.DateTimeField()
    until = models.DateTimeField(db_index=True)


class Holding(models.Model):
    """One GPU of one allocation, or a share of it.

    The database refuses to let the ledger give out more of a GPU than there is: see `one_holder`
    and `share_triggers`.
    """

    allocation = models.ForeignKey(
        Allocation, related_name="holdings", on_delete=models.PROTECT, db_index=False
    )
    gpu = models.ForeignKey(Gpu, related_name="holdings", on_delete=models.PROTECT, db_index=False)
    live = models.BooleanField(default=True)
    ours = models.BooleanField(default=True, help_text="False if another scheduler gave it")
    memory_mib = models.PositiveIntegerField(null=True, help_text="Its share. Empty: the whole GPU")
    card_mib = models.PositiveIntegerField(null=True, help_text="With a share, the GPU's memory")

    class Meta:
        constraints = [
            models.UniqueConstraint(
                fields=["gpu"],
                condition=Q(live=True, ours=True, memory_mib=None),
                name="one_holder",
            ),
            models.CheckConstraint(
                condition=Q(memory_mib=None)
                | Q(card_mib__isnull=False, memory_mib__gt=0, memory_mib__lte=F("card_mib")),
                name="share_within_card",
            ),
        ]
        indexes = [
            # These replace the foreign keys' own indexes, which PostgreSQL would double for LIKE.
            models.Index(fields=["allocation"], name="holding_of_allocation"),
            models.Index(fields=["gpu"], name="holding_of_gpu"),
            # Finds a GPU's current holder without reading all its past holdings.
            models.Index(
                fields=["gpu", "live", "allocation", "ours"],
                condition=Q(live=True),
                name="holding_live",
            ),
        ]

    @property
    def fraction(self) -> float:
        return self.memory_mib / self.card_mib if self.memory_mib and self.card_mib else 1


class Evidence(models.Model):
    """A source's last reading of a task. The source's last failure to read is a separate row."""

    allocation = models.ForeignKey(Allocation, related_name="evidence", on_delete=models.PROTECT)
    source = models.CharField(max_length=20)
    task = models.CharField(max_length=200, blank=True, help_text="Empty: the whole allocation")
    seen = models.JSONField(help_text="UUIDs")
    lost = models.JSONField(default=list, help_text="UUIDs that these workloads once had, and lack")
    workloads = models.JSONField(default=list, help_text="Ids of those that an agent read")
    error = models.TextField(blank=True)
    partial = models.BooleanField(default=False, help_text="Nothing failed, but it is not whole")
    author = models.TextField()
    taken_at = models.DateTimeField(help_text="If polled: since when it has been so")

    @property
    def reading(self) -> Reading:
        fields = {name: getattr(self, name) for name in Reading.__struct_fields__}
        return msgspec.convert(fields, Reading)

    @classmethod
    def of(cls, allocation: Allocation, reading: Reading) -> "Evidence":
        fields = msgspec.structs.asdict(reading)
        return cls(
            allocation=allocation,
            **fields | {each: sorted(fields[each]) for each in ("seen", "lost", "workloads")},
        )


class Occupation(models.Model):
    """A period in which a workload computed on a GPU that it did not hold. The GPU is off offer."""

    gpu = models.ForeignKey(Gpu, related_name="occupations", on_delete=models.PROTECT)
    node = models.ForeignKey(Node, related_name="occupations", on_delete=models.PROTECT)
    occupant = models.TextField()
    people = models.JSONField(
        default=dict, help_text="By Unix user, the person for whom it counts, or an empty name"
    )
    in_trail = models.BooleanField(default=True, help_text="Its start and its end are events")
    started_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True, db_index=True)

    @property
    def summary(self) -> str:
        return f"{self.gpu_id} is in use by {self.occupant}, which does not hold it"

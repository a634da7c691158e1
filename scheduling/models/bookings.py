from collections import defaultdict

from django.db import models
from django.db.models import F, Q

from accounts.roles import Actor
from inventory.models import Gpu
from scheduling.models.jobs import owner_name


class Booking(models.Model):
    """GPUs that are promised to a person or a team for a period."""

    class State(models.TextChoices):
        BOOKED = "booked"
        ACTIVE = "active"
        FINISHED = "finished"
        CANCELLED = "cancelled"
        LAPSED = "lapsed"

    id = models.CharField(primary_key=True, max_length=40)
    number = models.BigIntegerField(unique=True, help_text="Of the event that made it")
    owner = models.CharField(max_length=150, blank=True, help_text="Empty for a service")
    submitter = models.CharField(max_length=220)
    team = models.CharField(max_length=200, blank=True)
    for_team = models.BooleanField(default=False, help_text="Anyone in its team may use it")
    within_quota = models.BooleanField(default=False, help_text="Not made by an operator")
    note = models.CharField(max_length=200, blank=True)
    count = models.PositiveIntegerField("GPUs")
    model = models.CharField(max_length=200, blank=True)
    min_memory = models.CharField(max_length=200, blank=True)
    uuids = models.JSONField(default=list, help_text="The GPUs that it named, if any")
    via = models.CharField(
        max_length=200, blank=True, default="", help_text="The mirror that its GPUs are in"
    )
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()
    state = models.CharField(max_length=20, choices=State.choices, default=State.BOOKED)
    problem = models.TextField(blank=True, help_text="Why it cannot be kept as things stand")
    warn_at = models.DateTimeField(null=True, help_text="When its owner is told that it is unused")
    lapses_at = models.DateTimeField(null=True, help_text="Set once its owner has been told")
    ended_at = models.DateTimeField(null=True)
    events = models.JSONField(default=list, help_text="Numbers: the trail has no index of bookings")

    class Meta:
        indexes = [
            models.Index(fields=["starts_at"], condition=Q(ended_at=None), name="booking_live"),
            models.Index(fields=["ends_at"], name="booking_by_end"),
        ]
        constraints = [
            models.CheckConstraint(condition=Q(ends_at__gt=F("starts_at")), name="booking_lasts")
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def whose(self) -> str:
        if self.for_team:
            return f"the team {self.team}"
        return self.owner or owner_name(self.submitter, "")

    @property
    def gpus(self) -> list[str]:
        return sorted(card.gpu_id for card in self.cards.all())

    @property
    def gpus_by_node(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for node, uuid in sorted((card.gpu.node_id, card.gpu_id) for card in self.cards.all()):
            found[node].append(uuid)
        return dict(found)

    def is_for(self, actor: Actor) -> bool:
        """Whether the actor may submit jobs to it."""
        return actor.may_see(self) if self.for_team else actor.may_change(self)


class BookedGpu(models.Model):
    """One of a booking's GPUs. A card that is replaced loses its row, and the trail tells of it."""

    booking = models.ForeignKey(
        Booking, related_name="cards", on_delete=models.PROTECT, db_index=False
    )
    gpu = models.ForeignKey(Gpu, related_name="bookings", on_delete=models.PROTECT)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["booking", "gpu"], name="booked_once")]

from django.db import models
from django.db.models import Q

from inventory.models import Node


class Watch(models.Model):
    """An unbroken run of polls of a node, and the gap that followed it."""

    node = models.ForeignKey(Node, related_name="+", on_delete=models.PROTECT)
    started_at = models.DateTimeField()
    lapsed_at = models.DateTimeField(null=True, help_text="Set with ended_at")
    ended_at = models.DateTimeField(
        null=True, db_index=True, help_text="When polls resumed, or the node was retired"
    )
    gpus = models.TextField(blank=True, help_text="The UUIDs that the gap counts")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["node"], condition=Q(ended_at=None), name="one_watch")
        ]


class FormerShare(models.Model):
    """The model and the fraction of a card that a GPU counted as, until its description changed."""

    uuid = models.CharField(max_length=200)
    until = models.DateTimeField(db_index=True)
    model = models.CharField(max_length=200)
    fraction = models.FloatField()


class FormerCard(models.Model):
    """The card that a slice was said to be a part of, before it was given another."""

    uuid = models.CharField(max_length=200)
    card = models.CharField(max_length=200)
    until = models.DateTimeField()


class MeasuredHour(models.Model):
    """An hour's utilisation of the GPUs that a team held.

    It is kept after the readings are gone.
    """

    start = models.BigIntegerField(db_index=True, help_text="Unix time")
    end = models.BigIntegerField(help_text="An hour later, unless the hour is under way or is cut")
    team = models.CharField(max_length=200, blank=True)
    model = models.CharField(max_length=200)
    measured = models.FloatField(help_text="GPU-seconds that have a reading")
    used = models.FloatField(help_text="The same, weighted by utilisation")


class Recount(models.Model):
    """A team's settled hour that the next roll-up must work out again from the readings."""

    start = models.BigIntegerField(help_text="Unix time")
    team = models.CharField(max_length=200, blank=True)


class UsageDay(models.Model):
    """The report for one day in UTC, kept for charts. Figures are GPU-hours."""

    day = models.DateField(db_index=True)
    team = models.CharField(max_length=200, blank=True)
    model = models.CharField(max_length=200)
    gpu_hours = models.FloatField()
    used_gpu_hours = models.FloatField(null=True)
    measured_gpu_hours = models.FloatField()
    unobserved_gpu_hours = models.FloatField()
    unmanaged_gpu_hours = models.FloatField()


class Progress(models.Model):
    """How far the roll-up has come, in a single row."""

    settled = models.BigIntegerField(help_text="Unix time before which hours are final")
    event = models.BigIntegerField(default=0, help_text="The number of the last that it saw")
    as_of = models.DateTimeField(null=True)

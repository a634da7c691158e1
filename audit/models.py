from collections.abc import Collection
from datetime import datetime
from typing import Any, NoReturn, Self

from django.db import IntegrityError, models
from django.db.models import Max, Min, Q, Value
from django.db.models.functions import Concat

APPEND_ONLY = "Events are append-only."
_LONG_PERIOD = 5000  # events


def _refuse(*arguments: Any, **options: Any) -> NoReturn:
    raise IntegrityError(APPEND_ONLY)


class Events(models.QuerySet["Event"]):
    update = delete = bulk_update = _refuse

    def between(self, start: datetime | None, end: datetime | None, *, whole: bool) -> Self:
        """The events in a period. Bounds on the number let the database read them without sorting.

        The bounds of a long period are slow to find, so they are added only if it is to be read
        `whole`.
        """
        if not (start or end):
            return self
        period = (Q(at__gte=start) if start else Q()) & (Q(at__lt=end) if end else Q())
        numbers = Event.objects.filter(period).values_list("number", flat=True)
        ends = list(numbers.order_by("at")[:_LONG_PERIOD])
        if len(ends) == _LONG_PERIOD:
            if not whole:
                return self.filter(period)
            ends = list(numbers.aggregate(Min("number"), Max("number")).values())
        return self.filter(period, number__range=(min(ends, default=0), max(ends, default=0)))

    def naming(self, uuids: Collection[str]) -> Self:
        """The events that name any of these GPUs. Only the events of those GPUs' nodes are read."""
        nodes = Mention.objects.filter(gpu__in=uuids).values_list("node", flat=True)
        # Match the spaces around a UUID too, since one identifier can be the start of another.
        padded = Concat(Value(" "), "gpus", Value(" "), output_field=models.TextField())
        named = Q(*(("padded__contains", f" {uuid} ") for uuid in uuids), _connector=Q.OR)
        return self.alias(padded=padded).filter(named, node__in=set(nodes))


class RowNumber(models.BigIntegerField[int, int]):
    """A primary key that is SQLite's rowid, which only the type `integer` can be.

    Any other type needs a separate index, which slows each write and halves the speed of a search.
    """

    def db_type(self, connection: Any) -> str | None:
        return "integer" if connection.vendor == "sqlite" else super().db_type(connection)


class Event(models.Model):
    """One row of the audit trail. Subjects are plain text, so that a row stands alone."""

    number = RowNumber(primary_key=True)
    at = models.DateTimeField(db_index=True)
    actor = models.TextField()
    kind = models.TextField()
    summary = models.TextField()
    node = models.TextField(blank=True)
    gpus = models.TextField(blank=True, help_text="UUIDs, separated by spaces")
    job = models.TextField(blank=True)
    allocation = models.TextField(blank=True)
    team = models.TextField(blank=True)
    # JSON, kept as text: the hash covers these very characters on any database.
    before = models.TextField(blank=True)
    after = models.TextField(blank=True)
    reason = models.TextField(blank=True)
    hash = models.CharField(max_length=64)

    objects = Events.as_manager()
    save = delete = _refuse  # trail.record is the one way in

    class Meta:
        indexes = [models.Index(fields=[name, "number"]) for name in ("node", "job", "allocation")]

    def __str__(self) -> str:
        return f"{self.number} {self.kind}"


class Mention(models.Model):
    """Records that an event of this node names this GPU. It indexes the trail by GPU."""

    pk = models.CompositePrimaryKey("gpu", "node")
    gpu = models.TextField()
    node = models.TextField(blank=True)


class Revision(models.Model):
    """What one write touched. Revisions are not part of the chain, and old ones are deleted."""

    number = RowNumber(primary_key=True)
    touched = models.TextField(help_text="JSON: the names of nodes, jobs and so on")


class Head(models.Model):
    """The end of the chain, in a single row. Every writer locks it first."""

    number = models.BigIntegerField(default=0)
    hash = models.CharField(max_length=64, default="")
    revision = models.BigIntegerField(default=0)

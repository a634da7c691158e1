"""What gpuledger has asked of other schedulers, and what it has taken out of service in them."""

from typing import Self

from django.db import models
from django.db.models import Q

from inventory.models import Node
from scheduling.models.allocations import Allocation
from scheduling.models.findings import Finding

# How a cause's key starts. The last two are followed by a UUID.
NODE_CORDON, MAINTENANCE, CARD_CORDON, FAULT = "node", "maintenance", "cordon:", "fault:"
Causes = dict[
    str, str
]  # a key for each reason to be out of service -> its words, or none for a slice


def gpus_of(causes: Causes) -> list[str]:
    return sorted({key.partition(":")[2] for key in causes} - {""})


def is_whole(causes: Causes) -> bool:
    return NODE_CORDON in causes or MAINTENANCE in causes


def reason_of(causes: Causes) -> str:
    """One cause on one line, an operator's for choice, and how many more there are."""
    in_order = sorted(causes, key=lambda key: (key.startswith(FAULT), key))
    first, *others = [causes[key] for key in in_order if causes[key]] or [""]
    first = " ".join("".join(each if each.isprintable() else " " for each in first).split())[:170]
    return f"{first} (and {len(others):,} more)" if others else first


class SchedulerAction(models.Model):
    """One thing to do in another scheduler. It is stored with its event, and tried until done."""

    class Kind(models.TextChoices):
        TAKE_OUT = "take_out", "take out of service"
        GIVE_BACK = "give_back", "return to service"
        STOP = "stop", "stop"
        RESTART = "restart", "restart"

    class State(models.TextChoices):
        WAITING = "waiting", "waiting"
        DONE = "done", "done"
        REFUSED = "refused", "refused"
        DRY_RUN = "dry_run", "dry run"
        NOT_ALLOWED = "not_allowed", "not allowed"
        SUPERSEDED = "superseded", "superseded"

    kind = models.CharField(max_length=20, choices=Kind.choices)
    state = models.CharField(max_length=20, choices=State.choices)
    cluster = models.CharField(max_length=220)
    scheduler = models.CharField(max_length=20)
    node = models.ForeignKey(Node, related_name="+", on_delete=models.PROTECT)
    gpus = models.JSONField(default=list)
    allocation = models.ForeignKey(
        Allocation, null=True, related_name="+", on_delete=models.PROTECT
    )
    finding = models.ForeignKey(Finding, null=True, related_name="+", on_delete=models.PROTECT)
    parameters = models.JSONField(default=dict)
    memo = models.JSONField(default=dict, help_text="What a stop's sender must know after a crash")
    actor = models.TextField()
    reason = models.TextField(blank=True)
    result = models.TextField(blank=True, help_text="While it waits: why its last try failed")
    tries = models.PositiveIntegerField(default=0)
    created_at = models.DateTimeField()
    finished_at = models.DateTimeField(null=True)
    next_try_at = models.DateTimeField(null=True, help_text="Null if no worker is to send it")
    claimed_until = models.DateTimeField(null=True, help_text="Set while a worker sends it")

    class Meta:
        indexes = [
            models.Index(
                fields=["next_try_at"], condition=Q(next_try_at__isnull=False), name="action_due"
            ),
            models.Index(
                fields=["node"], condition=Q(claimed_until__isnull=False), name="action_claimed"
            ),
            models.Index(fields=["cluster", "id"], name="action_in_cluster"),
        ]

    def __str__(self) -> str:
        return f"{self.get_kind_display()} {self.allocation_id or self.node_id}"

    @property
    def is_about_service(self) -> bool:
        return self.kind in (self.Kind.TAKE_OUT, self.Kind.GIVE_BACK)

    @property
    def is_withheld(self) -> bool:
        return self.state in (self.State.DRY_RUN, self.State.NOT_ALLOWED)

    @property
    def needs_attention(self) -> bool:
        is_failing = self.state == self.State.WAITING and bool(self.result)
        return is_failing or self.state in (self.State.REFUSED, self.State.NOT_ALLOWED)


class Removals(models.QuerySet["Removal"]):
    def held_in(self, cluster: str) -> Self:
        """Those that we may have something to undo for."""
        others = (Removal.Standing.THEIRS, Removal.Standing.PUT_BACK)
        return self.filter(cluster=cluster, was_sent=True).exclude(standing__in=others)


class Removal(models.Model):
    """A node that is to be out of service in its scheduler, whole or in part, or that still is."""

    class Standing(models.TextChoices):
        IN_SERVICE = "in_service"
        OURS = "ours"  # we have it out
        THEIRS = "theirs"  # a person has it out, from before or after us
        PUT_BACK = "put_back"  # we took it out, and a person undid that

    node = models.OneToOneField(Node, primary_key=True, related_name="+", on_delete=models.PROTECT)
    cluster = models.CharField(max_length=220)
    causes = models.JSONField(default=dict, help_text="Those that are acted on")
    held_back = models.JSONField(default=dict, help_text="Those that wait for room under the cap")
    held_since = models.DateTimeField(null=True)
    uses_room = models.BooleanField(default=False, help_text="It counts against the cap")
    was_sent = models.BooleanField(default=False, help_text="There may be something to undo")
    standing = models.CharField(
        max_length=20, choices=Standing.choices, default=Standing.IN_SERVICE
    )
    text = models.TextField(blank=True, help_text="The standing, in words")
    error = models.TextField(default="", help_text="Why its standing could not be read last time")
    memo = models.JSONField(default=dict, help_text="What tells our changes from a person's")
    action = models.ForeignKey(
        SchedulerAction, null=True, related_name="+", on_delete=models.PROTECT
    )
    look_at = models.DateTimeField(null=True, db_index=True, help_text="When it is next read")

    objects = Removals.as_manager()

    class Meta:
        indexes = [
            models.Index(
                fields=["cluster", "held_since"],
                condition=Q(held_since__isnull=False),
                name="removal_held_back",
            )
        ]

    def __str__(self) -> str:
        return self.node_id

    @property
    def is_whole(self) -> bool:
        return is_whole(self.causes)

    @property
    def gpus(self) -> list[str]:
        return gpus_of(self.causes)

    @property
    def reason(self) -> str:
        return reason_of(self.causes)

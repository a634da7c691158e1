from django.db import models

from gpuledger_common import ledger_time
from inventory.models.nodes import Node


class Agent(models.Model):
    """How to reach a node's agent, and how its polls are going."""

    # The fields that are set again when another machine takes the node's place.
    ENROLMENT_FIELDS = (
        *("identity", "ticket_digest", "machine", "address", "port", "next_poll_at"),
        *("renewed_at", "revoked_at", "readmitted_until", "reply_digest"),
        *("cluster", "cluster_node"),
    )

    node = models.OneToOneField(Node, primary_key=True, on_delete=models.PROTECT)
    number = models.IntegerField(default=0, help_text="In the order of joining. It sets its turn.")
    identity = models.CharField(max_length=100, unique=True, help_text="Its certificate's name")
    ticket_digest = models.CharField(max_length=64, db_index=True, editable=False)
    machine = models.CharField(max_length=64, blank=True, help_text="A hash of its firmware's id")
    cluster = models.CharField(
        max_length=200, default="", help_text="The mirror that it joined through, if it is a pod"
    )
    cluster_node = models.CharField(
        max_length=253, default="", help_text="Its node's name in that cluster"
    )
    renewed_at = models.DateTimeField(null=True)
    revoked_at = models.DateTimeField(null=True)
    readmitted_until = models.DateTimeField(null=True)
    address = models.CharField(max_length=255)
    port = models.PositiveIntegerField()
    version = models.CharField(max_length=200, blank=True)
    next_poll_at = models.DateTimeField(db_index=True)
    polls_sent = models.BigIntegerField(default=0)
    poll_applied = models.BigIntegerField(default=0)
    read_at = models.DateTimeField(null=True, help_text="When the last good poll was sent")
    reply_digest = models.CharField(max_length=64, blank=True)
    error = models.TextField(blank=True, help_text="Why the last poll failed")
    contested = models.JSONField(
        default=dict, help_text="UUIDs that it reports but another live node has, with that node"
    )
    heard = models.CharField(
        max_length=100, default="", help_text="The cursor of its last news; empty if it sends none"
    )
    hurried_at = models.DateTimeField(
        null=True, db_index=True, help_text="When it last had a poll brought forward"
    )
    starts_error = models.TextField(default="", help_text="Which starts it cannot notice, and why")
    missed_starts = models.BigIntegerField(default=0, help_text="Containers that it did not read")
    missed_at = models.DateTimeField(null=True, help_text="When that number last grew")
    starts_jobs = models.BooleanField(default=False, help_text="It was run with --start-jobs")
    drains_slurm = models.BooleanField(default=False, help_text="It was run with --drain-slurm")
    orders = models.BigIntegerField(
        default=0, help_text="Grows when it has work to start, stop or check"
    )

    def __str__(self) -> str:
        return self.node_id

    @property
    def may_be_replaced(self) -> bool:
        return self.readmitted_until is not None and ledger_time.now() < self.readmitted_until

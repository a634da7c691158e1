from datetime import timedelta
from functools import cached_property

import msgspec
from django.db import models

from gpuledger_agent.wire import NodeDescription
from gpuledger_common import ledger_time
from inventory.models import Node
from inventory.polling.uuid_conflicts import uuids_of

# How long a sync's result counts as current if no worker syncs again.
FRESH_FOR = timedelta(minutes=2)
OVERDUE = "It has not been read for minutes. Check that the server's worker is running."


class Mirror(models.Model):
    """A Nomad cluster that the ledger follows, and the state of its syncing."""

    class State(models.TextChoices):
        WAITING = "waiting"  # for its first sync since it was added or edited
        OK = "ok"
        FAILING = "failing"

    name = models.CharField(primary_key=True, max_length=200)
    url = models.CharField(
        "URL", max_length=500, help_text="Such as https://nomad.example.org:4646"
    )
    sealed_token = models.TextField(blank=True)
    ca_certificate = models.TextField(
        "CA certificate", blank=True, help_text="In PEM, if the authority is private"
    )
    sealed_client_certificate = models.TextField(blank=True)
    tls_server_name = models.CharField(
        "TLS server name",
        max_length=253,
        blank=True,
        help_text="If its certificate does not name the URL's host. Often server.global.nomad.",
    )
    edited_at = models.DateTimeField()
    synced_at = models.DateTimeField("last up to date", null=True)
    error = models.TextField(blank=True, help_text="Why the last sync failed")
    node_warnings = models.JSONField(default=list)
    allocation_warnings = models.JSONField(default=list)
    indexes = models.JSONField(default=dict, help_text="Of each list, as last applied")
    listed_index = models.BigIntegerField(null=True, help_text="Of the last allocations applied")
    reread_at = models.DateTimeField(help_text="When all is next read, changed or not")
    next_turn_at = models.DateTimeField(help_text="When a worker next waits for a change")
    nodes_fresh_until = models.DateTimeField(null=True)
    lease = models.CharField(max_length=32, blank=True, help_text="Of the one sync that may write")
    lease_until = models.DateTimeField(null=True)

    def __str__(self) -> str:
        return self.name

    @property
    def actor(self) -> str:
        return f"mirror:{self.name}"

    @property
    def problem(self) -> str:
        """Why the ledger's copy of this cluster may be out of date, or empty if it is current."""
        heard_at = max(self.synced_at or self.edited_at, self.edited_at)
        return self.error or (OVERDUE if heard_at + FRESH_FOR <= ledger_time.now() else "")

    @property
    def state(self) -> str:
        if self.problem:
            return Mirror.State.FAILING
        return Mirror.State.OK if self.indexes else Mirror.State.WAITING

    @property
    def warnings(self) -> list[str]:
        """Sentences about the nodes and allocations that the last sync left out."""
        return [*self.node_warnings, *self.allocation_warnings]


class MirroredNode(models.Model):
    """What Nomad last said of a node with GPUs, and which of the ledger's nodes that is."""

    mirror = models.ForeignKey(Mirror, related_name="nodes", on_delete=models.CASCADE)
    nomad_id = models.CharField(max_length=64)
    node = models.ForeignKey(Node, null=True, related_name="+", on_delete=models.PROTECT)
    modify_index = models.BigIntegerField()
    is_up = models.BooleanField()
    description_json = models.TextField()
    warning = models.TextField(blank=True, help_text="Why it, or one of its GPUs, is left out")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["mirror", "nomad_id"], name="one_mirrored_node")
        ]

    def __str__(self) -> str:
        return self.nomad_id

    @cached_property
    def description(self) -> NodeDescription:
        return msgspec.json.decode(self.description_json, type=NodeDescription)

    @property
    def uuids(self) -> set[str]:
        return uuids_of(self.description.fingerprint)

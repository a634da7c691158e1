from datetime import timedelta
from functools import cached_property

import msgspec
from django.db import models

from gpuledger.integrations.mirrors.errors import NotAllowed
from gpuledger_agent.wire import NodeDescription
from gpuledger_common import ledger_time
from inventory.models import Node
from inventory.polling.uuid_conflicts import uuids_of
from scheduling.acting.clusters import default_cap

# How long a sync's result counts as current if no worker syncs again.
FRESH_FOR = timedelta(minutes=2)
OVERDUE = "It has not been read for minutes. Check that the server's worker is running."
EVERY_TEAM = "*"


def default_namespaces() -> dict[str, list[str]]:
    return {EVERY_TEAM: ["default"]}


def default_drivers() -> list[str]:
    return ["docker", "podman"]


class Mirror(models.Model):
    """A cluster that the ledger follows, what it may do there, and the state of its syncing."""

    class Kind(models.TextChoices):
        NOMAD = "nomad"
        KUBERNETES = "kubernetes"

    class Right(models.TextChoices):
        PLACE = "place", "place: hand jobs over to Nomad, and stop those jobs"
        CORDON = "cordon", "cordon: take faulty and cordoned GPUs out of service, and return them"
        STOP = "stop", "stop: let operators stop or restart an allocation from its finding"

    class Allowance(models.TextChoices):
        """What a job that is handed over is refused unless the mirror allows it."""

        PRIVILEGED = "privileged", "privileged"
        HOST_MOUNTS = "host_mounts", "host_mounts"
        HOST_NAMESPACES = "host_namespaces", "host_namespaces"
        CAP_ADD = "cap_add", "cap_add"
        DEVICES = "devices", "devices"
        VAULT = "vault", "vault"
        IDENTITY = "identity", "identity"
        VARIABLES = "variables", "variables"
        CONSUL = "consul", "consul"
        DRIVER_OPTIONS = "driver_options", "driver_options"

    class State(models.TextChoices):
        WAITING = "waiting"  # for its first sync since it was added or edited
        OK = "ok"
        FAILING = "failing"

    name = models.CharField(primary_key=True, max_length=200)
    kind = models.CharField(max_length=20, choices=Kind.choices, default=Kind.NOMAD)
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
    may = models.JSONField(default=list, blank=True)
    dry_run = models.BooleanField(
        default=False, help_text="Record what cordon and stop would do, and send none of it."
    )
    max_removals = models.PositiveIntegerField(
        null=True,
        blank=True,
        help_text="The most nodes that faults may take out of service at once. If empty, it is "
        "a tenth of the nodes, and at least one.",
    )
    namespaces = models.JSONField(default=default_namespaces, blank=True)
    drivers = models.JSONField(default=default_drivers, blank=True)
    allow = models.JSONField(default=list, blank=True)
    join_account = models.CharField(
        max_length=320,
        blank=True,
        default="",
        help_text="The service account, as NAMESPACE/NAME, whose pods may join as their own node",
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
    def title(self) -> str:
        return Mirror.Kind(self.kind).label

    def can(self, right: str) -> bool:
        return right in self.may

    def require(self, right: str) -> None:
        if not self.can(right):
            raise NotAllowed(
                f"The mirror {self} does not have the right to {right}. An admin can add "
                f'"{right}" to its `may`.'
            )

    def removal_cap(self, node_count: int) -> int:
        return default_cap(node_count) if self.max_removals is None else self.max_removals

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
    """What the cluster last said of a node with GPUs, and which of the ledger's nodes that is."""

    mirror = models.ForeignKey(Mirror, related_name="nodes", on_delete=models.CASCADE)
    remote_id = models.CharField(max_length=64, db_column="nomad_id")
    node = models.ForeignKey(Node, null=True, related_name="+", on_delete=models.PROTECT)
    modify_index = models.BigIntegerField()
    is_up = models.BooleanField()
    is_eligible = models.BooleanField(default=True)
    reserved = models.JSONField(default=list, help_text="Kept for the host: MHz, MiB and disk MiB")
    description_json = models.TextField()
    warning = models.TextField(blank=True, help_text="Why it, or one of its GPUs, is left out")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["mirror", "remote_id"], name="one_mirrored_node")
        ]

    def __str__(self) -> str:
        return self.remote_id

    @cached_property
    def description(self) -> NodeDescription:
        return msgspec.json.decode(self.description_json, type=NodeDescription)

    @property
    def uuids(self) -> set[str]:
        return uuids_of(self.description.fingerprint)

from functools import cached_property

import msgspec
from django.db import models
from django.utils import timezone

from gpuledger_agent import wire


class _HostOnly(msgspec.Struct):
    host: wire.Host


class Node(models.Model):
    """A machine. It is retired, never deleted."""

    class Source(models.TextChoices):
        AGENT = "agent"
        DECLARED = "declared"

    class State(models.TextChoices):
        READY = "ready"
        STALE = "stale"
        RETIRED = "retired"

    name = models.CharField(primary_key=True, max_length=200)
    source = models.CharField(max_length=20, choices=Source.choices)
    state = models.CharField(max_length=20, choices=State.choices)
    fresh_until = models.DateTimeField(
        null=True, db_index=True, help_text="When a ready agent's node goes stale if not polled"
    )
    cordoned = models.BooleanField(default=False)
    cordon_reason = models.TextField(blank=True)
    datacenter = models.CharField(max_length=200)
    pool = models.CharField(max_length=200)
    node_class = models.CharField("class", max_length=200, blank=True)
    meta = models.JSONField(default=dict, blank=True)
    # The last wire.Fingerprint, whole. Gpu rows repeat the part that people search and list.
    fingerprint_json = models.TextField(blank=True)
    created_at = models.DateTimeField()

    def __str__(self) -> str:
        return self.name

    @property
    def current_state(self) -> str:
        """The state, right even while no worker runs to notice that polls have stopped."""
        is_overdue = self.fresh_until is not None and self.fresh_until <= timezone.now()
        return Node.State.STALE if is_overdue else self.state

    @property
    def labels(self) -> wire.Labels:
        return wire.Labels(self.datacenter, self.pool, self.node_class, self.meta)

    @property
    def host(self) -> wire.Host | None:
        """The fingerprint's host, without the cost of decoding its GPUs."""
        if not self.fingerprint_json:
            return None
        return msgspec.json.decode(self.fingerprint_json, type=_HostOnly).host

    @cached_property
    def fingerprint(self) -> wire.Fingerprint | None:
        """None until the first good poll."""
        if not self.fingerprint_json:
            return None
        return msgspec.json.decode(self.fingerprint_json, type=wire.Fingerprint)


class Agent(models.Model):
    """How to reach a node's agent, and how its polls are going."""

    node = models.OneToOneField(Node, primary_key=True, on_delete=models.PROTECT)
    identity = models.CharField(max_length=100, unique=True, help_text="Its certificate's name")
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

    def __str__(self) -> str:
        return self.node_id


class GpuGroup(models.Model):
    """A node's GPUs of one vendor, type and model."""

    id = models.CharField(primary_key=True, max_length=32, editable=False)
    node = models.ForeignKey(Node, related_name="groups", on_delete=models.PROTECT)
    vendor = models.CharField(max_length=200)
    type = models.CharField(max_length=200, default="gpu")
    model = models.CharField(max_length=200)

    class Meta:
        verbose_name = "group"

    def __str__(self) -> str:
        return f"{self.vendor}/{self.type}/{self.model}"


class Gpu(models.Model):
    """A card or a MIG slice. It goes absent, and is never deleted."""

    # The fields that a fingerprint sets, named as in wire.Gpu.
    MEASURED = (
        *("model", "memory_mib", "index", "minor", "pci_bus_id", "parent", "mig_enabled"),
        *("fault", "compute_capability", "driver_version", "cuda_version"),
    )

    uuid = models.CharField("UUID", primary_key=True, max_length=200)
    node = models.ForeignKey(Node, related_name="gpus", on_delete=models.PROTECT)
    group = models.ForeignKey(GpuGroup, related_name="gpus", on_delete=models.PROTECT)
    model = models.CharField(max_length=200)
    memory_mib = models.IntegerField("memory (MiB)", null=True)
    index = models.IntegerField(null=True)
    minor = models.IntegerField(null=True)
    pci_bus_id = models.CharField("PCI address", max_length=200, null=True)
    parent = models.CharField(max_length=200, null=True)
    mig_enabled = models.BooleanField("MIG enabled", default=False)
    fault = models.TextField(blank=True)
    compute_capability = models.CharField(max_length=200, null=True)
    driver_version = models.CharField(max_length=200, null=True)
    cuda_version = models.CharField("CUDA version", max_length=200, null=True)
    present = models.BooleanField(default=True)
    cordoned = models.BooleanField(default=False)
    cordon_reason = models.TextField(blank=True)
    first_seen_at = models.DateTimeField()

    class Meta:
        verbose_name = "GPU"

    def __str__(self) -> str:
        return self.uuid

from functools import cached_property
from typing import Self, TypeVar

import msgspec
from django.db import models

from gpuledger_agent import wire
from gpuledger_agent.observation import NOMAD
from gpuledger_common import ledger_time

T = TypeVar("T")
NOT_WATCHED = "none"


def cordon_text(reason: str) -> str:
    return f"cordoned ({reason})" if reason else "cordoned"


def watcher_of(override: str, mirror: str, scheduler: str) -> str:
    if override:
        return "" if override == NOT_WATCHED else override
    return NOMAD if mirror else scheduler


class Nodes(models.QuerySet["Node"]):
    def with_fingerprints(self) -> Self:
        """Otherwise each costs a query, when it is first read."""
        return self.select_related("last_fingerprint")

    def with_hosts(self) -> Self:
        return self.with_fingerprints().defer("last_fingerprint__fingerprint_json")


class Node(models.Model):
    """A machine. It is retired, never deleted."""

    class Source(models.TextChoices):
        AGENT = "agent"
        DECLARED = "declared"
        NOMAD = "nomad"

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
    observed_at = models.DateTimeField(
        null=True, help_text="When the last poll that showed its containers was sent"
    )
    maintenance_until = models.DateTimeField(null=True)
    maintenance_reason = models.TextField(blank=True)
    scheduler = models.CharField(
        max_length=20, blank=True, help_text="The one that its agent found handing out its GPUs"
    )
    mirror = models.CharField(max_length=200, blank=True, help_text="The mirror that has it")
    watch_override = models.CharField(
        max_length=20, blank=True, help_text="An operator's word: a scheduler, or none"
    )
    cordoned = models.BooleanField(default=False)
    cordon_reason = models.TextField(blank=True)
    datacenter = models.CharField(max_length=200)
    pool = models.CharField(max_length=200)
    node_class = models.CharField("class", max_length=200, blank=True)
    meta = models.JSONField(default=dict, blank=True)
    created_at = models.DateTimeField()

    objects = Nodes.as_manager()

    class Meta:
        indexes = [
            models.Index(fields=["state"], condition=models.Q(state="stale"), name="node_stale"),
            models.Index(fields=["datacenter"], name="node_in_datacenter"),
            models.Index(fields=["name"], condition=models.Q(cordoned=True), name="node_cordoned"),
            models.Index(
                fields=["maintenance_until"],
                condition=models.Q(maintenance_until__isnull=False),
                name="node_in_maintenance",
            ),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def current_state(self) -> str:
        """The state, right even while no worker runs to notice that polls have stopped."""
        is_overdue = self.fresh_until is not None and self.fresh_until <= ledger_time.now()
        return Node.State.STALE if is_overdue else self.state

    @property
    def watched_by(self) -> str:
        """The scheduler that hands out its GPUs in our place, if one does."""
        return watcher_of(self.watch_override, self.mirror, self.scheduler)

    @property
    def unavailable(self) -> str:
        """Why nothing is placed here, to complete "<name> is ..."; empty if it takes jobs."""
        if self.maintenance_until:
            return "in maintenance"
        if self.state != Node.State.READY:
            return self.state
        if self.watched_by:
            return f"watched ({self.watched_by} hands out its GPUs)"
        return cordon_text(self.cordon_reason) if self.cordoned else ""

    @property
    def labels(self) -> wire.Labels:
        return wire.Labels(self.datacenter, self.pool, self.node_class, self.meta)

    @property
    def host(self) -> wire.Host | None:
        """The fingerprint's host, without the cost of decoding its GPUs."""
        return self._decoded("host_json", wire.Host)

    @cached_property
    def fingerprint(self) -> wire.Fingerprint | None:
        """None until the first good poll."""
        return self._decoded("fingerprint_json", wire.Fingerprint)

    def _decoded(self, column: str, shape: type[T]) -> T | None:
        has_none = self._state.adding and "last_fingerprint" not in self._state.fields_cache
        last = None if has_none else getattr(self, "last_fingerprint", None)
        return msgspec.json.decode(getattr(last, column), type=shape) if last else None


class LastFingerprint(models.Model):
    """Whole. Gpu rows repeat the part that people search and list.

    It is kept apart from its node's row, which every poll writes and every list reads.
    """

    node = models.OneToOneField(
        Node, primary_key=True, related_name="last_fingerprint", on_delete=models.PROTECT
    )
    host_json = models.TextField(help_text="Repeated, so that a list need not read the GPUs")
    fingerprint_json = models.TextField()

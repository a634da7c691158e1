"""The node, and the rules for its state: as properties of a row, and as SQL for queries."""

from datetime import datetime
from functools import cached_property
from typing import Self, TypeVar

import msgspec
from django.db import models
from django.db.models import Case, Q, Value, When

from gpuledger_agent import wire
from gpuledger_common import bulk, ledger_time
from gpuledger_common.name_order import name_key
from inventory.readers.assumed import assumed_of

T = TypeVar("T")
NOT_WATCHED = "none"
# For `order_by`, on nodes and on rows that belong to a node.
BY_NAME, BY_NODE = ("sort_name", "name"), ("node__sort_name", "node__name")
MAINTENANCE = "maintenance"
IN_MAINTENANCE = Q(maintenance_until__isnull=False)
WITHOUT_FABRIC = ~Q(fabric_error="")
VOUCHED = ~Q(vouch_key="")
# Nodes whose `watched_by` is not empty.
WATCHED = ~Q(watch_override=NOT_WATCHED) & ~Q(watch_override="", mirror="", scheduler="")


def cordon_text(reason: str) -> str:
    return f"cordoned ({reason})" if reason else "cordoned"


def watcher_of(override: str, mirror_kind: str, scheduler: str) -> str:
    """`Node.watched_by`, for callers that have the columns and no model instance."""
    if override:
        return "" if override == NOT_WATCHED else override
    return mirror_kind or scheduler


def overdue() -> Q:
    """Nodes whose last poll or sync is too old, even if no worker has yet marked them stale."""
    return Q(fresh_until__lte=ledger_time.now())


def overdue_names() -> frozenset[str]:
    """The nodes that are `overdue`. Every submission asks, and the ORM would slow it by 15%."""
    statement = "SELECT name FROM inventory_node WHERE fresh_until <= %s"
    return frozenset(name for (name,) in bulk.fetch(statement, ledger_time.now()))


def in_state(state: str) -> Q:
    """Nodes whose `current_state` is this."""
    return Q(state=state) | overdue() if state == Node.State.STALE else Q(state=state) & ~overdue()


def current_state() -> Case:
    """`Node.current_state` as an SQL expression."""
    return Case(When(overdue(), then=Value(Node.State.STALE.value)), default="state")


def displayed_state() -> Case:
    """The state for pages and metrics, which say "maintenance" where staleness is expected."""
    return Case(
        When(state=Node.State.RETIRED, then="state"),
        When(IN_MAINTENANCE, then=Value(MAINTENANCE)),
        default=current_state(),
    )


class Nodes(models.QuerySet["Node"]):
    def with_fingerprints(self) -> Self:
        """Without this, each node's fingerprint costs a query when it is first read."""
        return self.select_related("last_fingerprint")

    def with_hosts(self) -> Self:
        return self.with_fingerprints().defer("last_fingerprint__fingerprint_json")


class Node(models.Model):
    """A machine. It is retired, never deleted."""

    class Source(models.TextChoices):
        AGENT = "agent"
        DECLARED = "declared"
        NOMAD = "nomad"
        KUBERNETES = "kubernetes"

    MIRROR_SOURCES = (Source.NOMAD, Source.KUBERNETES)

    class State(models.TextChoices):
        READY = "ready"
        STALE = "stale"
        RETIRED = "retired"

    name = models.CharField(primary_key=True, max_length=200)
    # Stored, so that an index gives the nodes and their GPUs in the order that people expect.
    sort_name = models.BinaryField(default=b"")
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
    mirror_kind = models.CharField(max_length=20, blank=True, default="")
    watch_override = models.CharField(
        max_length=20, blank=True, help_text="An operator's word: a scheduler, or none"
    )
    fabric_error = models.CharField(
        max_length=200, blank=True, default="", help_text="Why its NVLink fabric is not up"
    )
    vouch_key = models.CharField(
        max_length=32,
        blank=True,
        default="",
        help_text="Set while it is believed about its local users, and new each time that begins",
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
            models.Index(fields=["sort_name", "name"], name="node_in_order"),
            models.Index(fields=["state"], condition=models.Q(state="stale"), name="node_stale"),
            models.Index(fields=["name"], condition=WITHOUT_FABRIC, name="node_without_fabric"),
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

    @classmethod
    def new(cls, name: str, created_at: datetime) -> Self:
        """An unsaved node. It is known to have no fingerprint, so no query looks for one."""
        node = cls(name=name, sort_name=name_key(name), created_at=created_at)
        node.fingerprint = None
        return node

    @property
    def current_state(self) -> str:
        """The state, right even while no worker runs to notice that polls have stopped."""
        is_overdue = self.fresh_until is not None and self.fresh_until <= ledger_time.now()
        return Node.State.STALE if is_overdue else self.state

    @property
    def is_declared(self) -> bool:
        return self.source == Node.Source.DECLARED and self.state != Node.State.RETIRED

    @property
    def is_vouched(self) -> bool:
        return bool(self.vouch_key)

    @property
    def assumed(self) -> tuple[str, ...]:
        """The fields of its host that are only defaults."""
        if not self.is_declared:
            return ()
        # A list of nodes loads only their hosts, and the snapshot has decoded their fingerprints.
        host = loaded.host if (loaded := vars(self).get("fingerprint")) else self.host
        return assumed_of(host) if host else ()

    @property
    def cards_with_unnamed_slices(self) -> list[str]:
        is_polled = self.source == Node.Source.AGENT
        gpus = self.fingerprint.gpus if self.fingerprint and not is_polled else ()
        return [gpu.uuid for gpu in gpus if gpu.has_unnamed_slices]

    @property
    def is_only_mirrored(self) -> bool:
        return self.source in Node.MIRROR_SOURCES

    @property
    def watched_by(self) -> str:
        """The other scheduler that hands out this node's GPUs, or an empty string."""
        return watcher_of(self.watch_override, self.mirror_kind, self.scheduler)

    @property
    def unavailable(self) -> str:
        """Why nothing is placed here, to complete "<name> is ..."; empty if it takes jobs."""
        return self.why_unavailable(is_handed_over=False)

    def why_unavailable(self, *, is_handed_over: bool) -> str:
        """A job that is handed over to the node's scheduler is not kept off by that scheduler."""
        if self.maintenance_until:
            return "in maintenance"
        if self.state != Node.State.READY:
            return self.state
        if self.watched_by and not is_handed_over:
            return f"watched ({self.watched_by} hands out its GPUs)"
        if self.fabric_error:
            return f"not ready for CUDA ({self.fabric_error})"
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
        last = getattr(self, "last_fingerprint", None)
        return msgspec.json.decode(getattr(last, column), type=shape) if last else None


class LastFingerprint(models.Model):
    """A node's latest fingerprint in full. Gpu rows repeat the part that people search and list.

    The fingerprint is kept apart from the node's row, which every poll writes and lists read.
    """

    node = models.OneToOneField(
        Node, primary_key=True, related_name="last_fingerprint", on_delete=models.PROTECT
    )
    host_json = models.TextField(help_text="Repeated, so that a list need not read the GPUs")
    fingerprint_json = models.TextField()

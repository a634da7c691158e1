"""One word for how each GPU and node stands. The database works it out, so lists can use it."""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import cache
from typing import Any

from django.db import DEFAULT_DB_ALIAS
from django.db.models import BooleanField, Case, Exists, OuterRef, Q, QuerySet, Value, When
from django.db.models.expressions import RawSQL
from django.db.models.lookups import Exact

from gpuledger_common.statements import Statement
from inventory.models import Gpu, Node
from inventory.models.gpus import FAULTY
from inventory.models.nodes import NOT_WATCHED
from inventory.selectors import in_state
from scheduling.models import Allocation, Holding, Occupation
from scheduling.verification.rules.types import Verdict

MAINTENANCE = "maintenance"
IN_MAINTENANCE = Q(maintenance_until__isnull=False)
WATCHED = ~Q(watch_override=NOT_WATCHED) & ~Q(watch_override="", mirror="", scheduler="")


class Status(StrEnum):
    """A GPU has the first of these that applies."""

    ABSENT = "absent"
    SPLIT = "split"  # only its slices are capacity
    DRIFT = "drift"
    FAULTY = "faulty"
    MAINTENANCE = "maintenance"
    UNKNOWN = "unknown"  # its node is stale
    HELD = "held"
    UNMANAGED = "unmanaged"  # something that does not hold it computes on it
    CORDONED = "cordoned"
    WATCHED = "watched"  # another scheduler's to give
    FREE = "free"


_RANK = {each.value: at for at, each in enumerate(Status)}
_IS_HELD = Q(Exists(Holding.objects.filter(gpu=OuterRef("pk"), live=True)))
_SLICES = Gpu.objects.filter(parent__isnull=False)
_DRIFTING = Allocation.objects.filter(verdict=Verdict.DRIFT, ended_at=None)


def _itself_or_its_card(uuids: Any) -> tuple[Q, Q]:
    return Q(pk__in=uuids), Q(parent__isnull=False, parent__in=uuids)


# A status applies if any condition for it does, in these two tables or in `_of_nodes`.
_COMMON = {
    Status.ABSENT: Q(present=False),
    Status.SPLIT: Q(mig_enabled=True),
    Status.HELD: _IS_HELD,
}
# Few GPUs meet these, and indexes find them.
_RARE: dict[Status, tuple[Q, ...]] = {
    Status.DRIFT: (Q(pk__in=Holding.objects.filter(allocation__in=_DRIFTING).values("gpu")),),
    Status.FAULTY: _itself_or_its_card(Gpu.objects.filter(FAULTY).values("pk")),
    # A card can be split or made whole while it is held.
    Status.HELD: (
        Q(Exists(Holding.objects.filter(gpu=OuterRef("parent"), live=True)), parent__isnull=False),
        Q(pk__in=_SLICES.filter(_IS_HELD).values("parent")),
    ),
    Status.UNMANAGED: _itself_or_its_card(Occupation.objects.filter(ended_at=None).values("gpu")),
    Status.CORDONED: _itself_or_its_card(Gpu.objects.filter(cordoned=True).values("pk")),
}


def _of_nodes() -> dict[str, Q]:
    return {
        Status.MAINTENANCE: IN_MAINTENANCE,
        Status.UNKNOWN: in_state(Node.State.STALE),
        Status.CORDONED: Q(cordoned=True),
        Status.WATCHED: WATCHED,
    }


def node_state() -> Case:
    """A node in maintenance is stale underneath, which is no cause for alarm."""
    conditions = {
        Node.State.RETIRED.value: Q(state=Node.State.RETIRED),
        MAINTENANCE: IN_MAINTENANCE,
        Node.State.STALE.value: in_state(Node.State.STALE),
    }
    return _first_of(conditions, Node.State.READY.value)


def gpu_status() -> Case:
    """For a query of GPUs that is not inside another."""
    return _first_of(_conditions(), Status.FREE)


def has_status(status: str) -> Q:
    """The first part is implied by the second, and spares most GPUs from it."""
    conditions = _conditions()
    return conditions.get(status, ~_IS_HELD) & Q(Exact(_first_of(conditions, Status.FREE), status))


def status_of_its_gpus() -> Case:
    """For a node: of those that are neither held nor in `rare_statuses`."""
    return _first_of(_of_nodes(), Status.FREE)


def rare_statuses() -> dict[str, str]:
    """By UUID, the first that applies of those which few GPUs have."""
    found: dict[str, str] = {}
    for uuid, status in _rare():
        found[uuid] = earlier(status, found.get(uuid, status))
    return found


def earlier(one: str, other: str) -> str:
    return one if _RANK[one] < _RANK[other] else other


def _conditions() -> dict[str, Q]:
    nodes = {word: Q(node__in=Node.objects.filter(each)) for word, each in _of_nodes().items()}
    own = _of_gpus()
    return {e: own.get(e, Q()) | nodes.get(e, Q()) for e in Status if e in own or e in nodes}


@cache
def _of_gpus() -> dict[str, Q]:
    """As SQL, which Django takes longer to write than the database to run for a page of GPUs."""
    conditions: dict[str, Q] = {}
    for status in _COMMON | _RARE:
        query = Gpu.objects.filter(_any([_COMMON.get(status, Q()), *_RARE.get(status, ())])).query
        text, parameters = query.get_compiler(DEFAULT_DB_ALIAS).compile(query.where)
        conditions[status] = Q(RawSQL(text, parameters, BooleanField()))
    return conditions


@Statement
def _rare() -> QuerySet[Gpu, Any]:
    first, *others = (
        Gpu.objects.filter(condition).values_list("pk", Value(status.value))
        for status, conditions in _RARE.items()
        for condition in conditions
    )
    return first.union(*others, all=True)


def _any(conditions: Iterable[Q]) -> Q:
    return Q(*filter(None, conditions), _connector=Q.OR)


def _first_of(conditions: Mapping[str, Q], default: str) -> Case:
    cases = (When(condition, then=Value(str(word))) for word, condition in conditions.items())
    return Case(*cases, default=Value(str(default)))

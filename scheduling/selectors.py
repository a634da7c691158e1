from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple, TypeVar

import msgspec
from django.db.models import Count, F, Model, Q, QuerySet, Value
from django.db.models.functions import Coalesce, NullIf

from audit.models import Event
from gpuledger_common import bulk, ledger_time
from gpuledger_common.errors import NotFound
from scheduling.events import AllocationEvent
from scheduling.models import Allocation, AllowRule, Finding, Holding, Job
from scheduling.models.allocations import Allocations
from scheduling.verification.rules.types import Verdict

M = TypeVar("M", bound=Model)
_NEVER = datetime.max.replace(tzinfo=UTC)
_OWN_FIELDS = [field.name for field in Allocation._meta.concrete_fields]
_SHOWN_OF_JOB = ("name", "team", "scheduler", "via", "submitter", "unix_user", "owner", "ends_by")


class Holder(NamedTuple):
    allocation: str
    job: str
    job_name: str
    owner: str  # a person, or empty
    memory_mib: int | None  # its share


def get_job(id: str) -> Job:
    if job := Job.objects.filter(id=id).first():
        return job
    raise NotFound(f"There is no job with the id {id}. Jobs go by id here, not by name.")


def get_allocation(id: str) -> Allocation:
    if allocation := Allocation.objects.select_related("job").filter(id=id).first():
        return allocation
    raise NotFound(f"There is no allocation with the id {id}.")


def get_finding(id: str) -> Finding:
    return _numbered(Finding, id)


def get_allow_rule(id: str) -> AllowRule:
    return _numbered(AllowRule, id)


def _numbered(model: type[M], id: str) -> M:
    is_number = id.isascii() and id.isdecimal() and len(id) < 18
    if is_number and (row := model._default_manager.filter(pk=id).first()):
        return row
    raise NotFound(f"There is no {model._meta.verbose_name} with the id {id}.")


def allocations_with_jobs() -> Allocations:
    """Allocations with their jobs and nodes, except for the large columns."""
    with_both = Allocation.objects.select_related("job", "node")
    return with_both.defer("job__source", "job__spec_json", "job__variables", "node__meta")


def allocations_to_show() -> QuerySet[Allocation]:
    """Allocations with only the columns of their jobs and nodes that lists show, for speed."""
    of_job = (f"job__{name}" for name in _SHOWN_OF_JOB)
    return _with_observed_at(*of_job).select_related("job")


def _with_observed_at(*others: str) -> QuerySet[Allocation]:
    """Allocations with their node's `observed_at`, which `current_verdict` reads."""
    rows = Allocation.objects.select_related("node")
    return rows.only(*_OWN_FIELDS, "node__observed_at", *others)


def all_holders_of(uuids: Iterable[str]) -> dict[str, list[Holder]]:
    """The live holders of each of these GPUs, oldest first. A free GPU is left out."""
    of_job = ("allocation__job", "allocation__job__name", "allocation__job__owner")
    live = Holding.objects.filter(live=True).order_by("pk")
    rows = live.values_list("gpu", "allocation", *of_job, "memory_mib")
    found: dict[str, list[Holder]] = {}
    for uuid, *holder in bulk.filter_in(rows, "gpu", uuids):
        found.setdefault(uuid, []).append(Holder(*holder))
    return found


def owner_of_job(prefix: str = "") -> Coalesce:
    """Whose job it is: its owner, or else the Unix user who runs it, or else its submitter."""
    known = (NullIf(f"{prefix}{name}", Value("")) for name in ("owner", "unix_user"))
    return Coalesce(*known, f"{prefix}submitter")


def allocations_of(jobs: Sequence[str]) -> dict[str, list[Allocation]]:
    if not jobs:
        return {}  # the usual case on submission, where even building a query is costly
    found: dict[str, list[Allocation]] = {job: [] for job in jobs}
    rows = _with_observed_at().order_by("number")
    for allocation in bulk.filter_in(rows, "job", jobs):
        found[allocation.job_id].append(allocation)
    return found


def allocation_counts(jobs: Sequence[str]) -> dict[str, int]:
    counted = Allocation.objects.values_list("job").annotate(count=Count("*"))
    return dict.fromkeys(jobs, 0) | dict(bulk.filter_in(counted, "job", jobs))


def some_allocations_of(job: str, count: int) -> list[Allocation]:
    """Up to `count` allocations in starting order, preferring live and recently ended ones."""
    its = Allocation.objects.filter(job=job).order_by(
        F("ended_at").desc(nulls_first=True), "number"
    )
    return list(_with_observed_at().filter(pk__in=its.values("pk")[:count]).order_by("number"))


def polls_run_out_before() -> datetime:
    return ledger_time.now() - ledger_time.evidence_lifetime()


def with_verdict(verdict: str) -> Q:
    """Allocations whose `current_verdict` is this."""
    expired = Q(
        verified_until__isnull=False,
        verified_until__lte=Coalesce("ended_at", Value(ledger_time.now())),
    ) | Q(rests_on_polls=True, node__observed_at__lte=polls_run_out_before())
    stored = Q(verdict=verdict)
    return stored | expired if verdict == Verdict.UNVERIFIED else stored & ~expired


def verdicts_at(allocations: Sequence[Allocation], at: datetime) -> dict[str, tuple[str, str]]:
    """Each allocation's verdict and basis at that time, as the trail has them."""
    verdicts = {each.id: (Verdict.UNVERIFIED.value, "") for each in allocations}
    # Evidence may have run out with no event to say so yet.
    ids = [each.id for each in allocations if at < (each.evidence_runs_out_at or _NEVER)]
    changes = Event.objects.filter(kind=AllocationEvent.VERDICT).order_by("number")
    for id, text in bulk.filter_in(changes.values_list("allocation", "after"), "allocation", ids):
        after = msgspec.json.decode(text)
        if datetime.fromisoformat(after["since"]) <= at:
            verdicts[id] = (after["verdict"], after["basis"])
    return verdicts

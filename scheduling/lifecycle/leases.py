"""Leases, which end a job whose `gpuledger run` has stopped renewing it.

A lease has two halves. The first half ends at `Job.renew_by`, by the clock. The second half is
`Job.overdue_seconds`, which the web processes count up one tick at a time. That count stops
whenever the client could not have renewed, because no web process, no free thread or no database
was available. So an outage of the server does not end anyone's job.
"""

from datetime import timedelta

from django.conf import settings
from django.db.models import Exists, F, OuterRef, Q, QuerySet

from audit import trail
from gpuledger_common import ledger_time
from scheduling.models import Allocation, Job

# A job that an agent has seen running ends when its processes leave, not when its lease lapses. So
# a broken network does not end running work.
_SEEN = Exists(Allocation.objects.filter(job=OuterRef("pk"), seen_at__isnull=False))
_LEASED = Job.objects.filter(ended_at=None, renew_by__isnull=False)


def half_a_lease() -> timedelta:
    return timedelta(seconds=settings.LEASE_SECONDS / 2)


def renewal_seconds() -> float:
    """How often the client should renew."""
    return float(settings.LEASE_SECONDS) / 12


def renew_lease(job: Job) -> None:
    """A renewal is not an event. Most calls write nothing, because the lease is still fresh."""
    if not job.renew_by or job.ended_at:
        return
    if job.overdue_seconds or job.renew_by - ledger_time.now() < half_a_lease() / 2:
        with trail.write_transaction():
            renew_by = trail.now() + half_a_lease()
            _LEASED.filter(pk=job.pk).update(renew_by=renew_by, overdue_seconds=0)


def renewed_since(field: str) -> Q:
    """Matches the jobs whose client has renewed since the time in that field."""
    return Q(overdue_seconds=0, renew_by__gte=F(field) + half_a_lease())


def lapsed() -> QuerySet[Job]:
    return _LEASED.filter(~_SEEN, overdue_seconds__gt=half_a_lease().total_seconds())


def count_a_tick() -> None:
    """Adds one tick to the count of each overdue lease.

    It also moves `renew_by` one tick ahead, so that many processes count no faster than one.
    """
    if _overdue().exists():
        with trail.write_transaction():
            _overdue().update(
                overdue_seconds=F("overdue_seconds") + settings.TICK_SECONDS,
                renew_by=trail.now() + timedelta(seconds=settings.TICK_SECONDS),
            )


def _overdue() -> QuerySet[Job]:
    running_out = _LEASED.filter(overdue_seconds__lte=half_a_lease().total_seconds())
    return running_out.filter(~_SEEN, renew_by__lte=ledger_time.now())

"""The leases of `gpuledger run`.

The first half of one is by the clock. The second is counted by web processes, a tick at a time,
so it stands still whenever a holder could not have renewed: for want of one, of a thread in it, or
of the database.
"""

from datetime import timedelta

from django.conf import settings
from django.db.models import Exists, F, OuterRef, Q, QuerySet

from audit import trail
from gpuledger_common import ledger_time
from scheduling.models import Allocation, Job

# What an agent has seen ends when it has gone, so a broken network costs it nothing.
_SEEN = Exists(Allocation.objects.filter(job=OuterRef("pk"), seen_at__isnull=False))
_LEASED = Job.objects.filter(ended_at=None, renew_by__isnull=False)


def half_a_lease() -> timedelta:
    return timedelta(seconds=settings.LEASE_SECONDS / 2)


def renewal_seconds() -> float:
    """How often a holder should renew."""
    return float(settings.LEASE_SECONDS) / 12


def renew_lease(job: Job) -> None:
    """It changes nothing in the ledger, so it makes no event. Most calls write nothing."""
    if not job.renew_by or job.ended_at:
        return
    if job.overdue_seconds or job.renew_by - ledger_time.now() < half_a_lease() / 2:
        with trail.write_transaction():
            renew_by = trail.now() + half_a_lease()
            _LEASED.filter(pk=job.pk).update(renew_by=renew_by, overdue_seconds=0)


def renewed_since(field: str) -> Q:
    """Jobs whose holder has been in touch since the time in that field."""
    return Q(overdue_seconds=0, renew_by__gte=F(field) + half_a_lease())


def lapsed() -> QuerySet[Job]:
    return _LEASED.filter(~_SEEN, overdue_seconds__gt=half_a_lease().total_seconds())


def count_a_tick() -> None:
    """Each lease is then not due for a tick, so that many processes count no faster than one."""
    if _overdue().exists():
        with trail.write_transaction():
            _overdue().update(
                overdue_seconds=F("overdue_seconds") + settings.TICK_SECONDS,
                renew_by=trail.now() + timedelta(seconds=settings.TICK_SECONDS),
            )


def _overdue() -> QuerySet[Job]:
    running_out = _LEASED.filter(overdue_seconds__lte=half_a_lease().total_seconds())
    return running_out.filter(~_SEEN, renew_by__lte=ledger_time.now())

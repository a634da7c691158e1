"""A lease that allows only one sync of a mirror at a time, across all processes."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from django.db.models import Q, QuerySet

from audit import trail
from gpuledger.integrations.mirrors.endpoints import TIMEOUT_SECONDS
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.integrations.mirrors.selectors import get_mirror
from gpuledger_common import ledger_time
from gpuledger_common.errors import Conflict

RENEW_AFTER = timedelta(seconds=5)
# How long a sync that was killed holds up the next.
LIFE = timedelta(seconds=TIMEOUT_SECONDS) + 2 * RENEW_AFTER
RETRY_SECONDS = 0.1


class Superseded(Conflict):
    pass


@dataclass
class Lease:
    mirror: Mirror

    def row(self) -> QuerySet[Mirror]:
        return Mirror.objects.filter(name=self.mirror.name, lease=self.mirror.lease)

    @contextmanager
    def write_transaction(self) -> Iterator[None]:
        """A write that is refused if the mirror was edited, removed or taken over meanwhile."""
        with trail.write_transaction():
            self.mirror.lease_until = trail.now() + LIFE
            if not self.row().update(lease_until=self.mirror.lease_until):
                raise Superseded(f"{self.mirror} was changed while it was being read. Try again.")
            yield

    def renew(self) -> None:
        if (self.mirror.lease_until or ledger_time.now()) - ledger_time.now() < LIFE - RENEW_AFTER:
            with self.write_transaction():
                pass


@contextmanager
def leased(name: str, patience_seconds: float) -> Iterator[Lease]:
    deadline = time.monotonic() + patience_seconds
    while not (lease := _take(name)):
        if time.monotonic() >= deadline:
            raise Superseded(f"Another sync of {name} is still under way. Try again.")
        time.sleep(RETRY_SECONDS)
    try:
        yield lease
    finally:
        with trail.write_transaction():
            lease.row().update(lease="", lease_until=None)


@trail.write_transaction()
def _take(name: str) -> Lease | None:
    free = Mirror.objects.filter(Q(lease_until=None) | Q(lease_until__lte=trail.now()), name=name)
    is_ours = free.update(lease=secrets.token_hex(16), lease_until=trail.now() + LIFE)
    mirror = get_mirror(name)
    return Lease(mirror) if is_ours else None

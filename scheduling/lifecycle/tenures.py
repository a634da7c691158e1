"""The team and the node that an allocation had at some time. Its row has only the last of each."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from django.db.models import Exists, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Coalesce

from audit import trail
from gpuledger_common import bulk
from scheduling.models import Allocation, Tenure

_FIRST, _LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)


class Held(NamedTuple):
    team: str
    node: str


class During(NamedTuple):
    """A half-open range, with the team and the node that are asked about, if any."""

    start: datetime | None = None
    end: datetime | None = None
    team: str = ""
    node: str = ""

    @classmethod
    def instant(cls, at: datetime, *, team: str = "", node: str = "") -> "During":
        tick = timedelta(microseconds=1)
        return cls(at, min(at, _LAST - tick) + tick, team, node)

    def allocations(self) -> Q:
        """Those that were live in the range, with that team and on that node at the time."""
        live = Q(started_at__lt=self.end) if self.end else Q()
        if self.start:
            live &= Q(ended_at=None) | Q(ended_at__gt=self.start)
        if not (present := self._wanted()):
            return live
        if self.end:
            present &= ~Q(id__in=Tenure.objects.filter(until__gte=self.end).values("allocation"))
        former = self.tenures().values("allocation")
        # The database may use no index for either side of an OR.
        return live & (present | Q(id__in=former) if former.exists() else present)

    def findings(self) -> Q:
        """Those whose allocation had the team while they were open in the range."""
        if not self.team:
            return Q()
        its, closed_at = Q(allocation=OuterRef("allocation")), OuterRef("closed_at")
        later = Tenure.objects.filter(
            its, Q(until__gte=self.end or _LAST) | Q(until__gte=closed_at)
        )
        former = self._replace(node="").tenures().filter(its, until__gt=OuterRef("opened_at"))
        former = former.filter(since__lt=Coalesce(closed_at, Value(_LAST)))
        return (Q(allocation__team=self.team) & ~Exists(later)) | Q(Exists(former))

    def tenures(self) -> QuerySet[Tenure]:
        return Tenure.objects.filter(
            self._wanted(), since__lt=self.end or _LAST, until__gt=self.start or _FIRST
        )

    def held(self, allocations: Sequence[Allocation]) -> dict[str, Held]:
        """By id: the last team and node that each had in the range, of those asked about."""
        found = {each.id: Held(each.team, each.node_id) for each in allocations}
        end, newest_first = self.end or _LAST, Tenure.objects.order_by("-until", "-pk")
        settled = set()
        for each in bulk.filter_in(newest_first, "allocation", found):
            id = each.allocation_id
            # What followed this tenure stands, if it began in time and is what was asked about.
            if id in settled or (each.until < end and self._matches(found[id])):
                settled.add(id)
            else:
                found[id] = Held(each.team, each.node_id)
        return found

    def _wanted(self) -> Q:
        return Q(**{name: value for name in Held._fields if (value := getattr(self, name))})

    def _matches(self, held: Held) -> bool:
        return self.team in ("", held.team) and self.node in ("", held.node)


@trail.requires_write
def close(allocations: Sequence[Allocation]) -> None:
    """Before these live ones are given another team or node."""
    ends = Tenure.objects.order_by("until").values_list("allocation", "until")
    last = dict(bulk.filter_in(ends, "allocation", [each.id for each in allocations]))
    now = trail.now()
    Tenure.objects.bulk_create(
        [
            Tenure(allocation=each, team=each.team, node_id=each.node_id, since=since, until=now)
            for each in allocations
            if (since := last.get(each.id, each.started_at)) < now
        ]
    )

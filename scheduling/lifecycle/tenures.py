"""The team and node that an allocation had in the past. Its own row has only the latest."""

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
    """A half-open range of time, optionally limited to one team and one node."""

    start: datetime | None = None
    end: datetime | None = None
    team: str = ""
    node: str = ""

    @classmethod
    def instant(cls, at: datetime, *, team: str = "", node: str = "") -> "During":
        tick = timedelta(microseconds=1)
        return cls(at, min(at, _LAST - tick) + tick, team, node)

    def allocations(self) -> Q:
        """Matches the allocations that were live in the range, with that team and node then."""
        live = Q(started_at__lt=self.end) if self.end else Q()
        if self.start:
            live &= Q(ended_at=None) | Q(ended_at__gt=self.start)
        if not (present := self._wanted()):
            return live
        if self.end:
            present &= ~Q(id__in=Tenure.objects.filter(until__gte=self.end).values("allocation"))
        former = self.tenures().values("allocation")
        # Avoid the OR where possible, because the database may then use no index for either side.
        return live & (present | Q(id__in=former) if former.exists() else present)

    def findings(self) -> Q:
        """Matches the findings that were open in the range while their allocation had the team."""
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
        """By allocation id, the last matching team and node that it had in the range."""
        found = {each.id: Held(each.team, each.node_id) for each in allocations}
        end, newest_first = self.end or _LAST, Tenure.objects.order_by("-until", "-pk")
        settled = set()
        for each in bulk.filter_in(newest_first, "allocation", found):
            id = each.allocation_id
            # Keep the later team and node if they began within the range and match.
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
    """Stores the current team and node of live allocations, before the caller changes either."""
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

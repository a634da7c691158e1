"""This process's copy of all that bears on placement, kept in step by reading the trail.

It is only touched inside writing(), so the chain's head is its lock too.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db.models import QuerySet

from accounts.models import Team
from audit import bulk, trail
from gpuledger_agent.wire import NodeDescription
from inventory.models import Gpu, Node
from inventory.models.nodes import Nodes, cordon_text
from inventory.services.polling import expire_overdue_nodes
from scheduling.engine import types as engine
from scheduling.engine.fleet import Fleet
from scheduling.models import Allocation, Holding, Job, Occupation
from scheduling.models.allocations import read_placement
from scheduling.services.sharing import share_texts
from scheduling.spec.types import Demand

# Further behind than this, loading everything is quicker than catching up.
MAX_EVENTS_BEHIND = 50_000
NODES_AT_ONCE = 200
# These free nothing, so they are no reason to serve the queue again.
SERVED_KINDS = frozenset({"job.submitted", "job.queued", "job.reused", "allocation.started"})
HOLD_KINDS = frozenset({"allocation.started", "allocation.ended"})
QUEUED_JOBS = Job.objects.filter(in_queue=True).defer("source")
ALLOCATIONS = Allocation.objects.filter(job__scheduler="").values_list(
    "id", "job", "job__name", "job__team", "placement_json", "ended_at"
)
FINISHED = ALLOCATIONS.exclude(ended_at=None)
# The engine knows of one holder for each GPU, so those of other schedulers only withhold it.
FOREIGN_HOLDINGS = Holding.objects.filter(ours=False)
FOREIGN_NODES = FOREIGN_HOLDINGS.values_list("allocation__node", flat=True)


@dataclass
class Waiting:
    """A job in the queue."""

    id: str
    name: str
    team: str
    rank: tuple[float, int]  # the lowest goes first
    reserves_from: datetime
    demand: Demand
    finished: dict[str, engine.Placement] = field(default_factory=dict)

    @classmethod
    def of(cls, job: Job) -> "Waiting":
        rank = (-job.priority, job.number)
        reserves_from = job.submitted_at + timedelta(seconds=settings.RESERVE_AFTER_SECONDS)
        return cls(job.id, job.name, job.team, rank, reserves_from, job.spec.demand)


class Snapshot:
    def __init__(self) -> None:
        self.position: trail.Position | None = None  # None: not to be trusted
        self._clear()

    def _clear(self) -> None:
        self.fleet = Fleet()
        self.waiting: dict[str, Waiting] = {}
        self._quotas: dict[str, int | None] = {}
        self._held_by_team: Counter[str] = Counter()
        self._holds: dict[str, tuple[str, int]] = {}  # allocation -> team, GPUs
        self._lost_slices: set[str] = set()  # allocations that hold a slice which is gone
        self.reservation: tuple[Waiting, engine.Reservation] | None = None
        self.claims: dict[str, tuple[Waiting, int]] = {}  # by team: GPUs of its quota
        self.serve_at: datetime | None = None  # when the whole queue is next due a pass

    def request(self, job: Waiting, only_node: str | None = None) -> engine.Request:
        finished = tuple(job.finished.values())
        return engine.Request(job.id, job.demand, finished, self.quota_for(job), only_node)

    def quota_for(self, job: Waiting) -> engine.Quota | None:
        if (limit := self._quotas.get(job.team)) is None:
            return None
        held, claim = self._held_by_team[job.team], self.claims.get(job.team)
        if claim and claim[0].rank < job.rank:
            return engine.Quota(job.team, limit, held, claim[1], claim[0].name)
        return engine.Quota(job.team, limit, held)

    def reservation_against(self, job: Waiting) -> engine.Reservation | None:
        if self.reservation and self.reservation[0].rank < job.rank:
            return self.reservation[1]
        return None

    def serve_by(self, moment: datetime) -> None:
        self.serve_at = min(self.serve_at or moment, moment)

    def hold(self, hold: engine.Hold, team: str) -> None:
        self.fleet.hold(hold)
        self._holds[hold.allocation] = team, len(hold.placement.uuids)
        self._held_by_team[team] += len(hold.placement.uuids)

    def _release(self, allocation: str) -> None:
        team, gpus = self._holds.pop(allocation)
        self._held_by_team[team] -= gpus
        self.fleet.release(allocation)

    @contextmanager
    def changing(self) -> Iterator[None]:
        """For changes made here and in the database together. A rollback later on shows as a
        position that is not in the trail."""
        self.position = None
        yield
        self.position = trail.position()

    def advance(self) -> None:
        """Catches up with the trail."""
        was, head = self.position, trail.position()
        if was == head:
            return
        with self.changing():
            events = _events_since(was, head) if was else []
            # A job that changes team takes its holdings along, which is too rare to follow.
            if events and all(kind != "job.team_changed" for kind, *_ in events):
                self._follow(events)
            else:
                self._load()

    def _load(self) -> None:
        self._clear()
        self.serve_by(trail.now())
        live = Node.objects.exclude(state=Node.State.RETIRED)
        self.fleet = Fleet(_engine_nodes(live, self._withheld(Gpu.objects.all())))
        self._load_quotas()
        self._load_waiting(QUEUED_JOBS.all())
        self._load_allocations(ALLOCATIONS.filter(ended_at=None))

    def _follow(self, events: Iterable[tuple[str, ...]]) -> None:
        nodes, jobs, allocations, kinds = set(), set(), set(), set()
        for kind, node, job, allocation in events:
            if kind.startswith(("node.", "gpu.")):
                nodes.add(node)
            elif kind in HOLD_KINDS:
                if allocation in self._holds and job not in self.waiting:
                    self._release(allocation)  # its start is behind us, so this is its end
                else:
                    allocations.add(allocation)
                if allocation in self._lost_slices:
                    self._lost_slices.remove(allocation)
                    nodes.add(node)
            elif not kind.startswith(("job.", "team.")):
                continue
            # A job that has left the queue never comes back to it.
            if kind == "job.submitted" or job in self.waiting:
                jobs.add(job)
            kinds.add(kind)
        if kinds - SERVED_KINDS:
            self.serve_by(trail.now())
        if "team.quota_changed" in kinds:
            self._load_quotas()
        self._reload_nodes(
            sorted(nodes.union(bulk.among(FOREIGN_NODES, "allocation", allocations)))
        )
        self._reload_jobs(jobs)
        self._load_allocations(bulk.among(ALLOCATIONS, "pk", allocations))

    def _load_quotas(self) -> None:
        self._quotas = dict(Team.objects.exclude(gpu_quota=None).values_list("name", "gpu_quota"))

    def _reload_nodes(self, names: Sequence[str]) -> None:
        for chunk in bulk.chunks(names):
            live = Node.objects.filter(name__in=chunk).exclude(state=Node.State.RETIRED)
            gone = set(chunk)
            for node in _engine_nodes(live, self._withheld(Gpu.objects.filter(node__in=chunk))):
                self.fleet.put_node(node)
                gone.remove(node.description.name)
            for name in gone:
                self.fleet.remove_node(name)

    def _withheld(self, gpus: QuerySet[Gpu]) -> dict[str, dict[str, str]]:
        """By node, the GPUs that are off offer for a reason that no fingerprint shows."""
        withheld: dict[str, dict[str, str]] = defaultdict(dict)
        lost = gpus.filter(present=False, parent__isnull=False, holdings__live=True)
        # While the card is still split, its other slices are fenced off and stay usable.
        lost = lost.exclude(parent__in=gpus.filter(mig_enabled=True))
        for node, card, allocation in lost.values_list("node", "parent", "holdings__allocation"):
            withheld[node][str(card)] = "the card of a held slice that is gone"
            self._lost_slices.add(allocation)
        occupied = Occupation.objects.filter(ended_at=None, gpu__in=gpus)
        for node, uuid, occupant in occupied.values_list("node", "gpu", "occupant"):
            withheld[node][uuid] = f"in use by {occupant}"
        foreign = FOREIGN_HOLDINGS.filter(live=True, gpu__in=gpus)
        for node, uuid, job in foreign.values_list("gpu__node", "gpu", "allocation__job__name"):
            withheld[node][uuid] = f"held by {job}"
        for gpu in gpus.filter(cordoned=True):
            withheld[gpu.node_id][gpu.uuid] = cordon_text(gpu.cordon_reason)
        absent = gpus.filter(present=False, parent=None)
        for node, uuid, successor in absent.values_list("node", "uuid", "replaced_by"):
            withheld[node][uuid] = (
                f"replaced by {successor}" if successor else f"last seen on {node}"
            )
        return withheld

    def _reload_jobs(self, ids: Collection[str]) -> None:
        before = {id: self.waiting.pop(id) for id in ids if id in self.waiting}
        queued = list(bulk.among(QUEUED_JOBS, "pk", ids))
        self._load_waiting(job for job in queued if job.id not in before)
        for job in queued:
            if job.id in before:
                self.waiting[job.id] = Waiting.of(job)
                self.waiting[job.id].finished = before[job.id].finished

    def _load_waiting(self, jobs: Iterable[Job]) -> None:
        begun = []
        for job in jobs:
            self.waiting[job.id] = Waiting.of(job)
            self.serve_by(self.waiting[job.id].reserves_from)
            begun.append(job.id)
        self._load_allocations(bulk.among(FINISHED, "job", begun))

    def _load_allocations(self, rows: Iterable[tuple[Any, ...]]) -> None:
        # Those that ended go first: a newer one may hold the same GPU.
        for id, job, name, team, text, ended_at in sorted(rows, key=lambda row: row[-1] is None):
            if ended_at is None and id not in self._holds:
                self.hold(engine.Hold(id, job, name, read_placement(text)), team)
            elif ended_at and id in self._holds:
                self._release(id)
            if ended_at and job in self.waiting:
                self.waiting[job].finished[id] = read_placement(text)


def _events_since(was: trail.Position, head: trail.Position) -> list[tuple[str, ...]]:
    """Their kinds and subjects; none if `was` is far behind, or was rolled back."""
    if not 0 < head.number - was.number <= MAX_EVENTS_BEHIND:
        return []
    columns = "hash, kind, node, job, allocation"
    rows = bulk.fetch(
        f"SELECT {columns} FROM audit_event WHERE number >= %s ORDER BY number", was.number
    )
    return [row[1:] for row in rows[1:]] if rows and rows[0][0] == was.hash else []


def _engine_nodes(nodes: Nodes, withheld: Mapping[str, Mapping[str, str]]) -> Iterator[engine.Node]:
    texts: dict[str, str] = {}
    for node in nodes.with_fingerprints().iterator(NODES_AT_ONCE):
        if node.fingerprint:
            yield engine.Node(
                NodeDescription(node.name, node.labels, share_texts(node.fingerprint, texts)),
                unavailable=node.unavailable,
                withheld=withheld.get(node.name, {}),
            )


_snapshot = Snapshot()


def current() -> Snapshot:
    """Inside writing(): the snapshot, as of now."""
    expire_overdue_nodes()
    _snapshot.advance()
    return _snapshot

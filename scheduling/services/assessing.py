"""One live allocation's verdict and problems, from the scene on its node."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from django.conf import settings

from audit import trail
from gpuledger_agent.observation import Workload
from inventory.models import Node
from scheduling.drift import compare, problems
from scheduling.drift.readings import Poll, after_poll
from scheduling.drift.types import Judgement, Kind, Problem, key_of
from scheduling.models import Allocation
from scheduling.selectors import holders_of, polls_run_out_before
from scheduling.services import judging
from scheduling.services.scenes import Scene


class Assessment:
    """Stores new evidence and sets the verdict. The caller saves the allocation."""

    def __init__(
        self, scene: Scene, allocation: Allocation, workloads: Sequence[Workload], actor: str
    ) -> None:
        self._scene, self._allocation, self._workloads = scene, allocation, workloads
        self._given = allocation.given
        # Evidence from before it began is not held against it.
        self._observed_at = scene.observed_after(allocation.timers_start)
        rows = scene.evidence[allocation.id]
        self._readings = [row.reading for row in rows]
        if scene.observation and self._observed_at:
            poll = Poll(scene.observation, self._observed_at, scene.usable)
            self._readings = after_poll(self._given, self._readings, workloads, poll)
            judging.keep(allocation, rows, self._readings)
        self.judgement = self._judge()
        judging.set_verdict(allocation, self.judgement, actor)
        self._due: list[datetime] = []
        self.undecided: set[str] = set()  # keys of findings that cannot be checked now
        self.problems = [*self._drift(), *self._constraint(), *self._waste()]
        allocation.review_at = self._next_review()

    def _judge(self) -> Judgement:
        case = compare.Circumstances(
            now=trail.now(),
            parents=self._scene.parents,
            absent=self._given.uuids - self._scene.usable,
            polls_are_fresh=bool(self._observed_at and self._observed_at > polls_run_out_before()),
            is_gone=bool(self._allocation.gone_since),
            breaks_constraints=bool(self._allocation.violations),
        )
        return compare.judge(self._given, self._readings, case)

    def _drift(self) -> Iterator[Problem]:
        given, judgement = self._given, self.judgement
        if not (judgement.missing or judgement.unexpected or judgement.failure):
            return
        evidence = problems.evidence_of(self._workloads, self._readings)
        holders = {uuid: each.job_name for uuid, each in holders_of(judgement.unexpected).items()}
        if mismatch := problems.mismatch(given, judgement, self._workloads, holders, evidence):
            yield mismatch
        is_ready = self._scene.node.current_state == Node.State.READY
        if judgement.lost or (self._fails_alone() and is_ready):
            yield problems.access_lost(given, judgement, evidence)
        elif self._fails_alone():
            self.undecided.add(key_of(Kind.ACCESS_LOST, given.id))

    def _fails_alone(self) -> bool:
        """Its NVML has stopped working, and nothing is known to be wrong with its GPUs."""
        uuids, sound = self._given.uuids, self._scene.usable - self._scene.faulty
        return (
            bool(self.judgement.failure and self._allocation.ever_verified and uuids)
            and uuids <= sound
        )

    def _constraint(self) -> Iterator[Problem]:
        own = self._allocation
        # Only another scheduler can give a GPU twice, and it may as it hands one over.
        twice = {
            uuid: each.job.name
            for uuid in own.uuids
            for each in self._scene.disputed.get(uuid, ())
            if each is not own
            and (each.job.scheduler or own.job.scheduler)
            and not (each.stopping_since or own.stopping_since or (each.shared and own.shared))
        }
        if own.violations or twice:
            yield problems.constraint(self._given, own.violations, twice)

    def _waste(self) -> Iterator[Problem]:
        allocation, at, observation = self._allocation, self._observed_at, self._scene.observation
        if not (at and observation and self._given.uuids):
            return
        patience = timedelta(seconds=settings.NEVER_STARTED_SECONDS)
        if not (allocation.seen_at or self._readings):
            if at - allocation.timers_start < patience:
                self._due.append(allocation.timers_start + patience)
            elif observation.complete:
                yield problems.never_started(self._given, patience)
            elif self._given.uuids.isdisjoint(self._scene.computing):
                self.undecided.add(key_of(Kind.NEVER_STARTED, allocation.id))
        window = timedelta(seconds=settings.IDLE_SECONDS)
        since = {
            uuid: max(self._scene.idle_since.get(uuid, at), allocation.timers_start)
            for uuid in self._given.uuids
        }
        self._due += [at + window - (at - each) % window for each in since.values()]
        if idle := {uuid: at - each for uuid, each in since.items() if at - each >= window}:
            yield problems.idle(self._given, idle)

    def _next_review(self) -> datetime | None:
        allocation = self._allocation
        if not self._observed_at:
            return allocation.timers_start
        if allocation.stopping_since and not self._scene.observed_after(allocation.stopping_since):
            return allocation.stopping_since
        if allocation.gone_since:
            self._due.append(allocation.gone_since + timedelta(seconds=settings.GRACE_SECONDS))
        return min(self._due, default=None)

"""Works out one allocation's verdict from the evidence on its node, and stores both."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from django.conf import settings

from audit import trail
from gpuledger_agent.observation import Workload
from inventory.models import Node
from scheduling.acting import clusters
from scheduling.events import AllocationEvent
from scheduling.models import Allocation, Evidence
from scheduling.selectors import all_holders_of, polls_run_out_before
from scheduling.verification import share_use
from scheduling.verification.node_state import NodeState
from scheduling.verification.rules import allocation_problems, commands, compare, slurm_jobs
from scheduling.verification.rules.readings import Poll, after_poll
from scheduling.verification.rules.types import (
    USE,
    Judgement,
    Kind,
    Problem,
    Reading,
    Verdict,
    key_of,
)
from scheduling.verification.rules.wording import holder_names

ASK_AGAIN_AFTER = timedelta(minutes=1)
VERDICT_FIELDS = (
    *("verdict", "basis", "verified_until", "rests_on_polls", "ever_verified", "ever_drifted"),
    *("verdict_since", "seconds_verified", "seconds_drifting"),
)


@trail.requires_write
def store_evidence(
    allocation: Allocation, rows: Sequence[Evidence], readings: Sequence[Reading]
) -> None:
    """Replaces the allocation's stored evidence, `rows`, with `readings`."""
    stored = {row.reading: row.pk for row in rows}
    if dropped := [pk for reading, pk in stored.items() if reading not in readings]:
        Evidence.objects.filter(pk__in=dropped).delete()
    Evidence.objects.bulk_create(
        Evidence.of(allocation, each) for each in readings if each not in stored
    )


@trail.requires_write
def note_expiry(allocation: Allocation) -> None:
    """Records that the allocation became unverified, if its evidence has expired unnoticed."""
    if allocation.current_verdict[0] != allocation.verdict:
        set_verdict(allocation, Judgement(Verdict.UNVERIFIED), trail.SYSTEM)
        allocation.save(update_fields=VERDICT_FIELDS)


def set_verdict(allocation: Allocation, judgement: Judgement, actor: str) -> None:
    """The caller saves VERDICT_FIELDS."""
    before = {"verdict": allocation.verdict, "basis": allocation.basis}
    after = {"verdict": judgement.verdict.value, "basis": judgement.basis}
    if before != after:
        # The change dates from when the evidence expired, which may be before this review.
        since = min(allocation.evidence_runs_out_at or trail.now(), trail.now())
        since = max(since, allocation.verdict_since or since)
        trail.record(
            AllocationEvent.VERDICT,
            f"The verdict on {allocation.job.name} is {judgement.verdict}",
            actor=actor,
            gpus=allocation.uuids,
            before=before,
            after={**after, "since": since},
            **allocation.subjects,
        )
        _close_span(allocation, since)
    allocation.verdict, allocation.basis = judgement.verdict.value, judgement.basis
    allocation.verified_until = judgement.verified_until
    allocation.rests_on_polls = judgement.rests_on_polls
    allocation.ever_verified |= judgement.verdict == Verdict.VERIFIED
    allocation.ever_drifted |= judgement.verdict == Verdict.DRIFT


def _close_span(allocation: Allocation, at: datetime) -> None:
    seconds = allocation.seconds_by_verdict(at)
    allocation.seconds_verified = seconds[Verdict.VERIFIED]
    allocation.seconds_drifting = seconds[Verdict.DRIFT]
    allocation.verdict_since = at


class AllocationReview:
    """Stores one allocation's new evidence, sets its verdict and lists its problems.

    The caller saves the allocation.
    """

    def __init__(
        self, state: NodeState, allocation: Allocation, workloads: Sequence[Workload], actor: str
    ) -> None:
        self._state, self._allocation, self._workloads = state, allocation, workloads
        self._allocated = commands.with_command_id(allocation.allocated, state.observation)
        # An observation from before the allocation began is ignored.
        self._observed_at = state.observed_after(allocation.timers_start)
        rows = state.evidence[allocation.id]
        self._readings = [row.reading for row in rows]
        if state.observation and self._observed_at:
            poll = Poll(state.observation, self._observed_at, state.usable)
            self._readings = after_poll(self._allocated, self._readings, workloads, poll)
            store_evidence(allocation, rows, self._readings)
        self.judgement = self._judge()
        set_verdict(allocation, self.judgement, actor)
        # It computes on other cards than its own through no fault of its own.
        self.is_misled = any(
            slurm_jobs.misled_onto(each, self._allocated.uuids, state.observation)
            for each in workloads
            if state.observation
        )
        self._due: list[datetime] = []
        self.undecided: set[str] = set()  # keys of findings that cannot be checked now
        self.problems = [*self._drift(), *self._constraint(), *self._over_share()]
        self.problems += self._unless_it_may_be_over(list(self._waste()))
        allocation.review_at = self._next_review()

    def _judge(self) -> Judgement:
        case = compare.Circumstances(
            now=trail.now(),
            parents=self._state.parents,
            absent=self._allocated.uuids - self._state.usable,
            polls_are_fresh=bool(self._observed_at and self._observed_at > polls_run_out_before()),
            is_gone=bool(self._allocation.gone_since),
            breaks_constraints=bool(self._allocation.violations),
        )
        return compare.judge(self._allocated, self._readings, case)

    def _drift(self) -> Iterator[Problem]:
        allocated, judgement = self._allocated, self.judgement
        if not (judgement.missing or judgement.unexpected or judgement.failure):
            return
        evidence = allocation_problems.evidence_of(self._workloads, self._readings)
        held = all_holders_of(judgement.unexpected).items()
        holders = holder_names((uuid, each.job_name) for uuid, its in held for each in its)
        if mismatch := allocation_problems.mismatch(
            allocated, judgement, self._workloads, holders, evidence
        ):
            yield mismatch
        is_ready = self._state.node.current_state == Node.State.READY
        if judgement.lost or (self._only_container_fails() and is_ready):
            yield allocation_problems.access_lost(allocated, judgement, self._workloads, evidence)
        elif self._only_container_fails():
            self.undecided.add(key_of(Kind.ACCESS_LOST, allocated.id))

    def _only_container_fails(self) -> bool:
        """Whether NVML has stopped working in the container, though its GPUs seem sound."""
        uuids, sound = self._allocated.uuids, self._state.usable - self._state.faulty
        return (
            bool(self.judgement.failure and self._allocation.ever_verified and uuids)
            and uuids <= sound
        )

    def _constraint(self) -> Iterator[Problem]:
        own = self._allocation
        # Only another scheduler can give out a GPU twice. That is no problem while one of the two
        # allocations is stopping, or if both share by design.
        twice = {
            uuid: each.job.name
            for uuid in own.uuids
            for each in self._state.disputed.get(uuid, ())
            if each is not own
            and (each.job.is_placed_externally or own.job.is_placed_externally)
            and not (each.stopping_since or own.stopping_since or (each.shared and own.shared))
        }
        if own.violations or twice:
            yield allocation_problems.constraint(self._allocated, own.violations, twice)

    def _over_share(self) -> Iterator[Problem]:
        """Memory that is unknown neither opens the finding nor closes it."""
        allocation = self._allocation
        if not allocation.gpu_memory_mib:
            return
        use = share_use.use_of(self._state, allocation.uuids[0], self._workloads)
        if self._observed_at and use.least_mib > allocation.gpu_memory_mib:
            yield share_use.over_share(self._state, allocation, use)
        elif use.mib is None or not self._observed_at:
            self.undecided.add(key_of(Kind.OVER_SHARE, allocation.id))

    def _waste(self) -> Iterator[Problem]:
        allocation, at, observation = self._allocation, self._observed_at, self._state.observation
        if not (at and observation and self._allocated.uuids):
            return
        if allocation.job.via and not (allocation.binding or allocation.seen_at):
            return  # Nomad has yet to place it, and its job says why
        patience = timedelta(seconds=settings.NEVER_STARTED_SECONDS)
        if not (allocation.seen_at or self._readings):
            if at - allocation.timers_start < patience:
                self._due.append(allocation.timers_start + patience)
            elif observation.complete:
                by_agent = allocation.job.started_by_agent
                yield allocation_problems.never_started(
                    self._allocated, patience, by_agent=by_agent
                )
            elif not self._state.may_be_work_of(allocation):
                self.undecided.add(key_of(Kind.NEVER_STARTED, allocation.id))
        window = timedelta(seconds=settings.IDLE_SECONDS)
        since = {
            uuid: max(self._idle_since(uuid) or at, allocation.timers_start)
            # A GPU that the job cannot reach has a finding of its own, and was not left idle.
            for uuid in self._allocated.uuids.difference(self.judgement.missing)
        }
        self._due += [at + window - (at - each) % window for each in since.values()]
        idle = {uuid: at - each for uuid, each in since.items() if at - each >= window}
        if idle and not self.is_misled:
            placement = allocation.placement
            fraction = float(placement.gpu_count) if placement.gpu_memory_mib else 1
            yield allocation_problems.idle(self._allocated, idle, fraction)

    def _unless_it_may_be_over(self, waste: list[Problem]) -> list[Problem]:
        """While a mirror is behind, an allocation with no work may have ended long ago."""
        is_external = self._allocation.job.is_run_externally
        if not (waste and is_external and self._observed_at) or self._workloads:
            return waste
        cluster = clusters.cluster_of(self._state.node) if self._state.node.mirror else None
        if not (cluster and cluster.is_behind):
            return waste
        self.undecided.update(each.key for each in waste)
        self._due.append(self._observed_at + ASK_AGAIN_AFTER)
        return []

    def _idle_since(self, uuid: str) -> datetime | None:
        """A share is idle while its card is, and also while it has no process on the card."""
        of_card, listed = self._state.idle_since(uuid), self._state.listed_since(uuid)
        if not (listed and self._allocation.gpu_memory_mib):
            return of_card
        use = share_use.use_of(self._state, uuid, self._workloads)
        if use.by_pid or use.may_be_more:
            return of_card
        absent = max([listed, *(each.taken_at for each in self._readings if each.source == USE)])
        return min(absent, of_card or absent)

    def _next_review(self) -> datetime | None:
        allocation = self._allocation
        if not self._observed_at:
            return allocation.timers_start
        if allocation.stopping_since and not self._state.observed_after(allocation.stopping_since):
            return allocation.stopping_since
        if allocation.gone_since:
            self._due.append(allocation.gone_since + timedelta(seconds=settings.GRACE_SECONDS))
        return min(self._due, default=None)

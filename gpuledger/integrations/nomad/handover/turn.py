"""One turn of one handover. No lock is held while Nomad is asked, so each write reads afresh."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

from accounts.roles import Actor, Role
from audit import trail
from gpuledger.integrations.mirrors.endpoints import TIMEOUT_SECONDS
from gpuledger.integrations.mirrors.sync_lease import Lease
from gpuledger.integrations.nomad import intake, replies
from gpuledger.integrations.nomad.client import Client
from gpuledger.integrations.nomad.handover import departures
from gpuledger.integrations.nomad.handover.departures import (
    LATE,
    REFUSED,
    Departure,
    Facts,
    LateTry,
)
from gpuledger.integrations.nomad.handover.registered import (
    MARK,
    Found,
    HeldUp,
    Registered,
    Rejected,
)
from gpuledger_common import bulk
from gpuledger_common.errors import Forbidden
from scheduling.handover import instances
from scheduling.handover.events import HandoverEvent
from scheduling.handover.instances import is_wanted
from scheduling.lifecycle import stopping
from scheduling.models import Allocation, HandedInstance, HandedJob, Handover, Job, Offer
from scheduling.placement import queue
from scheduling.selectors import get_job
from scheduling.spec.documents import Document
from scheduling.spec.handover import guard, pinning

Ending = Allocation.Ending
PLACE_WITHIN = timedelta(seconds=30)  # doubled for each time that it has not been placed
MOST_DOUBLINGS = 4
# A registration that got no answer may reach Nomad for this long.
IN_FLIGHT = timedelta(seconds=TIMEOUT_SECONDS + 10)
TIME_FOR_A_POLL = timedelta(seconds=30)
PAUSE_SECONDS = 0.05
NOTHING = Found(None, b"", False, [], [])


class Turn:
    def __init__(
        self,
        lease: Lease,
        client: Client,
        id: str,
        listed: Mapping[str, replies.Allocation],
        patient_until: float,
        check_version: Callable[[], object],
    ) -> None:
        """Until `patient_until` on the monotonic clock, it waits for Nomad's scheduler."""
        self._lease, self._listed, self._check_version = lease, listed, check_version
        self._actor, self._patient_until = Actor(lease.mirror.actor, Role.OPERATOR), patient_until
        self.handover = Handover.objects.get(pk=id)
        self._nomad = Registered(client, self.handover)
        self._load()

    @property
    def wanted(self) -> list[HandedInstance]:
        return list(filter(is_wanted, self._instances))

    def take(self) -> None:
        """Raises a Refusal or a MirrorError if it gets no further for now."""
        self._follow(self._read() if self.handover.sent_at else NOTHING)
        if self.wanted and (self._found.is_gated or not self._has_arrived):
            self._send()
        if self._take_out():
            self._follow(self._read_once_scheduled())

    def is_at_rest(self) -> bool:
        """Whether nothing is left to do until Nomad or the ledger changes. It needs the lock."""
        self._load()
        return all(
            bool(each.allocation.binding) if is_wanted(each) else each.pk in self._over
            for each in self._instances
        )

    @property
    def _has_arrived(self) -> bool:
        """Whether Nomad has ever had the job."""
        return self.handover.create_index is not None

    def _load(self) -> None:
        self._instances = list(instances.with_allocations().filter(handover=self.handover))

    @contextmanager
    def _write(self) -> Iterator[None]:
        with self._lease.write_transaction():
            self._load()
            yield
            queue.serve_queue()

    def _read(self) -> Found:
        bound = {instances.nomad_id_of(each.allocation.binding) for each in self._instances}
        return self._nomad.read(bound)

    def _read_once_scheduled(self) -> Found:
        while (found := self._read()).is_scheduling and time.monotonic() < self._patient_until:
            time.sleep(PAUSE_SECONDS)
        return found

    def _follow(self, found: Found) -> None:
        """Brings the ledger in line with what Nomad has."""
        self._found = found
        with self._write():
            if not self.handover.place_by:  # so that a job that Nomad refuses gives its cards back
                self.handover.place_by = trail.now() + self._time_to_place()
                self.handover.save(update_fields=["place_by"])
            self._note_arrival()
            self._note_placements()
            facts = self._facts()
            self._note_departures(facts)
            self._end_what_is_over(facts)

    def _facts(self) -> Facts:
        allocations, deadline = [e.allocation for e in self._instances], self.handover.place_by
        offers = Offer.objects.filter(via=self.handover.via)
        dead = instances.DEAD_CARDS.filter(allocation__in=allocations)
        return Facts(
            *(self.handover, self._found, self._listed),
            offers={
                each.node_id: each.offered
                for each in bulk.filter_in(offers, "node", {each.node_id for each in allocations})
            },
            dead=set(dead.values_list("allocation", flat=True)),
            late_tries=self._late_tries() if deadline and deadline <= trail.now() else None,
            is_forgotten=self._is_forgotten(),
        )

    def _is_forgotten(self) -> bool:
        """A purged job leaves evaluations behind, and one that is garbage-collected leaves none."""
        found = self._found
        has_trace = found.job or found.is_taken or found.evaluations
        return self._has_arrived and not (self.handover.is_service or has_trace)

    def _note_arrival(self) -> None:
        found, handover = self._found, self.handover
        # A purged job's evaluations outlive it, and so do its allocations in older releases.
        has_left_traces = not found.is_taken and (found.evaluations or found.allocations)
        if not self._has_arrived and (found.job or has_left_traces):
            handover.create_index = found.job.create_index if found.job else 0
            handover.place_by = trail.now() + self._time_to_place()
            handover.save(update_fields=["create_index", "place_by"])
            self._record(HandoverEvent.REGISTERED, "is registered in Nomad as")

    def _time_to_place(self) -> timedelta:
        tries = self._late_tries()
        here = max(
            sum(node == each.allocation.node_id for node, _ in tries[each.group])
            for each in self._instances
        )
        return PLACE_WITHIN * (1 << min(here, MOST_DOUBLINGS))

    def _late_tries(self) -> dict[str, list[LateTry]]:
        """By group, the tries that have run out of time since Nomad last placed it."""
        tries: dict[str, list[LateTry]] = {each.group: [] for each in self._instances}
        earlier = HandedInstance.objects.filter(
            handover__job=self.handover.job_id, group__in=tries, allocation__ended_at__isnull=False
        )
        for group, reason, node, binding in earlier.order_by("allocation__number").values_list(
            "group", "reason", "allocation__node", "allocation__binding"
        ):
            if binding:
                tries[group].clear()
            elif reason.startswith((LATE, REFUSED)):
                tries[group].append(LateTry(node, reason.startswith(REFUSED)))
        return tries

    def _note_placements(self) -> None:
        new, changed = [], []
        for each in (each for each in self._instances if not each.allocation.ended_at):
            if theirs := departures.counterpart(each, self._found):
                new += [] if each.allocation.binding else [(each.allocation, theirs.id)]
                changed += [] if each.status == theirs.client_status else [each]
                each.status = theirs.client_status
        instances.bind(new, self._actor)
        bulk.update(changed, ["status"])
        if any(each.status == "running" for each in changed):
            Job.objects.filter(pk=self.handover.job_id).exclude(start_by=None).update(start_by=None)

    def _note_departures(self, facts: Facts) -> None:
        for each in self.wanted:
            if outcome := departures.outcome(each, facts):
                self._leave(each, outcome)
        job = self._found.job
        if self.wanted and self._has_arrived and (not job or job.stop) and not facts.is_forgotten:
            reason = "It was stopped in Nomad." if job else "Nomad no longer has it."
            self._end_job(Job.State.STOPPED, reason)
        leaving = [(e, why) for e in self.wanted if (why := departures.departure(e, facts))]
        for each, why in leaving:
            self._leave(each, why)
        if any(why.is_late for _, why in leaving):
            instances.avoid_failed_nodes(get_job(self.handover.job_id))
        given_up = [why for _, why in leaving if why.is_late and why.ending == Ending.LOST]
        if given_up and get_job(self.handover.job_id).spec.demand.all_at_once:
            self._end_job(Job.State.FAILED, given_up[0].reason)
        if any(why.ending == Ending.WITHDRAWN and not e.allocation.binding for e, why in leaving):
            instances.withdraw_gang(get_job(self.handover.job_id), self._actor)
            self._load()

    def _leave(self, instance: HandedInstance, why: Departure) -> None:
        instances.leave(instance, why.ending, why.reason, self._actor, why.exit_code)

    def _end_job(self, state: Job.State, reason: str) -> None:
        its = instances.WANTED.filter(handover__job=self.handover.job_id)
        HandedInstance.objects.filter(pk__in=its).update(reason=reason)
        if not (job := get_job(self.handover.job_id)).ended_at:
            stopping.end_job(job, reason=reason, actor=self._actor, state=state)
        self._load()

    def _end_what_is_over(self, facts: Facts) -> None:
        over = [e for e in self._instances if not is_wanted(e) and self._is_over(e)]
        self._over = {each.pk for each in over}
        ending = [each for each in over if not each.allocation.ended_at]
        for each in ending:
            self._revise_ending(each, departures.outcome(each, facts))
        instances.end(ending, self._actor)
        if len(over) == len(self._instances):
            self.handover.is_open = False
            self.handover.save(update_fields=["is_open"])

    def _revise_ending(self, instance: HandedInstance, outcome: Departure | None) -> None:
        """A batch job may have finished before it could be withdrawn, and must not run again. A
        service may turn out to have failed because of its card.
        """
        allocation = instance.allocation
        revisable = (Ending.FINISHED,) if self.handover.is_service else Allocation.WAITS_AGAIN
        if outcome and allocation.ending in revisable:
            allocation.ending, instance.reason, allocation.exit_code, _ = outcome
            instance.save(update_fields=["reason"])

    def _is_over(self, instance: HandedInstance) -> bool:
        """Whether Nomad neither runs the instance nor can start it."""
        found, sent_at = self._found, self.handover.sent_at
        if not (self._has_arrived or found.is_taken):
            return not sent_at or sent_at + IN_FLIGHT <= trail.now()
        if self._is_finished_batch:
            return True
        return not (
            instance.group in found.groups
            or found.is_scheduling
            or not all(each.has_ended for each in found.of_group(instance.group))
            or self._awaits_poll(instance)
        )

    @property
    def _is_finished_batch(self) -> bool:
        """Nomad leaves such a job alone, so it is not stopped, and shows there as it ended."""
        allocations = [] if self.handover.is_service else self._found.allocations
        return bool(allocations) and all(map(departures.ended_by_itself, allocations))

    def _awaits_poll(self, instance: HandedInstance) -> bool:
        """A service can fail of a dying card before its agent has told us of the card."""
        allocation, polled_at = instance.allocation, instance.allocation.node.observed_at
        has_failed = allocation.ending == Ending.FINISHED and allocation.exit_code
        if not (has_failed and polled_at and (since := allocation.stopping_since)):
            return False
        return polled_at < since and trail.now() < since + TIME_FOR_A_POLL

    def _take_out(self) -> bool:
        """Has Nomad stop what is no longer wanted. Returns whether there was any."""
        found = self._found
        unwanted = found.groups & {each.group for each in self._instances if not is_wanted(each)}
        if not unwanted or self._is_finished_batch:
            return False
        if self.wanted:
            self._nomad.drop(found, unwanted)
            what = f"has {len(unwanted)} of its instances taken out of"
        else:
            self._nomad.stop(found)
            what = "is stopped in Nomad, where it is"
        with self._write():
            self._record(HandoverEvent.STOPPED, what)
        return True

    def _send(self) -> None:
        """Registers the job behind a gate, stores that Nomad has it, and then starts it."""
        self._check_version()
        sending = {each.pk for each in self.wanted}
        if not (job := self._pinned()):
            return None
        try:
            guard.check_allowed(job, intake.allowances_of(self._lease.mirror), self._job.team)
        except Forbidden as refusal:
            return self._fail(self._public(refusal))
        try:
            self._check_evicts_nobody(job)
            if not self._has_arrived:
                self._create(job)
            if not (self._found.is_gated and sending == {each.pk for each in self.wanted}):
                return None
            self._nomad.start(self._found, job)
        except Rejected as refusal:
            return self._fail(self._public(refusal))
        return self._follow(self._read_once_scheduled())

    def _create(self, job: Document) -> None:
        handover, earlier = self.handover, self.handover.sent_at
        with self._write():
            if not self.wanted:
                return None
            handover.sent_at = trail.now()
            handover.save(update_fields=["sent_at"])
        try:
            self._nomad.create(job)
        except (HeldUp, Rejected) as refusal:
            if isinstance(refusal, Rejected) or refusal.is_certain:
                with self._write():
                    handover.sent_at = earlier
                    handover.save(update_fields=["sent_at"])
            raise
        if not (found := self._read()).is_gated:
            return self._follow(found)
        self._found = found
        with self._write():
            return self._note_arrival()

    @property
    def _job(self) -> Job:
        return self._instances[0].allocation.job

    def _pinned(self) -> Document | None:
        """None if the job has ended, or one of its nodes has left the mirror, since the read."""
        if not (handed := HandedJob.objects.filter(pk=self.handover.job_id).first()):
            return None
        offers = Offer.objects.in_bulk({each.allocation.node_id for each in self.wanted})
        ids = {name: offer.offered.remote_id for name, offer in offers.items()}
        rows = self._lease.mirror.nodes.filter(remote_id__in=ids.values())
        nodes = {row.remote_id: row.description for row in rows}
        pins = []
        for each in self.wanted:
            at, id = each.allocation.placement, ids.get(each.allocation.node_id, "")
            if id not in nodes:
                return None
            pins.append(
                pinning.Pin(at.group, at.instance, at.gpus, id, nodes[id], each.group, each.pk)
            )
        mark = {MARK: self.handover.job_id}
        return pinning.pinned_job(handed.document, id=self.handover.id, pins=pins, meta=mark)

    def _check_evicts_nobody(self, job: Document) -> None:
        """Where Nomad preempts, a pinned job of high priority could evict one of Nomad's own."""
        if self._nomad.would_evict(job):
            raise HeldUp("Nomad would evict other work to place it, so it is not sent.")

    def _fail(self, reason: str) -> None:
        with self._write():
            self._end_job(Job.State.FAILED, reason)
        self._follow(self._found)

    def _public(self, refusal: Exception) -> str:
        if self._job.private:
            return "It can no longer be handed over. Submit it again to see why."
        return str(refusal)

    def _record(self, kind: HandoverEvent, what: str) -> None:
        job = self._job
        summary = f"Job {job.name} {what} {self.handover}"
        trail.record(kind, summary, actor=self._actor.name, job=job.id, team=job.team)

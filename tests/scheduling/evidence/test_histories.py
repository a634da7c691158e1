"""Seeded random histories of one node, with what must hold after every step."""

import os
import random
from dataclasses import replace

import pytest
from django.conf import settings

from audit import trail
from audit.models import Event
from gpuledger_agent.observation import CONTAINER
from scheduling.models import Allocation, Evidence, Finding, Occupation
from scheduling.verification import review, triggers
from scheduling.verification.rules.readings import computed_on
from tests.api_client import listing
from tests.nomad_jobs import nomad_job
from tests.polled import allocation_id, container, process

SEEDS, STEPS = int(os.environ.get("HISTORY_SEEDS", "4")), 40


class History:
    def __init__(self, api, node, clock, seed):
        self.api, self.node, self.clock, self.random = api, node, clock, random.Random(seed)
        self.cards, self.jobs, self.running, self.count = list(node.gpus), [], {}, 0
        self.shown = []  # by the last poll that could see
        self.suspect = set()  # allocations that were ever run or reported wrongly

    def step(self):
        steps = [self.submit, self.start, self.poll] * 3 + [self.poll] * 2
        steps += [self.stray, self.alter, self.alter, self.leave, self.stop, self.report]
        steps += [
            self.race,
            self.race,
            self.poll_blind,
            self.node.fail,
            self.wait,
            self.hardware,
            self.adopt,
        ]
        self.count += 1
        self.random.choice(steps)()

    def live(self):
        return {each.id: each for each in Allocation.objects.filter(ended_at=None)}

    def a_live_job(self):
        live = self.live()
        return self.random.choice([e for e in self.jobs if allocation_id(e) in live] or [None])

    def some_gpus(self):
        return self.random.sample(self.node.uuids, self.random.randint(0, 2))

    def submit(self):
        name = f"job{self.count}"
        body = self.random.choice([{"name": name}, nomad_job(name, tasks=("left", "right"))])
        job = self.api.post("/jobs", body)
        self.jobs.append(job) if job["allocations"] else self.api.stop(job)

    def start(self):
        """Mostly as it should be started, and perhaps after its allocation has ended."""
        for job in self.jobs[-3:] and [self.random.choice(self.jobs[-3:])]:
            tasks = list(job["allocations"][0]["tasks"].items())
            for task, given in self.random.choice([tasks, tasks[:1], tasks[-1:]]):
                gpus = given if self.random.random() < 0.8 else self.some_gpus()
                self.suspect |= set() if gpus == given else {allocation_id(job)}
                name, uses = f"{job['name']}-{task}", gpus[: self.random.randint(0, 1)]
                box = container(name, job, gpus, uses, started=self.count)
                workload = self.random.choice([box, box, process(name, job, gpus)])
                self.running[workload.id] = replace(workload, task=self.random.choice(["", task]))

    def stray(self):
        gpus = self.some_gpus()
        self.running[f"s{self.count}"] = container(f"s{self.count}", None, gpus, gpus[1:])

    def alter(self):
        boxes = [each for each in self.running.values() if each.kind == CONTAINER]
        for box in boxes and [self.random.choice(boxes)]:
            self.suspect.add(box.allocation)
            self.running[box.id] = replace(box, access=self.random.choice([None, ()]), processes=())

    def leave(self):
        self.running = {id: e for id, e in self.running.items() if self.random.random() < 0.5}

    def stop(self):
        if job := self.a_live_job():
            if self.random.random() < 0.7:
                self.api.stop(job)
            else:
                self.api.post(f"/allocations/{allocation_id(job)}/release", {"reason": "stuck"})

    def report(self):
        if job := self.a_live_job():
            task, given = self.random.choice(list(job["allocations"][0]["tasks"].items()))
            texts = [listing(*given), listing(self.node.uuids[0]), "No devices were found"]
            self.suspect.add(allocation_id(job))
            self.api.report(job, self.random.choice(texts), f"?task={task}")

    def adopt(self):
        for finding in Finding.objects.filter(closed_at=None).exclude(workload="")[:1]:
            url = f"/api/v1/findings/{finding.pk}/adopt"
            assert self.api.client.post(url, {}, "application/json").status_code in (200, 409)

    def hardware(self):
        at, cards = self.random.randrange(len(self.cards)), list(self.cards)
        cards[at : at + 1] = self.random.choice([[], [replace(cards[at], fault="GPU is lost")]])
        self.node.gpus = self.random.choice([cards, self.cards])

    def race(self):
        """Things happen while a poll is on its way."""
        sent = self.node.send()
        for step in self.random.choice([[self.submit, self.start], [self.start, self.stop]]):
            step()
        self.poll(sent)
        self.random.choice([self.stop, self.poll])()

    def wait(self):
        self.clock(seconds=self.random.choice([10, 20, 70, 1000]))
        triggers.sweep()

    def poll_blind(self):
        self.node.poll(complete=False, unlisted=dict.fromkeys(self.node.uuids, "Too slow."))

    def poll(self, sent=None):
        listed = {gpu.uuid for gpu in self.node.gpus}
        sound = {gpu.uuid for gpu in self.node.gpus if not gpu.fault}
        self.shown = [
            replace(
                each,
                access=each.access and tuple(uuid for uuid in each.access if uuid in listed),
                processes=tuple(use for use in each.processes if use.gpu in sound),
            )
            for each in self.running.values()
        ]
        before = self.live()
        self.node.poll(*self.shown, sent=sent)
        for ended in before.keys() - self.live().keys():
            assert not self.shown_of(before[ended]), "It was released while it ran."

    def shown_of(self, allocation):
        adopted = {each.binding for each in self.live().values()} - {allocation.binding}
        return [
            each
            for each in self.shown
            if f"adopted:{each.id}" == allocation.binding
            or (each.allocation == allocation.id and f"adopted:{each.id}" not in adopted)
        ]


def ledger():
    return (
        Event.objects.count(),
        list(Allocation.objects.order_by("pk").values("verdict", "basis", "ended_at")),
        list(Evidence.objects.order_by("pk").values()),
        list(Finding.objects.exclude(kind="idle").order_by("pk").values()),
        list(Occupation.objects.order_by("pk").values()),
    )


def check_a_review_finds_nothing_new(history):
    before = ledger()
    with trail.write_transaction():
        review.review_nodes([history.node.name])
    assert ledger() == before


def check_nothing_in_use_is_offered(history, offered):
    for uuid in {uuid for each in history.shown for uuid in computed_on(each)}:
        assert not offered(uuid)


def check_what_polls_verify_has_exactly_its_gpus(history):
    for allocation in history.live().values():
        verdict, basis = allocation.current_verdict
        if verdict == "verified" and basis != "report":
            own = history.shown_of(allocation)
            has = {uuid for each in own for uuid in (*(each.access or ()), *computed_on(each))}
            assert has == set(allocation.uuids)


def check_only_what_went_wrong_has_drifted(history):
    drifted = Allocation.objects.filter(ever_drifted=True, binding="")
    assert set(drifted.values_list("id", flat=True)) <= history.suspect


def check_all_ends_once_everything_has_left(history, offered):
    history.running, history.node.gpus = {}, history.cards
    for allocation in history.live().values():
        history.api.delete(f"/jobs/{allocation.job_id}")
    history.poll()
    history.poll()
    assert history.live() == {}
    assert list(Finding.objects.filter(closed_at=None)) == []
    assert all(map(offered, history.node.uuids))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in range(1, SEEDS))]
)
def test_the_ledger_stays_true_whatever_happens(api, node, clock, offered, seed):
    history = History(api, node, clock, seed)
    for step in range(STEPS):
        history.step()
        check_nothing_in_use_is_offered(history, offered)
        check_what_polls_verify_has_exactly_its_gpus(history)
        check_only_what_went_wrong_has_drifted(history)
        if step % 5 == 0:
            # The second shows nothing new, so it is judged only if something made it due.
            history.poll()
            clock(seconds=settings.POLL_SECONDS)
            history.poll()
            check_a_review_finds_nothing_new(history)
    check_all_ends_once_everything_has_left(history, offered)

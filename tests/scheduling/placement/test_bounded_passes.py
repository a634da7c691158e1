"""No caller's jobs keep the write lock for long, and all of them are placed in the end."""

import json
import re
from itertools import count
from threading import Event

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from accounts.roles import COMMAND_LINE
from accounts.services import set_quota
from audit import trail
from audit.models import Event as TrailEvent
from scheduling.engine import allowance
from scheduling.lifecycle import records, stopping
from scheduling.models import Allocation, Job, UnfinishedStop
from scheduling.placement import deferred, queue, submission
from scheduling.placement.group_commit import GroupCommit
from scheduling.spec.rules import evaluation
from scheduling.verification import node_state
from tests import threads
from tests.api_client import Api, gpus_of
from tests.nomad_jobs import nomad_job
from tests.polled import PolledNode


class Judged:
    """Each regular expression that is judged on a node takes `seconds`, by the engine's clock."""

    def __init__(self, monkeypatch):
        self.now, self.seconds, self.under_the_lock = 0.0, 0.02, 0
        self._patterns = count()
        satisfies = evaluation.text_satisfies

        def judge(*question):
            self.now += self.seconds
            self.under_the_lock += trail._current.write is not None
            return satisfies(*question)

        monkeypatch.setattr(evaluation, "text_satisfies", judge)
        monkeypatch.setattr(allowance, "thread_time", lambda: self.now)
        monkeypatch.setattr(allowance, "perf_counter", lambda: self.now)

    def job(self, name, rules=20, extra="", **options):
        rule = 'constraint {\nattribute = "${node.unique.name}"\nregexp = "n|%d"\n}\n'
        extra += "\n" + "".join(rule % next(self._patterns) for _ in range(rules))
        return nomad_job(name, extra=extra, **options)


@pytest.fixture
def judged(monkeypatch):
    return Judged(monkeypatch)


@pytest.fixture
def heavy(db):
    return Api("heavy", "submitter", "speech")


def state(job):
    return Job.objects.get(pk=job["id"]).state


def test_a_slow_job_is_placed_before_its_submission_is_answered(api, judged):
    a, b = api.add_node(gpus=2)
    assert gpus_of(api.post("/jobs", judged.job("slow", count=2))) == sorted([a, b])
    assert judged.under_the_lock < 6


def test_a_slow_job_that_waits_has_its_reason_and_its_event(api, judged):
    api.add_node(gpus=1)
    job = api.post("/jobs", judged.job("slow", gpus=2))
    assert (job["outlook"], api.job(job)["reason"]) == ("never", job["reason"])
    assert TrailEvent.objects.get(kind="job.queued").reason == job["reason"]
    assert judged.under_the_lock < 6


def test_a_list_gives_the_first_reason_of_a_job_that_is_too_slow_to_explain(api, judged):
    api.add_node(gpus=1)
    slow, plain = api.post("/jobs", judged.job("slow", gpus=2)), api.submit("plain", gpus=2)
    listed = api.items("/jobs")
    assert (listed[0]["outlook"], listed[1]["reason"]) == (None, plain["reason"])
    assert listed[0]["reason"].endswith(f"When it arrived: {slow['reason']}")


def test_a_slow_preview_is_whole(api, judged):
    [only] = api.add_node(gpus=1)
    assert gpus_of(api.post("/jobs/plan", judged.job("slow"))) == [only]
    assert judged.under_the_lock == 0


@pytest.mark.parametrize("rules", [20, 1])
def test_one_submitters_waiting_jobs_get_one_allowance_of_a_pass(api, heavy, judged, rules):
    api.add_node(gpus=1)
    running = api.submit("running")
    for at in range(12):
        heavy.post("/jobs", judged.job(f"heavy-{at}", rules, gpus=2))
    behind = api.submit("behind")
    api.add_node("n3", gpus=2)
    set_quota(team="speech", gpus=0, actor=COMMAND_LINE)
    judged.under_the_lock = 0
    api.stop(running)
    assert state(behind) == "placed"
    assert 0 < judged.under_the_lock < 4


def test_deferred_jobs_are_placed_in_their_order_by_the_worker(api, judged):
    api.add_node(gpus=1)
    running = api.submit("running")
    first, second = (api.post("/jobs", judged.job(name)) for name in ("first", "second"))
    api.stop(running)
    assert state(first) == "queued"
    api.tick()
    assert (state(first), state(second)) == ("placed", "queued")
    api.stop(first)
    api.tick()
    assert state(second) == "placed"


def test_a_slow_job_that_has_waited_long_gets_its_reservation(api, judged, clock):
    api.add_node(gpus=2)
    holder = api.submit("holder")
    slow = api.post("/jobs", judged.job("slow", gpus=2))
    clock(minutes=6)
    api.tick()
    small = api.submit("small")
    assert "the reservation for slow" in small["reason"]
    api.stop(holder)
    assert state(small) == "queued"
    api.tick()
    assert (state(slow), state(small)) == ("placed", "queued")


@pytest.mark.parametrize("change", ["taken", "cordoned", "relabelled", "quota", "stopped"])
def test_a_plan_made_without_the_lock_is_checked_under_it(api, heavy, judged, monkeypatch, change):
    [only] = api.add_node(gpus=1, meta={"rack": "r1"})
    changes = {
        "taken": lambda: api.submit("quick"),
        "cordoned": lambda: api.post(f"/gpus/{only}/cordon"),
        "relabelled": lambda: api.add_node(gpus=1, meta={"rack": "r2"}),
        "quota": lambda: set_quota(team="speech", gpus=0, actor=COMMAND_LINE),
        "stopped": lambda: api.stop(api.items("/jobs")[0]),
    }
    plan, pending = deferred._plan, [changes[change]]

    def plan_and_be_overtaken(id):
        found = plan(id)
        while pending:
            assert found.proposal
            pending.pop()()
        return found

    monkeypatch.setattr(deferred, "_plan", plan_and_be_overtaken)
    rack = 'constraint {\nattribute = "${meta.rack}"\nvalue = "r1"\n}'
    assert heavy.post("/jobs", judged.job("slow", extra=rack))["allocations"] == []
    assert not pending


@pytest.fixture
def writes(monkeypatch):
    """With small parts: how many allocations each write starts."""
    monkeypatch.setattr(queue, "ALLOCATIONS_PER_PASS", 3)
    monkeypatch.setattr(stopping, "RELEASED_AT_ONCE", 3)

    def sizes(kind):
        times = list(TrailEvent.objects.filter(kind=kind).values_list("at", flat=True))
        return [times.count(at) for at in sorted(set(times))]

    return sizes


def test_a_large_job_starts_and_stops_in_parts_as_it_was_previewed(api, writes):
    for name in "n1", "n2":
        api.add_node(name)
    previewed = api.post("/jobs/plan", {"name": "large", "count": 8})["allocations"]
    job = api.submit("large", count=8)
    assert [each["gpus"] for each in job["allocations"]] == [each["gpus"] for each in previewed]
    assert (job["reason"], writes("allocation.started")) == (None, [3, 3, 2])
    following = api.submit("following", count=8)
    assert all(each["ended_at"] for each in api.stop(job)["allocations"])
    assert writes("allocation.ended") == [3, 3, 2]
    assert Allocation.objects.filter(job=following["id"]).count() == 8


def test_a_stop_that_was_cut_off_is_finished_by_the_worker(api, writes, monkeypatch):
    api.add_node(gpus=8)
    job = api.submit("large", count=8)
    with monkeypatch.context() as killed:
        killed.setattr(stopping, "finish_stops", lambda **which: None)
        api.stop(job)
    assert Allocation.objects.filter(ended_at=None).count() == 5
    api.tick()
    assert not Allocation.objects.filter(ended_at=None)
    assert not UnfinishedStop.objects.all()
    assert {each.actor for each in TrailEvent.objects.filter(kind="allocation.ended")} == {
        "token:ops"
    }


def test_a_pass_that_is_cut_short_keeps_the_order_of_the_queue(api, heavy, writes):
    api.add_node(gpus=5)
    running = api.submit("running", gpus=5)
    ahead = [heavy.submit(f"ahead-{at}") for at in range(5)]
    behind = api.submit("behind")
    api.stop(running)
    assert [state(job) for job in ahead] == ["placed"] * 3 + ["queued"] * 2
    api.tick()
    assert ({state(job) for job in ahead}, state(behind)) == ({"placed"}, "queued")


def test_a_large_gang_is_written_whole_and_not_by_somebody_elses_stop(api, heavy, writes):
    api.add_node(gpus=5)
    running = api.submit("running")
    gang = heavy.post("/jobs", nomad_job("gang", count=5, extra="all_at_once = true"))
    api.stop(running)
    assert state(gang) == "queued"
    api.tick()
    assert writes("allocation.started") == [1, 5]


@pytest.mark.parametrize(("limit", "value"), [("MAX_WAITING_JOBS", 2), ("MAX_WAITING_MIB", 0.0007)])
def test_a_submitter_may_leave_only_so_much_waiting(api, heavy, monkeypatch, limit, value):
    monkeypatch.setattr(submission, limit, value)
    first, _ = heavy.submit("first"), heavy.submit("second")
    assert "which is the limit" in heavy.post("/jobs", {"name": "third"}, 409)["detail"]
    assert heavy.submit("first")["reused"]
    assert api.submit("others")["state"] == "queued"
    heavy.stop(first)
    assert heavy.submit("third")["state"] == "queued"


def test_a_batch_that_is_tried_again_starts_from_clean_jobs(transactional_db, monkeypatch):
    """The job of high priority is placed in the attempt that fails, and must wait in the next."""
    api = Api("ops", "operator")
    api.add_node(gpus=1)
    note_waiting, go = records.note_waiting, Event()

    def fail_for_one(job, why):
        if job.name == "opener":
            go.wait(30)
        if job.name == "bad":
            raise RuntimeError("A fault of ours.")
        note_waiting(job, why)

    def submit(name, **fields):
        try:
            source = json.dumps({"name": name, **fields})
            return submission.submit_job(source=source, actor=COMMAND_LINE).job.state
        finally:
            connection.close()

    monkeypatch.setattr(records, "note_waiting", fail_for_one)
    threads.start(submit, "opener", gpus=9, waits_in=fail_for_one)
    low, high, bad = (
        threads.start(submit, name, priority=priority, waits_in=GroupCommit.submit)
        for name, priority in (("low", 10), ("high", 90), ("bad", 1))
    )
    go.set()
    assert (low.result(30), high.result(30)) == ("placed", "queued")
    assert isinstance(bad.exception(30), RuntimeError)
    assert Job.objects.get(name="high").in_queue


def test_a_job_that_replaces_a_large_one_gets_its_gpus_before_it_is_answered(api, writes):
    api.add_node(gpus=8)
    api.submit("large", count=8)
    job = api.post("/jobs?replace=true", {"name": "large", "count": 2, "gpus": 4})
    assert (len(gpus_of(job)), job["reason"]) == (8, None)
    assert writes("allocation.ended") == [3, 3, 2]
    assert not TrailEvent.objects.filter(kind="job.queued")


def test_a_poll_does_not_read_a_request_once_for_each_of_its_allocations(api):
    machine = PolledNode(gpus=2)
    api.submit("held", count=2)
    machine.gpus.pop()
    with CaptureQueriesContext(connection) as queries:
        machine.poll()
        machine.fail()
    joined = [each["sql"] for each in queries if 'JOIN "scheduling_job"' in each["sql"]]
    bulky = re.compile(r'"scheduling_job"\."(source|spec_json|variables)"')
    assert joined
    assert not [each for each in joined if bulky.search(each)]


def test_stopping_allocations_with_no_gpu_does_not_review_their_node(api, writes, monkeypatch):
    PolledNode()
    job = api.post("/jobs", nomad_job("crowd", gpus=0, count=8))
    loaded, load = [], node_state.load
    monkeypatch.setattr(node_state, "load", lambda names: loaded.append(names) or load(names))
    assert len([each for each in api.stop(job)["allocations"] if each["ended_at"]]) == 8
    assert loaded == []

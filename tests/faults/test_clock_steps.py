"""The server's clock is stepped, and everything takes as long as it would have."""

import time
from datetime import datetime, timedelta
from types import SimpleNamespace

import pytest
from django.apps import apps
from django.db.models import DateTimeField, F
from django.utils import timezone

from audit import chain, trail
from audit.models import Event
from gpuledger.beat import Scheduler
from gpuledger.celery import app
from gpuledger.integrations.alerts import outbox
from gpuledger.integrations.alerts import tasks as alerts
from gpuledger.integrations.mirrors import sync
from gpuledger.integrations.mirrors.models import Mirror
from gpuledger.operations.clock import steps, times
from gpuledger.operations.doctor import storage
from gpuledger.operations.models import Clock
from gpuledger.operations.tasks import pulse
from gpuledger.usage import census, report, rollup
from gpuledger.usage.scope import Scope
from gpuledger_common.errors import Conflict
from inventory.health import maintenance, readings
from inventory.models import Agent, ReadingSpan
from inventory.polling import schedule
from scheduling.lifecycle import deadlines, leases
from scheduling.models import Allocation, Finding, Job
from scheduling.placement import deduplication, queue
from scheduling.verification import triggers
from tests.api_client import Api, listing
from tests.polled import PolledNode, allocation_id, container

pytestmark = pytest.mark.system

HOUR, DAY = 3600, 86400
ONE_WAY = [20, -20, HOUR, -HOUR, 3 * DAY, -3 * DAY]
THERE_AND_BACK = [(HOUR, -HOUR), (-HOUR, HOUR), (3 * DAY, -3 * DAY), (-3 * DAY, 3 * DAY)]
any_steps = pytest.mark.parametrize("lengths", [*zip(ONE_WAY), *THERE_AND_BACK], ids=str)


class Machine:
    """`wait` lets time pass. `step` moves the clock, and leaves the uptime alone."""

    def __init__(self, clock, monkeypatch):
        self._clock, self._monkeypatch, self._waited = clock, monkeypatch, 0
        system = SimpleNamespace(
            time=lambda: timezone.now().timestamp(),
            clock_gettime=lambda id: time.clock_gettime(id) + self._waited,
        )
        monkeypatch.setattr(steps, "time", system)
        self.boot("first")

    def wait(self, seconds):
        self._waited += seconds
        self._clock(seconds=seconds)
        tick()

    def step(self, *lengths):
        for seconds in lengths:
            self.set_clock(seconds)
            tick()

    def set_clock(self, seconds):
        self._clock(seconds=seconds)

    def pause(self, id, seconds):
        """That machine's uptime stood still for so long, and its clock has since been corrected."""
        Clock.objects.filter(boot=id).update(
            zero=F("zero") - seconds, ledger_zero=F("ledger_zero") - seconds
        )
        self.boot(id)

    def restart(self):
        self._monkeypatch.setattr(steps, "_followed", steps._Zeros(0, 0))

    def boot(self, id):
        self._monkeypatch.setattr(steps, "_boot", lambda: id)
        self.restart()


@pytest.fixture
def machine(db, clock, monkeypatch):
    machine = Machine(clock, monkeypatch)
    tick()
    return machine


def tick():
    leases.count_a_tick()
    deadlines.enforce_deadlines()
    maintenance.expire_maintenance()
    triggers.sweep()
    queue.serve_queue()
    pulse()


def recorded_steps():
    return list(Event.objects.filter(kind="clock.stepped").order_by("number"))


def keep_polling(machine, node, seconds, *workloads):
    for _ in range(seconds // 20):
        machine.wait(20)
        node.poll(*workloads)


def running(api, node, name="train", **fields):
    job = api.submit(name, **fields)
    uuids = job["allocations"][0]["gpus"]
    node.poll(workload := container(name, job, uuids, uuids))
    return job, workload


def life(job):
    allocation = Allocation.objects.get(id=allocation_id(job))
    return allocation.started_at, allocation.ended_at


def usage(start, end):
    return report.usage(Scope(start, end))


@any_steps
def test_a_node_is_polled_within_an_interval(machine, lengths):
    node = PolledNode()
    for seconds in lengths:
        node.poll(sent=schedule.claim_due_polls()[0])
        machine.step(seconds)
        machine.wait(10)
    assert [poll.node for poll in schedule.claim_due_polls()] == ["n1"]


@any_steps
def test_evidence_lasts_as_long_as_it_would_have(machine, api, lengths):
    job, _ = running(api, PolledNode())
    machine.wait(15)
    machine.step(*lengths)
    assert api.get("/nodes/n1")["state"] == "ready"
    assert api.job(job)["allocations"][0]["verdict"] == "verified"
    machine.wait(16)
    assert api.get("/nodes/n1")["state"] == "stale"
    assert api.job(job)["allocations"][0]["verdict"] == "unverified"
    assert api.submit("next")["state"] == "queued"


@any_steps
def test_deadlines_and_reports_have_as_long_to_run_as_they_had(machine, api, lengths):
    uuids = api.add_node()
    reported = api.submit("c", uuids=[uuids[3]])
    limited, unstarted = api.submit("a", time_limit="10m"), api.submit("b", start_within="10m")
    api.report(reported, listing(uuids[3]))
    api.post("/nodes/n1/maintenance", {"minutes": 10})

    def states():
        return [api.job(each)["state"] for each in (limited, unstarted)]

    machine.wait(300)
    machine.step(*lengths)
    machine.wait(290)
    assert states() == ["placed", "placed"]
    assert api.get("/nodes/n1")["maintenance_until"]
    assert api.job(reported)["allocations"][0]["verdict"] == "verified"
    machine.wait(11)
    assert states() == ["failed", "failed"]
    assert not api.get("/nodes/n1")["maintenance_until"]
    machine.wait(HOUR - 600)
    assert api.job(reported)["allocations"][0]["verdict"] == "unverified"


@pytest.mark.parametrize("seconds", [HOUR, -HOUR])
def test_only_a_lease_that_is_not_renewed_lapses(machine, api, seconds):
    api.add_node()
    alive, dead = (api.post(f"/jobs?run={name * 16}", {"name": name}) for name in "ab")
    machine.step(seconds)
    states = []
    for second in range(1, 65):
        machine.wait(1)
        if second % 5 == 0:
            api.post(f"/allocations/{allocation_id(alive)}/renew")
        if second in (50, 64):
            states.append([api.job(each)["state"] for each in (alive, dead)])
    assert states == [["placed", "placed"], ["placed", "stopped"]]


@any_steps
def test_a_grace_period_runs_on_and_nobody_is_blamed(machine, api, lengths):
    node = PolledNode()
    gone, _ = running(api, node, "gone")
    api.submit("yet-to-start")
    quiet = api.submit("quiet")
    idle = container("quiet", quiet, quiet["allocations"][0]["gpus"])
    node.poll(idle)
    machine.step(*lengths)
    keep_polling(machine, node, 40, idle)
    assert api.job(gone)["state"] == "placed"
    keep_polling(machine, node, 20, idle)
    assert api.job(gone)["ended_at"]
    assert api.items("/findings") == []
    assert not Event.objects.filter(kind="node.stale").exists()


@pytest.mark.parametrize("seconds", [HOUR, -HOUR])
def test_a_poll_from_before_the_step_is_asked_again(machine, api, seconds):
    node = PolledNode()
    [under_way] = schedule.claim_due_polls()
    machine.set_clock(seconds)
    node.poll(sent=under_way)
    assert api.get("/nodes/n1")["state"] == "ready"
    assert len(schedule.claim_due_polls()) == 1
    machine.wait(31)
    assert api.get("/nodes/n1")["state"] == "stale"


@pytest.mark.parametrize("seconds", [-20, -HOUR, -3 * DAY])
def test_work_from_before_a_step_back_is_seen_and_ends_after_it_began(machine, api, seconds):
    node = PolledNode()
    job = api.submit("train")
    machine.step(seconds)
    uuids = job["allocations"][0]["gpus"]
    keep_polling(machine, node, 20, container("train", job, uuids, uuids))
    assert api.job(job)["allocations"][0]["verdict"] == "verified"
    api.stop(job)
    node.poll()
    started_at, ended_at = life(job)
    assert (ended_at - started_at).total_seconds() == pytest.approx(20, abs=10)
    job = api.job(job)
    assert datetime.fromisoformat(job["ended_at"]) > datetime.fromisoformat(job["submitted_at"])


@pytest.mark.parametrize(("wrong", "right"), THERE_AND_BACK)
def test_what_a_wrong_clock_dated_is_put_right_with_it(machine, api, wrong, right):
    api.add_node()
    began = timezone.now()
    ends_meanwhile, lasts = api.submit("a"), api.submit("b")
    machine.wait(600)
    machine.step(wrong)
    within = api.submit("c")
    machine.wait(600)
    starts_meanwhile = api.submit("d")
    api.stop(within), api.stop(ends_meanwhile)
    machine.step(right)
    machine.wait(600)
    api.stop(lasts), api.stop(starts_meanwhile)
    jobs = (ends_meanwhile, lasts, within, starts_meanwhile)
    minutes = [[round((at - began).total_seconds() / 60) for at in life(each)] for each in jobs]
    assert minutes == [[0, 20], [0, 30], [10, 20], [20, 30]]
    assert "undoes event" in recorded_steps()[1].summary
    chain.verify()


@pytest.mark.parametrize("lengths", [(HOUR,), (-60,), (3 * DAY,), *THERE_AND_BACK], ids=str)
def test_usage_from_before_a_step_stays_as_it_was(machine, api, lengths):
    start, node = timezone.now(), PolledNode()
    _, workload = running(api, node, team="vision")
    dark = PolledNode("dark")
    keep_polling(machine, node, 400, workload)
    end = timezone.now() - timedelta(seconds=90)
    before = usage(start - timedelta(days=7), end)
    assert all(row.gpu_hours or row.unobserved_gpu_hours for row in before)
    assert len(before) == 2
    for seconds in lengths:
        machine.step(seconds)
        keep_polling(machine, node, 20, workload)
    dark.poll()
    assert usage(start - timedelta(days=7), end) == before


@pytest.mark.parametrize("lengths", [(-3 * DAY,), (3 * DAY, -3 * DAY)], ids=str)
def test_use_is_still_measured(machine, api, lengths):
    node = PolledNode()
    _, workload = running(api, node, team="vision")
    for seconds in lengths:
        rollup.roll_up()
        machine.step(seconds)
    start = timezone.now()
    keep_polling(machine, node, 900, workload)
    rollup.roll_up()
    [row] = usage(start - timedelta(hours=1), timezone.now())
    assert row.measured_gpu_hours > 0.1


@pytest.mark.parametrize("lengths", [(HOUR,), (-60,), (-3 * DAY,), (3 * DAY, -3 * DAY)], ids=str)
def test_a_step_neither_doubles_cards_nor_demand(machine, api, lengths):
    api.add_node()
    api.submit("holds", gpus=3)
    api.submit("waits", gpus=2)
    for seconds in (*lengths, 0):
        for _ in range(3):
            census.take()
            machine.wait(50)
        rollup.roll_up()
        if seconds:
            machine.step(seconds)
    total = api.get("/capacity")["total"]
    figures = [total[name] for name in ("owned", "held", "waiting", "peak")]
    assert figures == pytest.approx([4, 3, 2, 5], abs=0.1)


def test_readings_outlive_a_step_forward_for_a_day(machine):
    keep_polling(machine, PolledNode(), 400)
    machine.set_clock(60 * DAY)
    readings.thin_history()
    assert ReadingSpan.objects.exists()
    machine.wait(DAY + 1)
    readings.thin_history()
    assert not ReadingSpan.objects.exists()


def test_alerts_and_mirrors_go_on_after_a_step_back(machine, monkeypatch):
    root, now = Api("root", "admin"), timezone.now()
    root.post("/alert-routes", {"name": "ops", "url": "json://127.0.0.1:1"})
    Mirror.objects.create(name="prod", edited_at=now, reread_at=now, next_turn_at=now)
    monkeypatch.setattr(alerts.send_alert, "apply_async", lambda *ids, **options: None)
    node = PolledNode()
    machine.step(-HOUR)
    assert sync.due_mirrors() == ["prod"]
    node.fail()
    for _ in range(2):
        alerts.dispatch_alerts()
        machine.wait(70)
    assert outbox.due_messages()
    machine.step(-HOUR)
    assert outbox.due_messages()


@pytest.mark.parametrize("seconds", [-HOUR, -3 * DAY])
def test_gpus_are_still_kept_for_a_job_that_waits_long(machine, api, seconds):
    api.add_node(gpus=2)
    api.submit("first")
    api.submit("large", gpus=2)
    machine.step(seconds)
    machine.wait(301)
    assert api.submit("small")["state"] == "queued"


def test_a_step_forward_does_not_make_a_job_look_past_its_time_limit(machine, api):
    api.add_node()
    job = api.submit("train", time_limit="10m")
    machine.step(HOUR)
    with trail.write_transaction():
        assert not deduplication.is_failing(Job.objects.get(id=job["id"]))


def test_a_finding_that_closed_in_the_future_is_not_reopened(machine, api):
    node = PolledNode()
    stray = container("stray", None, node.uuids[:1], node.uuids[:1])
    for seconds in (-HOUR, 0):
        node.poll(stray)
        keep_polling(machine, node, 700)
        machine.step(seconds)
    spans = Finding.objects.values_list("opened_at", "closed_at")
    assert [opened_at < closed_at for opened_at, closed_at in spans] == [True, True]


def test_a_token_that_has_expired_is_not_revived(machine, api):
    apps.get_model("accounts.Token").objects.update(expires_at=timezone.now())
    machine.wait(1)
    machine.step(-HOUR)
    api.get("/nodes", status=401)


@pytest.mark.parametrize(("seconds", "way"), [(HOUR, "forward"), (-HOUR, "back")])
def test_a_step_is_recorded_once_and_doctor_tells_of_it_for_a_day(machine, seconds, way):
    def problems():
        return [each.what for each in storage.clock() if "stepped" in each.what]

    machine.set_clock(seconds)
    for _ in range(2):
        machine.restart()
        tick()
    [event], [told] = recorded_steps(), problems()
    assert event.summary == f"The server's clock was stepped {way} by 3,600 s"
    assert told.startswith(event.summary)
    machine.wait(DAY + 1)
    assert problems() == []


def test_time_that_passes_is_no_step_even_across_a_boot(machine, clock):
    machine.wait(DAY)
    clock(days=1)
    machine.boot("second")
    tick()
    assert recorded_steps() == []


def test_a_boot_with_a_wrong_clock_and_one_that_puts_it_right(machine, api):
    api.add_node()
    job = api.submit("train", time_limit="1h")
    before = life(job)
    for boot, seconds in (("second", -1000 * DAY), ("third", 1000 * DAY + 60)):
        machine.set_clock(seconds)
        machine.boot(boot)
        tick()
    assert (life(job), api.job(job)["state"]) == (before, "placed")
    assert len(recorded_steps()) == 2


def test_a_step_that_two_machines_share_is_followed_once(machine):
    machine.boot("second")
    tick()
    machine.step(HOUR)
    machine.boot("first")
    tick()
    assert len(recorded_steps()) == 1


def take_turns(machine, skew):
    """Two machines run the pulse in turn. The second's clock is ahead by `skew` seconds."""
    for _ in range(3):
        machine.set_clock(skew)
        machine.boot("second")
        tick()
        machine.wait(4)
        machine.set_clock(-skew)
        machine.boot("first")
        machine.wait(4)


@pytest.mark.parametrize("skew", [-3, 3])
def test_clocks_that_differ_by_a_few_seconds_are_no_step(machine, skew):
    take_turns(machine, skew)
    assert recorded_steps() == []


def test_a_paused_machine_that_catches_up_with_another_is_no_step(machine):
    take_turns(machine, 0)
    machine.boot("second")
    machine.wait(HOUR)
    machine.pause("first", HOUR)
    take_turns(machine, 0)
    assert recorded_steps() == []


def test_machines_whose_clocks_agree_do_not_take_turns_to_move_the_ledger(machine):
    take_turns(machine, 0)
    machine.wait(HOUR)
    machine.pause("first", 60)
    tick()
    take_turns(machine, 0)
    assert len(recorded_steps()) == 1


@pytest.mark.parametrize(("back", "down"), [(2, 90), (HOUR, 90), (HOUR, 8 * HOUR)])
def test_a_reboot_does_not_undo_a_step_back_that_corrected_the_clock(machine, back, down):
    machine.step(-back)
    machine.wait(2 * HOUR)
    machine.set_clock(down)
    machine.boot("second")
    tick()
    assert len(recorded_steps()) == 1


def test_a_step_is_followed_though_the_write_that_noticed_it_was_refused(machine, api):
    PolledNode()
    machine.set_clock(HOUR)
    with pytest.raises(Conflict), trail.write_transaction():
        raise Conflict("No.")
    assert api.submit("train")["state"] == "placed"


def test_a_turn_that_an_unnoticed_step_left_far_off_is_recalled(db):
    PolledNode()
    Agent.objects.update(next_poll_at=timezone.now() + timedelta(hours=1))
    schedule.reset_distant_polls()
    assert schedule.workers_wanted() == 1


def test_beat_keeps_its_pace(monkeypatch):
    scheduler = Scheduler(app)
    monkeypatch.setattr(app, "now", lambda: timezone.now() - timedelta(hours=1))
    assert scheduler.schedule["polls"].is_due().next <= 1


# Nothing waits for these, or else `times` has a line of its own for them.
NO_TIMERS = {
    "accounts.Token": {"created_at", "revoked_at"},
    "accounts.User": {"last_login", "date_joined"},
    "alerts.Route": {"sent_at", "failing_since"},
    "audit.Event": {"at"},
    "inventory.Agent": {"revoked_at"},
    "inventory.Gpu": {"first_seen_at"},
    "nomad.Mirror": {"next_turn_at", "lease_until"},
    "operations.Clock": {"read_at"},
    "operations.ClockStep": {"landed_at"},
    "operations.Installation": {"pulse_at"},
    "scheduling.Booking": {"starts_at", "ends_at", "ended_at"},
    "usage.Progress": {"as_of"},
}


def test_every_stored_time_has_a_rule_for_a_step():
    ruled = {(e.model, name) for e in times.TIMERS for name in e.columns}
    ruled |= {(e.model, name) for e in times.HISTORY for name in (*e.columns, *e.timers)}
    assert not [
        f"{model._meta.label}.{field.name}"
        for model in apps.get_models()
        if "site-packages" not in model._meta.app_config.path and not model._meta.proxy
        for field in model._meta.fields
        if isinstance(field, DateTimeField) and (model, field.name) not in ruled
        if field.name not in NO_TIMERS.get(model._meta.label, ())
    ]

"""What a web process leaves undone, a worker with a snapshot of its own must finish."""

from contextlib import contextmanager

import pytest

from scheduling.models import Allocation
from scheduling.placement import queue, snapshot
from tests.nomad_jobs import nomad_job

GANG = "all_at_once = true"


@pytest.fixture
def in_worker(monkeypatch):
    monkeypatch.setattr(queue, "ALLOCATIONS_PER_PASS", 2)
    own = snapshot.Snapshot()

    @contextmanager
    def switch():
        with monkeypatch.context() as patch:
            patch.setattr(snapshot, "_snapshot", own)
            yield

    return switch


def held(job):
    return Allocation.objects.filter(job=job["id"], ended_at=None).count()


@pytest.mark.parametrize(("count", "extra", "change"), [(5, "", "none"), (4, GANG, "cordon")])
def test_a_plan_that_is_out_of_date_holds_up_nobody(api, in_worker, count, extra, change):
    rule = 'constraint {\nattribute = "${node.unique.name}"\nvalue = "wide"\n}\n'
    wide = api.add_node("wide", gpus=4)
    on_wide = api.submit("on-wide", gpus=4)
    api.add_node("narrow", gpus=1)
    on_narrow = api.submit("on-narrow")
    large = api.post("/jobs", nomad_job("large", count=count, extra=rule + extra))
    [narrow] = on_narrow["allocations"][0]["gpus"]
    behind = api.submit("behind", uuids=[narrow])
    api.stop(on_wide)
    if change == "cordon":
        api.post(f"/gpus/{wide[0]}/cordon")
    with in_worker():
        api.tick()
    assert held(large) == (0 if extra else 4)
    api.stop(on_narrow)
    newcomer = api.submit("newcomer", uuids=[narrow])
    assert (held(behind), held(newcomer)) == (1, 0)


def test_a_small_job_that_a_pass_had_no_room_for_is_placed_by_the_next(api, in_worker):
    api.add_node(gpus=3)
    running = api.submit("running", gpus=3)
    waiting = [api.submit(f"waiting-{at}") for at in range(3)]
    api.stop(running)
    newcomer = api.submit("newcomer")
    assert [held(job) for job in (*waiting, newcomer)] == [1, 1, 1, 0]


def test_a_worker_hears_of_room_that_a_reservation_has_left(api, in_worker, clock):
    first, second = api.add_node("n1", gpus=5), api.add_node("n2", gpus=5)
    api.submit("on-first", uuids=first[:1])
    api.submit("on-second", uuids=second[:2])
    api.submit("long-waiting", gpus=5)
    clock(minutes=6)
    api.tick()
    rule = 'constraint {\nattribute = "${node.unique.name}"\nvalue = "n1"\n}\n'
    gang = api.post("/jobs", nomad_job("gang", count=2, extra=rule + GANG))
    assert "the reservation for long-waiting" in gang["reason"]
    with in_worker():
        api.tick()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(queue, "ALLOCATIONS_PER_PASS", 1)
        api.submit("urgent", uuids=first[1:3], priority=90)
    with in_worker():
        api.tick()
    assert held(gang) == 2

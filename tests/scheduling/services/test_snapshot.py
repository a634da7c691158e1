"""The cached snapshot must never answer differently from the database."""

import random

import pytest
from django.db import transaction

from accounts.roles import COMMAND_LINE
from accounts.services import set_quota
from audit import chain
from scheduling.models import Allocation, Job
from scheduling.services import snapshot
from tests.api_client import gpu_uuid, gpus_of


def test_a_placement_that_was_rolled_back_is_forgotten(api):
    [only] = api.add_node(gpus=1)
    with transaction.atomic():
        api.submit("undone")
        transaction.set_rollback(True)
    for _ in range(3):  # other events take the undone ones' numbers
        api.post("/nodes/n1/cordon")
        api.post("/nodes/n1/uncordon")
    assert gpus_of(api.submit("kept")) == [only]


def act(api, chance, step, clock):
    live = list(Allocation.objects.filter(ended_at=None).order_by("number"))
    jobs = list(Job.objects.filter(ended_at=None).order_by("number"))
    choice = chance.random()
    if choice < 0.4 or not live:
        api.submit(
            f"job-{step}",
            gpus=chance.randint(1, 3),
            count=chance.randint(1, 3),
            priority=chance.choice([40, 50]),
            team=chance.choice(["a", "b"]),
        )
    elif choice < 0.65:
        api.post(f"/allocations/{chance.choice(live).id}/finish", {"exit_code": 0})
    elif choice < 0.75:
        api.delete(f"/jobs/{chance.choice(jobs).id}")
    elif choice < 0.82:
        api.add_node(f"n{chance.randrange(3)}", gpus=chance.randint(2, 4))
    elif choice < 0.89:
        api.post(f"/gpus/{gpu_uuid('n0/0')}/{chance.choice(['cordon', 'uncordon'])}")
    elif choice < 0.94:
        set_quota(team="a", gpus=chance.choice([None, 3, 5]), actor=COMMAND_LINE)
    else:
        clock(minutes=6)


@pytest.mark.parametrize("seed", range(3))
def test_processes_that_take_turns_agree_with_a_fresh_one(api, monkeypatch, clock, seed):
    chance = random.Random(seed)
    processes = [snapshot.Snapshot(), snapshot.Snapshot()]

    def view(process):
        monkeypatch.setattr(snapshot, "_snapshot", process)
        plan = api.post("/jobs/plan", {"name": "probe", "team": "a", "count": 2})
        return plan, api.items("/jobs")

    api.add_node("n0")
    for step in range(60):
        monkeypatch.setattr(snapshot, "_snapshot", chance.choice(processes))
        act(api, chance, step, clock)
        if step % 3 == 0:
            assert view(chance.choice(processes)) == view(snapshot.Snapshot())
    for job in Job.objects.filter(state="complete"):
        assert job.allocations.count() == job.spec.demand.groups[0].count
    assert chain.verify().number > 60


@pytest.mark.parametrize("restarts", [False, True])
def test_a_card_stays_off_offer_while_a_vanished_slice_of_it_is_held(api, monkeypatch, restarts):
    card = {"uuid": gpu_uuid("card"), "model": "A100"}
    part = {"uuid": gpu_uuid("part", "MIG"), "model": "A100 MIG 1g.5gb", "parent": card["uuid"]}
    api.post("/nodes", {"nodes": [{"name": "n1", "gpus": [card | {"mig_enabled": True}, part]}]})
    small = api.submit("small", uuids=[part["uuid"]])
    api.post("/nodes", {"nodes": [{"name": "n1", "gpus": [card]}]})
    if restarts:
        monkeypatch.setattr(snapshot, "_snapshot", snapshot.Snapshot())
    whole = api.submit("whole")
    assert whole["state"] == "queued"
    api.stop(small)
    assert gpus_of(api.job(whole)) == [card["uuid"]]

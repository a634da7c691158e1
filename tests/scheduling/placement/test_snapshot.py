"""The cached snapshot must never answer differently from the database."""

import pytest
from django.db import transaction

from audit import revisions
from audit.models import Revision
from gpuledger_agent.observation import Assignment, Watch
from inventory.models import Node
from scheduling.placement import snapshot
from tests import snapshots
from tests.access.walker import undone
from tests.api_client import gpu_uuid, gpus_of
from tests.polled import PolledNode
from tests.scheduling.placement.random_walk import Walk


def test_a_placement_that_was_rolled_back_is_forgotten(api):
    [only] = api.add_node(gpus=1)
    with transaction.atomic():
        api.submit("undone")
        transaction.set_rollback(True)
    for _ in range(3):  # other events take the undone ones' numbers
        api.post("/nodes/n1/cordon")
        api.post("/nodes/n1/uncordon")
    assert gpus_of(api.submit("kept")) == [only]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.system) for seed in (1, 2, 3))]
)
def test_processes_that_take_turns_agree_with_a_fresh_one(api, monkeypatch, clock, seed):
    Walk(api, clock, monkeypatch, seed).take(steps=120)


def test_a_card_that_moved_while_slurm_held_it_is_free_when_that_ends(api):
    old, new = PolledNode("old", gpus=2), PolledNode("new", gpus=1)
    card = old.uuids[1]
    watches = (Watch("slurm", (Assignment("slurm", "7", "train", {"": (card,)}),)),)
    old.poll(watches=watches)
    new.gpus.append(old.gpus.pop())
    old.poll(watches=watches)
    new.poll()
    job = api.submit("pinned", uuids=[card])
    assert "held by train" in job["reason"]
    old.poll(watches=(Watch("slurm", ()),))
    assert gpus_of(api.job(job)) == [card]


def test_a_snapshot_that_is_behind_the_log_is_loaded_afresh(api, monkeypatch):
    monkeypatch.setattr(revisions, "KEPT", 5)
    monkeypatch.setattr(revisions, "_PRUNED_AT_ONCE", 1)
    api.add_node()
    behind = snapshots.fresh()
    for at in range(40):
        api.submit(f"job-{at}")
    assert Revision.objects.count() < 20
    snapshots.assert_right(behind)


def test_the_check_notices_a_write_that_does_not_say_what_it_touched(api):
    api.add_node()
    following = snapshots.fresh()
    with undone():
        Node.objects.update(cordoned=True)
        with pytest.raises(AssertionError, match="differs from the database in: nodes"):
            snapshots.assert_right(following)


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

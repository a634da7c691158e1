"""What came before a mirror: allocations count from their own start, and nodes inherit nothing."""

import json
from datetime import datetime, timedelta

import pytest
from django.utils import timezone

from tests.nomad.mirrored import A

WEEK = timedelta(days=7)


def date(cluster, created, modified=None):
    """From now on, Nomad's list gives every allocation these times."""

    def edit(path, content):
        for each in content if path == "/v1/allocations" else ():
            each["CreateTime"] = int(created.timestamp() * 1e9)
            each["ModifyTime"] = int((modified or created).timestamp() * 1e9)

    cluster.front.edit = edit


def hours(cluster, column="gpu_hours"):
    total = sum(row[column] for row in cluster.api.export("usage.jsonl"))
    return pytest.approx(total, abs=0.02)


def test_a_week_before_the_mirror_counts_as_unobserved(cluster):
    cluster.run("train", ("ids", "set_contains", A))
    date(cluster, began := timezone.now().replace(microsecond=0) - WEEK)
    cluster.sync()
    assert hours(cluster) == 168
    assert hours(cluster, "unobserved_gpu_hours") == 168
    [held] = cluster.api.items(f"/allocations?gpu={A}&at={began + WEEK / 2:%Y-%m-%dT%H:%MZ}")
    assert (held["job_name"], held["verdict"]) == ("train", "unverified")
    [event] = cluster.api.items("/events?kind=allocation.backdated")
    assert datetime.fromisoformat(json.loads(event["after"])["started_at"]) == began
    assert cluster.findings() == []


def test_nomads_own_time_is_read(cluster, clock):
    cluster.run("train")
    clock(hours=5)
    cluster.sync()
    assert hours(cluster) == 5


def test_a_mirror_that_is_added_again_counts_nothing_twice(cluster, clock):
    cluster.run("train")
    clock(hours=5)
    cluster.sync()
    cluster.api.delete("/mirrors/prod")
    clock(hours=2)
    cluster.add(cluster.token)
    cluster.sync()
    first, second = cluster.api.items("/allocations")
    assert first["ended_at"] == second["started_at"] or second["ended_at"] == first["started_at"]
    assert hours(cluster) == 7


@pytest.mark.parametrize("error", [timedelta(days=1), timedelta(days=-365 * 40)])
def test_a_time_that_cannot_be_true_is_not_believed(cluster, error):
    cluster.run("train")
    date(cluster, timezone.now() + error)
    cluster.sync()
    assert (len(cluster.live()), hours(cluster)) == (1, 0)
    assert cluster.api.items("/events?kind=allocation.backdated") == []


def test_it_began_no_earlier_than_the_last_list_that_lacked_it(cluster, clock):
    cluster.sync()
    cluster.run("train")
    date(cluster, timezone.now() - WEEK)
    clock(hours=1)
    cluster.sync()
    assert hours(cluster) == 1


def test_one_that_came_and_went_between_two_syncs_has_its_length(cluster, clock):
    cluster.sync()
    cluster.rig.set_status(cluster.run("train", type="batch"), "complete")
    date(cluster, timezone.now() + timedelta(hours=1), timezone.now() + timedelta(hours=3))
    clock(hours=8)
    cluster.sync()
    assert (cluster.live(), hours(cluster)) == ([], 2)


def test_a_node_whose_name_is_taken_in_another_case_gets_a_suffix(cluster):
    cluster.api.add_node("N1")
    assert cluster.sync()["warnings"] == []
    assert sorted(name[:3] for name in cluster.nodes()) == ["N1", "n1-"]


def test_a_retired_node_that_nomad_brings_back_starts_afresh(cluster):
    cluster.sync()
    cluster.api.post("/nodes/n1/watch", {"override": "none"})
    cluster.rig.purge_node("n1")
    cluster.sync()
    cluster.add_node()
    cluster.sync()
    assert cluster.api.get("/nodes/n1")["watched_by"] == "nomad"

"""Another scheduler's work counts from its own start, if no poll could have seen it sooner."""

import os
from dataclasses import replace
from datetime import timedelta

import pytest
from django.utils import timezone

from gpuledger_agent.observation import Assignment, Watch
from tests.polled import PolledNode, container
from tests.watching import test_kubelet_files as kubelet
from tests.watching.sandbox import A


def poll(node, id="7", **age):
    started = int((timezone.now() - timedelta(**age)).timestamp())
    given = Assignment("slurm", id, "train", {"": tuple(node.uuids[:1])}, "vision", started=started)
    running = container(id, access=node.uuids[:1], scheduler="slurm", scheduler_id=id)
    node.poll(running, watches=(Watch("slurm", (given,)),))


def hours(api, column="gpu_hours"):
    rows = api.export("usage.jsonl?team=vision")
    return pytest.approx(sum(row[column] for row in rows), abs=0.01)


@pytest.fixture
def node(api):
    api.post("/team-rules", {"field": "namespace", "pattern": "vision", "team": "vision"})
    return PolledNode()


def test_work_from_before_the_node_was_watched_is_unobserved_and_not_idle(api, node):
    poll(node, days=7)
    assert (hours(api), hours(api, "unobserved_gpu_hours")) == (168, 168)
    assert api.items("/findings") == []
    assert len(api.items("/events?kind=allocation.backdated")) == 1


def test_a_slow_clock_adds_nothing_to_what_polls_have_seen(api, node, clock):
    node.poll(watches=(Watch("slurm", ()),))
    poll(node, days=7)
    assert hours(api) == 0


def test_work_that_began_in_a_gap_began_no_earlier_than_the_gap(api, node, clock):
    node.poll(watches=(Watch("slurm", ()),))
    clock(hours=3)
    poll(node, days=7)
    assert hours(api) == 3


def test_late_evidence_takes_nothing_from_an_earlier_holder(api, node, clock):
    ours = api.submit("ours", uuids=node.uuids[:1], team="speech")
    clock(hours=2)
    api.stop(ours)
    clock(hours=1)
    before = api.export("usage.jsonl?team=speech")
    poll(node, days=7)
    assert (hours(api), api.export("usage.jsonl?team=speech")) == (1, before)


def test_a_pod_began_with_its_oldest_container(machine):
    machine.start("kubelet")
    machine.write("/proc/stat", "cpu 1 2 3\nbtime 1900000000\n")
    kubelet.checkpoint(machine, ("p", "main", "nvidia.com/gpu", [A]))
    second = os.sysconf("SC_CLK_TCK")
    containers = [replace(kubelet.pod("p"), id=str(at), started=at * second) for at in (90, 60)]
    assert [each.started for each in machine.watch(*containers).assignments] == [1900000060]

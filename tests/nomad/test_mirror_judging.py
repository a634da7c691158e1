"""The mirror accuses exactly those allocations that a real Nomad got wrong."""

import json
import re
from contextlib import contextmanager

import pytest

from tests.api_client import gpu_uuid, node
from tests.dashboard.browser import sign_in, text_of
from tests.nomad.front import in_front_of
from tests.nomad.mirrored import A, B, C, D, Mirrored, gpu_job
from tests.nomad.rig import Rig
from tests.nomad.server import old_nomad_binary
from tests.shared import shared_file


@contextmanager
def mirror_of(binary, fleet, api):
    with Rig(fleet, binary=binary) as rig, in_front_of(rig.url) as front:
        cluster = Mirrored(rig, front, api)
        cluster.add()
        yield cluster


def accused(cluster):
    """The GPUs of each allocation that has a finding, with those that the finding names."""
    gpus = {each["id"]: tuple(sorted(each["gpus"])) for each in cluster.live()}
    findings = cluster.findings()
    assert {each["kind"] for each in findings} <= {"constraint"}
    return {gpus[each["allocation"]]: set(each["gpus"]) for each in findings}


def wrong_runs_of_the_original_job(cluster):
    fleet = json.loads(shared_file("nomad/examples/fleet-2070.json").read_text())
    job = shared_file("nomad/examples/pinned-2070.nomad.hcl").read_text()
    pinned = {gpu["uuid"] for each in fleet["nodes"] for gpu in each["gpus"] if gpu["uuid"] in job}
    cluster.rig.add_nodes(fleet["nodes"])
    wrong_runs = 0
    for _ in range(12):
        [given] = (result := cluster.rig.run(job)).allocations
        cluster.sync()
        wrong = set(given.uuids) - pinned
        assert accused(cluster) == ({tuple(given.uuids): wrong} if wrong else {})
        wrong_runs += bool(wrong)
        cluster.rig.stop(result.job_id)
    return wrong_runs


@pytest.mark.system
def test_the_original_incident_is_caught_on_the_nomad_that_had_it(root):
    with mirror_of(old_nomad_binary(), None, root) as cluster:
        assert wrong_runs_of_the_original_job(cluster) > 0


def test_the_original_job_raises_nothing_on_todays_nomad(cluster):
    assert wrong_runs_of_the_original_job(cluster) == 0


@pytest.mark.system
def test_nomad_1_5_gets_findings_for_its_wrong_cards_only_and_its_pages_end(root, monkeypatch):
    fleet = {"nodes": [node("n1")]}
    with mirror_of(old_nomad_binary(), fleet, root) as cluster:
        # It hands out all four, so exactly two are wrong.
        rule = ("ids", "set_contains", f"{A},{B}")
        for name in "one", "two":
            cluster.run(name, rule)
        # As text, the token of a page that starts at index 100 or so sorts before index 12.
        while cluster.rig.api("GET", "/v1/nodes")[0]["ModifyIndex"] < 100:
            cluster.rig.set_eligible("n1", False)
            cluster.rig.set_eligible("n1", True)
        for name in "three", "four":
            cluster.run(name, rule)
        monkeypatch.setattr("gpuledger.integrations.nomad.client.PAGE_SIZE", 1)
        cluster.sync()
        assert len(cluster.live()) == 4
        assert accused(cluster) == {(C,): {C}, (D,): {D}}
        assert any(each.url.params.get("per_page") == "0" for each in cluster.front.requests)


def test_a_list_of_exclusions_is_still_ignored_by_todays_nomad(cluster):
    cluster.run("avoid", ("ids", "!=", f"{A},{B}"), count=4)
    cluster.sync()
    assert accused(cluster) == {(A,): {A}, (B,): {B}}
    assert "${device.ids} !=" in cluster.findings()[0]["summary"]
    assert len(cluster.front.paths("/v1/allocation/")) == 1


def test_an_allocation_is_judged_by_its_own_version_of_the_job(cluster):
    [old] = cluster.run("train", ("ids", "set_contains", A))
    cluster.rig.set_status([old], "running")
    cluster.run("train", ("ids", "set_contains", B))
    cluster.sync()
    assert sorted(each["gpus"] for each in cluster.live()) == sorted([[A], [B]])
    assert cluster.findings() == []


@pytest.mark.parametrize("seen_before", [True, False])
def test_readings_that_change_after_placement_accuse_nobody(cluster, seen_before):
    cluster.add_node(card={"power": 250, "driver_version": "550.54.15"})
    cluster.run("train", ("attr.power", ">=", "200 W"), ("attr.driver_version", "version", "< 560"))
    if seen_before:
        cluster.sync()
    cluster.add_node(card={"power": 31, "driver_version": "570.86.10"})
    cluster.sync()
    assert (len(cluster.live()), cluster.findings()) == (1, [])


def test_a_wrong_attribute_is_a_finding_that_outlasts_later_changes(cluster):
    big = {"uuid": gpu_uuid("big"), "model": "NVIDIA A100", "memory": 81920}
    cluster.rig.add_nodes([node("n1") | {"gpus": [*node("n1")["gpus"], big]}])
    [given] = cluster.run("train", ("attr.memory", ">=", "40 GiB"))
    cluster.give(given, A)
    cluster.sync()
    cluster.add_node(card={"memory": 81920})
    cluster.sync()
    assert accused(cluster) == {(A,): {A}}


def test_a_listed_card_that_has_left_the_node_is_not_held_against_an_allocation(cluster):
    [given] = cluster.run("train", ("ids", "set_contains", f"{A},{B}"))
    kept = [gpu for gpu in node("n1")["gpus"] if gpu["uuid"] in given.uuids]
    cluster.rig.add_nodes([node("n1") | {"gpus": kept}])
    cluster.sync()
    assert (len(cluster.live()), cluster.findings()) == (1, [])


def test_a_rule_that_we_cannot_read_is_named_and_the_others_are_still_checked(cluster):
    cluster.run("odd", ("uuid", "!=", "anything"), ("ids", "!=", f"{A},{B}"), count=4)
    cluster.sync()
    assert accused(cluster) == {(A,): {A}, (B,): {B}}
    viewer, allocation = sign_in("eyes", "viewer"), cluster.live()[0]
    page = text_of(viewer.get(f"/jobs/{allocation['job']}"))
    assert re.search(r"Not checked: .?\$\{device.uuid\} != anything", page)
    for path in "/", "/nodes/n1", f"/allocations/{allocation['id']}":
        assert "odd" in text_of(viewer.get(path))


def test_a_gpu_given_twice_is_a_finding_on_both_holders(cluster):
    [first], [second] = cluster.run("first"), cluster.run("second")
    cluster.give(second, *first.uuids)
    cluster.sync()
    assert [(each["kind"], each["gpus"]) for each in cluster.findings()] == 2 * [
        ("constraint", first.uuids)
    ]


@pytest.mark.parametrize("seen_before", [True, False])
def test_one_that_was_told_to_stop_is_not_a_second_holder_beside_its_successor(
    cluster, seen_before
):
    [old] = cluster.run("old", ("ids", "set_contains", A))
    cluster.rig.set_status([old], "running")
    if seen_before:
        cluster.sync()
    reply = cluster.rig.api("DELETE", "/v1/job/old")
    cluster.rig.wait(reply["EvalID"], "default")
    [new] = cluster.run("new")
    cluster.give(new, A)
    cluster.sync()
    assert [each["gpus"] for each in cluster.live()] == [[A], [A]]
    assert cluster.api.items("/findings") == []
    cluster.rig.set_status([old], "complete")
    cluster.sync()
    states = {job["name"]: job["state"] for job in cluster.api.items("/jobs")}
    assert states == {"old": "stopped", "new": "placed"}


def test_one_that_began_and_ended_between_two_syncs_is_judged_too(cluster):
    cluster.sync()
    brief = cluster.rig.run(gpu_job("brief", ("ids", "!=", f"{A},{B}"), count=4, type="batch"))
    cluster.rig.set_status(brief.allocations, "complete")
    cluster.run("next", count=4)
    cluster.sync()
    cluster.sync()
    findings = cluster.api.items("/findings")
    assert sorted(each["gpus"] for each in findings) == sorted([[A], [B]])
    assert all(each["closed_at"] for each in findings)
    states = {job["name"]: job["state"] for job in cluster.api.items("/jobs")}
    assert states == {"brief": "complete", "next": "placed"}
    assert len(cluster.api.items("/allocations")) == 8

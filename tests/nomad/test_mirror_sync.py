"""The ledger follows a real Nomad, and keeps what it had when it cannot."""

from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from django.db import connection
from django.utils import timezone

from audit import trail
from audit.models import Event
from gpuledger.integrations.mirrors import sync, sync_lease
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger.integrations.mirrors.nodes import forget
from gpuledger.integrations.mirrors.selectors import troubled_mirrors
from inventory.models import Node
from tests.api_client import gpu_uuid, node
from tests.api_client import node as declared
from tests.nomad.clients import node_id
from tests.nomad.mirrored import LEAST_POLICY, A

NODES_ONLY = 'node { policy = "read" }\n'


def test_nodes_and_allocations_with_gpus_come_from_every_namespace_and_page(cluster, monkeypatch):
    monkeypatch.setattr("gpuledger.integrations.nomad.client.PAGE_SIZE", 2)
    cluster.add_node("n2", gpus=1, card={"pci_bus_id": "00000000:3B:00.0\0\0\0"}, meta={"r": "7"})
    cluster.add_node("cpu", gpus=0)
    given = cluster.run("train", count=3) + cluster.run("tune", extra='namespace = "vision"')
    cluster.run("web", gpus=0)
    assert cluster.sync()["state"] == "ok"
    assert cluster.nodes() == {"n1": ("nomad", "ready"), "n2": ("nomad", "ready")}
    assert sorted((each["node"], each["gpus"]) for each in cluster.live()) == sorted(
        (each.node, each.uuids) for each in given
    )
    assert sorted(job["name"] for job in cluster.api.items("/jobs")) == ["train", "tune"]
    assert cluster.api.get(f"/gpus/{gpu_uuid('n2/0')}")["memory_mib"] == 23034
    assert cluster.api.submit("ours")["state"] == "queued"


def test_a_sync_fetches_and_records_only_what_changed(cluster):
    cluster.add_node("n2")
    cluster.run("train")
    cluster.sync()
    events = Event.objects.count()
    cluster.front.requests.clear()
    cluster.sync()
    assert (Event.objects.count(), cluster.front.paths("/v1/node/")) == (events, [])
    cluster.add_node("n2", gpus=3)
    cluster.sync()
    assert cluster.front.paths("/v1/node/") == [f"/v1/node/{node_id('n2')}"]
    assert cluster.front.paths("/v1/allocation/") == []
    assert gpu_uuid("n2/3") not in cluster.present()


def test_an_idle_turn_is_two_blocking_queries_and_keeps_the_nodes_fresh(
    cluster, monkeypatch, clock
):
    monkeypatch.setattr(sync, "WAIT_SECONDS", 0.05)
    sync.take_turn("prod")
    for _ in range(4):
        clock(seconds=45)
        cluster.front.requests.clear()
        sync.take_turn("prod")
        assert [each.url.params["wait"] for each in cluster.front.requests] == ["50ms", "50ms"]
    assert (cluster.nodes(), troubled_mirrors()) == ({"n1": ("nomad", "ready")}, [])
    clock(minutes=3)
    assert cluster.nodes() == {"n1": ("nomad", "stale")}
    assert "worker" in cluster.api.get("/mirrors/prod")["error"]


@pytest.mark.parametrize(
    ("status", "state"), [("complete", "complete"), ("failed", "failed"), ("running", "placed")]
)
def test_an_allocation_ends_when_its_client_says_so(cluster, status, state):
    given = cluster.run("train", type="batch")
    cluster.sync()
    cluster.rig.set_status(given, status)
    cluster.sync()
    assert cluster.api.items("/jobs")[0]["state"] == state
    assert len(cluster.live()) == (state == "placed")


def test_a_node_goes_stale_when_down_and_is_retired_when_nomad_forgets_it(cluster):
    cluster.sync()
    cluster.rig.set_node_status("n1", "down")
    cluster.sync()
    assert (cluster.nodes(), len(cluster.present())) == ({"n1": ("nomad", "stale")}, 4)
    cluster.rig.purge_node("n1")
    cluster.sync()
    assert (cluster.nodes(), cluster.present()) == ({"n1": ("nomad", "retired")}, {})
    cluster.add_node()
    cluster.sync()
    assert (cluster.nodes(), len(cluster.present())) == ({"n1": ("nomad", "ready")}, 4)


def assert_fails_and_keeps_all(cluster, cause):
    assert cause in cluster.sync(status=409)["detail"]
    [shown] = cluster.api.items("/mirrors")
    assert (shown["state"], cause in shown["error"]) == ("failing", True)
    assert [mirror.name for mirror in troubled_mirrors()] == ["prod"]
    assert cluster.nodes() == {"n1": ("nomad", "stale")}
    assert (len(cluster.present()), len(cluster.live())) == (4, 1)


def assert_recovers(cluster):
    assert cluster.sync()["error"] is None
    assert cluster.nodes() == {"n1": ("nomad", "ready")}
    assert len(cluster.api.items("/allocations")) == len(cluster.live()) == 1


@pytest.fixture
def synced(cluster):
    cluster.run("tune", extra='namespace = "vision"')
    cluster.sync()
    return cluster


@pytest.mark.parametrize(
    ("rules", "cause"),
    [
        (NODES_ONLY, "refused the token"),
        ('namespace "*" { policy = "read" }', "refused the token"),
        (NODES_ONLY + 'namespace "default" { policy = "read" }', "jobs in every namespace"),
        (LEAST_POLICY + '\nnamespace "vision" { policy = "deny" }', "jobs in vision"),
    ],
)
def test_a_token_that_sees_too_little_ends_nothing(synced, rules, cause):
    synced.rig.set_policy(synced.policy, rules)
    assert_fails_and_keeps_all(synced, cause)
    synced.rig.set_policy(synced.policy, LEAST_POLICY)
    assert_recovers(synced)


@pytest.mark.parametrize(
    ("token", "cause"), [("wrong", "refused the token"), ("", "needs a token")]
)
def test_a_wrong_token_is_named(synced, token, cause):
    synced.api.call("PATCH", "/mirrors/prod", {"token": token})
    assert_fails_and_keeps_all(synced, cause)
    synced.api.call("PATCH", "/mirrors/prod", {"token": synced.token})
    assert_recovers(synced)


def test_what_is_not_nomads_answer_is_not_an_empty_cluster(synced, monkeypatch):
    monkeypatch.setattr("gpuledger.integrations.nomad.client.MAX_REPLY_BYTES", 2**20)
    indexed = {"X-Nomad-Index": "7"}
    for response, cause in [
        (httpx.Response(500, text="No cluster leader"), "status 500: No cluster leader"),
        (httpx.Response(200, text="[]"), "did not answer as Nomad's API does"),
        (httpx.Response(200, text="<html>", headers=indexed), "with a list"),
        (httpx.Response(200, text="[" * 100_000, headers=indexed), "with a list"),
        (httpx.Response(200, text=" " * 2**21, headers=indexed), "over the limit of 1 MiB"),
        (httpx.Response(200, text="[]", headers=indexed | {"X-Nomad-NextToken": "a"}), "pages"),
    ]:
        synced.front.answer = lambda request, response=response: response
        assert_fails_and_keeps_all(synced, cause)
    synced.front.answer = None
    assert_recovers(synced)


def test_an_outage_is_one_event_however_long_it_lasts(synced, clock):
    synced.front.shutdown()
    synced.front.server_close()
    assert_fails_and_keeps_all(synced, "could not be reached (Connection refused)")
    events = Event.objects.count()
    clock(seconds=10)
    sync.take_turn("prod")
    assert Event.objects.count() == events


def test_odd_nodes_and_allocations_are_named_and_stop_nothing_else(cluster):
    cluster.add_node("n2", nomad_name="rack 7/gpu\u00e9", meta={"script": "a\nb", "rack": "7"})
    cluster.add_node("bad", card={"memory": -1})
    cluster.rig.add_nodes([{"name": "slots", "gpus": [{"uuid": "0", "model": "Arc"}]}])
    here = 'constraint {\nattribute = "${node.unique.name}"\nvalue = "n1"\n}'
    [kept] = cluster.run("kept", extra=here)
    cluster.sync()
    cluster.run("odd", extra=here)

    def spoil(path, content):
        for each in content if path == "/v1/allocations" else ():
            if each["ID"] == kept.id:
                each["JobID"] = "nul\0"
        if path.startswith("/v1/allocation/"):
            content["Job"]["TaskGroups"] = "none"

    cluster.front.edit = spoil
    warnings = " ".join(cluster.sync()["warnings"])
    assert all(each in warnings for each in ("node bad", "GPUs of slots", kept.id))
    assert cluster.nodes().keys() == {"n1", "rack-7-gpu"}
    assert (len(cluster.live()), cluster.findings()) == (2, [])
    assert len(troubled_mirrors()) == 1


def test_a_job_that_nomad_fails_to_give_is_asked_for_again(cluster, clock):
    cluster.run("train")
    failure = httpx.Response(500, text="rpc error")
    cluster.front.answer = lambda asked: failure if "/allocation/" in asked.url.path else None
    assert "did not give the job" in cluster.sync()["warnings"][0]
    cluster.front.answer = None
    clock(seconds=31)
    sync.take_turn("prod")
    assert (len(cluster.live()), troubled_mirrors()) == (1, [])


def test_one_placed_while_the_list_is_read_waits_for_the_next_sync(cluster):
    def place_once(request):
        if request.url.params.get("resources"):
            cluster.front.answer = None
            cluster.run("late")

    cluster.front.answer = place_once
    cluster.sync()
    assert cluster.live() == []
    cluster.sync()
    assert len(cluster.live()) == 1


def test_an_index_that_lags_and_an_unknown_namespace_hide_no_allocation(cluster):
    def answer(request):
        if request.url.params.get("namespace") not in ("*", "default"):
            return httpx.Response(404, text="no such namespace")
        content = cluster.front.client.send(request).content
        return httpx.Response(200, content=content, headers={"X-Nomad-Index": "1"})

    cluster.run("train")
    cluster.front.answer = answer
    cluster.sync()
    assert len(cluster.live()) == 1


def test_removing_a_mirror_ends_its_allocations_and_keeps_their_history(synced):
    assert synced.api.delete("/mirrors/prod")["state"] == "removed"
    assert (synced.api.items("/mirrors"), synced.live(), synced.findings()) == ([], [], [])
    assert synced.nodes() == {"n1": ("nomad", "retired")}
    assert len(synced.api.items("/allocations")) == 1
    synced.api.post("/nodes", {"nodes": [node("n1")]})
    assert synced.api.submit("ours", uuids=[A])["state"] == "placed"


@pytest.mark.django_db(transaction=True)
def test_syncs_take_turns_and_hold_no_lock_while_they_read(cluster):
    cluster.run("train", count=4)
    holders = []

    def write_meanwhile(request):
        with trail.write_transaction():
            holders.append(Mirror.objects.get().lease)
        connection.close()

    def sync_and_close(_):
        cluster.sync()
        connection.close()

    cluster.front.answer = write_meanwhile
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sync_and_close, range(3)))
    assert len(set(holders)) == 3
    assert len(cluster.front.paths("/v1/allocation/")) == 1
    assert len(cluster.api.items("/allocations")) == 4


@pytest.mark.django_db(transaction=True)
def test_a_sync_writes_nothing_once_its_mirror_is_removed(cluster):
    def remove_once(request):
        if request.url.path.startswith("/v1/node/"):
            cluster.api.delete("/mirrors/prod")
            connection.close()

    cluster.front.answer = remove_once
    assert "was changed" in cluster.sync(status=409)["detail"]
    assert cluster.nodes() == {}


def test_the_lease_of_a_sync_that_was_killed_runs_out(cluster, clock):
    Mirror.objects.update(lease="killed", lease_until=clock() + sync_lease.LIFE)
    sync.take_turn("prod")
    assert cluster.front.requests == []
    clock(seconds=sync_lease.LIFE.seconds + 1)
    sync.take_turn("prod")
    assert cluster.nodes() == {"n1": ("nomad", "ready")}


def test_letting_nodes_go_makes_no_query_for_each(api, django_assert_max_num_queries):
    api.post("/nodes", {"nodes": [declared(f"n{at}", 1) for at in range(100)]})
    times = ("edited_at", "synced_at", "reread_at", "next_turn_at")
    mirror = Mirror.objects.create(name="east", **dict.fromkeys(times, timezone.now()))
    Node.objects.update(source="nomad", mirror="east", mirror_kind="nomad")
    rows = MirroredNode.objects.bulk_create(
        MirroredNode(mirror=mirror, remote_id=node.name, node=node, modify_index=1, is_up=True)
        for node in Node.objects.all()
    )
    with django_assert_max_num_queries(80), trail.write_transaction():
        forget(mirror, rows, why="They left.")
    assert set(Node.objects.values_list("state", flat=True)) == {"retired"}

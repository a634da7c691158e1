"""The mirror of a real API server, with an agent whose answers the test supplies."""

import shlex
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from gpuledger.integrations.kubernetes import allocations, cache, kind, reading, replies
from gpuledger.integrations.kubernetes.client import KubernetesError
from gpuledger.integrations.kubernetes.kind import KIND
from gpuledger.integrations.kubernetes.objects import node_of
from gpuledger.integrations.kubernetes.rbac import READ_RULES
from gpuledger.integrations.mirrors import sync
from gpuledger.integrations.mirrors.models import Mirror, MirroredNode
from gpuledger_agent.news import Cursor, Sighting
from gpuledger_agent.observation import KUBERNETES, Assignment, Watch
from gpuledger_agent.starts.outbox import Outbox
from gpuledger_agent.wire import Gpu
from gpuledger_common import ledger_time
from inventory.models import Agent, Node
from tests.api_client import gpu_uuid
from tests.kubernetes import objects
from tests.kubernetes.mirrored import CARDS, DEVICES, UUIDS, A, B, C, D, Mirrored, poll, running
from tests.polled import PolledNode
from tests.story.processes import until

SLICE_NAME = objects.resource_slice("n1", [])["metadata"]["name"]
MIG = [gpu_uuid(f"n1/0/{at}", "MIG") for at in range(2)]


@pytest.fixture
def cluster(kubernetes_api, db, monkeypatch):
    """The mirror prod, not yet synced, of a cluster whose node n1 has GPUs A to D."""
    monkeypatch.setattr(sync, "WAIT_SECONDS", 1)
    cluster = Mirrored(kubernetes_api)
    cluster.add()
    cluster.add_node()
    return cluster


@pytest.fixture
def node(cluster):
    return PolledNode()


def verdicts(cluster):
    return {name: each["verdict"] for name, each in cluster.allocations().items()}


def events(cluster, of_kind):
    return cluster.api.items(f"/events?kind={of_kind}")


def test_a_pod_is_followed_from_its_claim_to_its_end(cluster, node):
    assert cluster.sync()["warnings"] == []
    pod = cluster.start("train", A, B, sidecar=True)
    cluster.follow(cluster.live)
    assert cluster.live() == {"train": sorted([A, B])}
    poll(node, running(pod, [A, B]), running(pod, [], "sidecar"))
    assert verdicts(cluster) == {"train": "verified"}
    assert cluster.api.get("/nodes/n1")["watch_error"] is None
    cluster.finish("train", code=3)
    cluster.follow(lambda: not cluster.live())
    ended = cluster.allocations()["train"]
    assert (ended["ending"], ended["exit_code"], ended["verdict"]) == ("finished", 3, "verified")
    assert cluster.findings("") == []


def test_a_wrong_card_is_a_mismatch_and_a_pod_with_no_claim_is_unmanaged(cluster, node):
    pod = cluster.start("train", A)
    rogue = cluster.server.apply(objects.running_on("n1", objects.pod("rogue")))
    cluster.sync()
    poll(node, running(pod, [B]), others=[running(rogue, [C], uses=[C])])
    found = {each["kind"]: each for each in cluster.api.items("/findings")}
    assert found.keys() == {"mismatch", "unmanaged"}
    assert (found["mismatch"]["missing"], found["mismatch"]["unexpected"]) == ([A], [B])
    assert "kubectl delete pod --namespace=default train" in found["mismatch"]["next_step"]
    assert "the node's DRA driver" in found["mismatch"]["next_step"]


def test_pods_share_a_claim_by_design_but_not_a_card_under_two_claims(cluster, node):
    first = cluster.start("first", A)
    cluster.sync()
    claim = objects.claim("first")
    second = cluster.server.apply(objects.running_on("n1", objects.pod("second", claim)))
    cluster.server.apply(objects.allocated(claim, "n1", [DEVICES[A]], [first, second]))
    cluster.follow(lambda: len(cluster.live()) == 2)
    poll(node, running(first, [A]), running(second, [A]))
    assert verdicts(cluster) == {"first": "verified", "second": "verified"}
    assert cluster.findings("") == []
    cluster.start("third", A)
    cluster.sync()
    assert set(cluster.findings()) == {"constraint"}


def test_mig_slices_are_told_apart(cluster, node):
    devices = [objects.mig_device(CARDS[0], uuid, at) for at, uuid in enumerate(MIG)]
    cluster.add_node(devices=[*devices, DEVICES[B], DEVICES[C], DEVICES[D]])
    node.gpus[0] = replace(node.gpus[0], mig_enabled=True)
    node.gpus += [Gpu(uuid, "NVIDIA L4 MIG 1g.10gb", parent=A) for uuid in MIG]
    right, wrong = (cluster.start(n, devices=[d]) for n, d in zip("rw", devices, strict=True))
    node.poll()
    cluster.sync()
    poll(node, running(right, [MIG[0]]), running(wrong, [MIG[0]]))
    assert cluster.live() == {"r": [MIG[0]], "w": [MIG[1]]}
    assert verdicts(cluster) == {"r": "verified", "w": "drift"}


def test_a_slice_that_is_cut_on_demand_is_known_by_its_place_while_its_pod_runs(cluster, node):
    def cut(*uuids):
        about = {"model": "NVIDIA L4 MIG 1g.10gb", "parent": A, "profile_id": 19}
        node.gpus[4:] = [Gpu(e, placement_start=at, **about) for at, e in enumerate(uuids)]

    devices = [objects.mig_device(CARDS[0], None, at) for at in range(2)]
    cluster.add_node(devices=[*devices, DEVICES[B], DEVICES[C], DEVICES[D]])
    pod = cluster.start("small", devices=devices[:1])
    cluster.sync()
    node.gpus[0] = replace(node.gpus[0], mig_enabled=True)
    cut(MIG[1])  # an earlier pod's
    poll(node)
    [warning] = cluster.sync()["warnings"]
    assert "default/small is not checked: no agent has seen it" in warning
    assert cluster.live() == {}

    for uuid in MIG[1], MIG[0]:  # the agent's first reading of an idle card may be old
        cut(uuid)
        poll(node, running(pod, [uuid]))
        poll(node, running(pod, [uuid]))
        assert (cluster.live(), verdicts(cluster)) == ({"small": [uuid]}, {"small": "verified"})
    assert cluster.sync()["warnings"] == []

    cut()
    poll(node)
    cluster.finish("small")
    cluster.sync()
    assert (cluster.live(), cluster.findings("")) == ({}, [])


def test_a_card_that_is_cut_under_a_running_pod_is_reported(cluster, node, monkeypatch):
    cluster.add_node(devices=[*DEVICES.values(), objects.mig_device(CARDS[0], None, 0)])
    pod = cluster.start("train", A)
    cluster.sync()
    poll(node, running(pod, [A]))
    node.gpus[0] = replace(node.gpus[0], mig_enabled=True)
    poll(node, running(pod, []))
    assert "hardware" in cluster.findings()

    real = allocations.sync_allocations  # a poll comes in the middle of the sync
    monkeypatch.setattr(allocations, "sync_allocations", lambda *its: (poll(node), real(*its)))
    cluster.finish("train", 3)
    cluster.follow(lambda: not cluster.live())
    assert (cluster.allocations()["train"]["exit_code"], cluster.findings()) == (3, [])


def test_the_periodic_check_links_nodes_and_seldom_lists_the_cluster(cluster, node, monkeypatch):
    cluster.sync()
    MirroredNode.objects.update(node=None)
    Mirror.objects.update(reread_at=ledger_time.now())
    lists, list_all = [], reading.list_all
    monkeypatch.setattr(reading, "list_all", lambda client: lists.append(1) or list_all(client))
    monkeypatch.setattr(kind, "CHECKS_PER_LIST", 2)
    cluster.turn()
    assert (MirroredNode.objects.get().node_id, lists) == ("n1", [])
    Mirror.objects.update(reread_at=ledger_time.now())
    cluster.turn()
    assert lists == [1]


def test_a_heartbeat_is_no_reason_for_a_turn(cluster):
    cluster.sync()
    mirror, [stored] = Mirror.objects.get(), cluster.server.items("Node")
    kept = node_of(msgspec.convert(stored, replies.Node))
    updates = [
        reading.Update("n1", kept),
        reading.Update("n1", kept, is_deleted=True),
        reading.Update("n1", msgspec.structs.replace(kept, is_cordoned=True)),
    ]
    assert [cache.is_news(mirror, reading.NODES, [e]) for e in updates] == [False, True, True]


def test_a_pod_that_came_and_went_between_two_turns_is_judged(cluster, node, monkeypatch):
    cluster.sync()
    pod, outbox = cluster.start("brief", A), Outbox()
    seen = running(pod, [B])
    outbox.add(Sighting(seen, watch=Watch(KUBERNETES, (), excused=(seen.id,))))
    poll(node, news=outbox.news_after(Cursor.parse(Agent.objects.get().heard)))
    cluster.finish("brief")
    cluster.server.delete("Pod", "brief")

    def heard_it_all():
        changes = KIND.wait_for_change(Mirror.objects.get(), 1)
        feeds = (changes.feeds[each] for each in (reading.PODS, reading.CLAIMS))
        return all(any(e.is_deleted for e in feed.updates) for feed in feeds) and changes

    changes = until(heard_it_all)
    monkeypatch.setattr(KIND, "wait_for_change", lambda *_: changes)
    cluster.turn()
    poll(node)
    assert (cluster.live(), verdicts(cluster)) == ({}, {"brief": "drift"})
    assert cluster.findings("") == ["mismatch"]


def test_a_turn_that_another_sync_overtook_brings_nothing_back(cluster, monkeypatch):
    cluster.sync()
    cluster.start("train", A)

    def heard_the_start():
        changes = KIND.wait_for_change(Mirror.objects.get(), 1)
        return all(changes.feeds[e].updates for e in (reading.PODS, reading.CLAIMS)) and changes

    old_news = until(heard_the_start)
    cluster.finish("train")
    cluster.sync()
    monkeypatch.setattr(KIND, "wait_for_change", lambda *_: old_news)
    cluster.turn()
    assert cluster.live() == {}


def test_a_turn_that_dies_half_done_loses_nothing(cluster, monkeypatch):
    cluster.start("train", A)
    cluster.sync()
    cluster.server.delete("Pod", "train")

    def die(lease, names, delta):
        if delta.ended:
            raise SystemExit

    with monkeypatch.context() as patch:
        patch.setattr(allocations, "sync_allocations", die)
        with pytest.raises(SystemExit):
            cluster.follow(lambda: False)
    cluster.turn()
    assert cluster.live() == {}


def test_a_node_with_no_agent_is_described_by_its_slices_until_it_leaves(cluster):
    slices = [objects.mig_device(CARDS[0], MIG[0], 0)]
    cluster.add_node(devices=[*slices, DEVICES[B]])
    cluster.start("train", B)
    cluster.sync()
    assert cluster.nodes() == {"n1": ("kubernetes", "ready")}
    gpus = {each["uuid"]: each for each in cluster.api.items("/gpus")}
    assert {uuid: (e["model"], e["memory_mib"], e["parent"]) for uuid, e in gpus.items()} == {
        A: ("NVIDIA L4", None, None),
        MIG[0]: ("NVIDIA L4 MIG 1g.10gb", 9728, A),
        B: ("NVIDIA L4", 23034, None),
    }
    assert gpus[B]["driver_version"] == "580.82.07"
    cluster.server.delete("Node", "n1")
    cluster.follow(lambda: not cluster.live())
    assert Node.objects.get().state == "retired"


def test_an_agent_that_joins_later_takes_over_the_node_and_its_pods(cluster):
    cluster.add_node(
        devices=[objects.gpu_device(replace(e, uuid=gpu_uuid(f"rack/{e.minor}"))) for e in CARDS]
    )
    pod = cluster.start("train", A)  # which names its device, gpu-0
    cluster.sync()
    node = PolledNode("rack")
    poll(node, running(pod, node.uuids[:1]))
    cluster.sync()
    [only] = cluster.api.items("/allocations")
    assert (only["node"], only["verdict"]) == ("rack", "verified")


def test_a_driver_that_restarts_loses_no_gpu_and_no_pod(cluster):
    cluster.start("train", A)
    cluster.sync()
    cluster.server.delete("ResourceSlice", SLICE_NAME)
    assert "does not list its GPUs now" in cluster.sync()["warnings"][0]
    assert cluster.nodes() == {"n1": ("kubernetes", "stale")}
    assert sorted(e["uuid"] for e in cluster.api.items("/gpus") if e["present"]) == sorted(UUIDS)
    cluster.add_node()
    assert cluster.sync()["warnings"] == []
    assert (cluster.live(), len(cluster.api.items("/allocations"))) == ({"train": [A]}, 1)
    assert (cluster.nodes(), cluster.findings()) == ({"n1": ("kubernetes", "ready")}, [])


def test_a_device_plugins_node_is_linked_by_name_and_its_agent_records_its_pods(cluster, node):
    cluster.server.delete("ResourceSlice", SLICE_NAME)
    cluster.server.apply(objects.node("n1", gpu=4))
    assert "neither an agent" in cluster.sync()["warnings"][0]
    pod = cluster.server.apply(objects.running_on("n1", objects.pod("old")))
    given = Assignment(KUBERNETES, pod["metadata"]["uid"], "old", {"main": (A,)}, "default")
    poll(node, others=[running(pod, [A])], assignments=(given,))
    cluster.turn()
    assert (Node.objects.get().mirror, cluster.shown()["warnings"]) == ("prod", [])
    cluster.sync()
    cluster.api.delete("/mirrors/prod")
    assert (cluster.live(), verdicts(cluster)) == ({"old": [A]}, {"old": "verified"})


def test_a_name_does_not_link_a_machine_with_other_gpus_but_a_pods_proof_does(cluster, node):
    other = PolledNode("other")
    other.poll(watches=(Watch(KUBERNETES, (), node_name="n1"),))
    cluster.sync()
    assert dict(Node.objects.values_list("name", "mirror")) == {"n1": "prod", "other": ""}
    Agent.objects.filter(node="other").update(cluster="prod", cluster_node="n1")
    cluster.turn()
    assert dict(Node.objects.values_list("name", "mirror")) == {"n1": "", "other": "prod"}


def test_removing_the_mirror_or_adding_it_again_accuses_no_pod(cluster, node):
    pod = cluster.start("train", A)
    cluster.sync()
    cluster.api.delete("/mirrors/prod")
    poll(node, running(pod, [A], uses=[A]))
    assert (cluster.live(), cluster.findings("")) == ({}, [])
    assert "Add a mirror" in cluster.api.get("/nodes/n1")["watch_error"]
    cluster.server.delete("ResourceClaim", "train")  # so that the pod is not recorded again
    cluster.add()
    cluster.sync()
    poll(node, running(pod, [A], uses=[A], pid=4243))
    assert (Node.objects.get().mirror, cluster.findings("")) == ("prod", [])


def test_a_pod_that_computes_on_after_it_was_deleted_is_a_leftover(cluster, node):
    pod = cluster.start("train", A)
    cluster.sync()
    cluster.server.delete("Pod", "train")
    cluster.sync()
    poll(node, running(pod, [A], uses=[A]))
    assert cluster.findings() == ["leftover"]


def test_an_outage_is_shown_accuses_nobody_and_heals(cluster, node, clock, settings):
    old = cluster.start("old", A)
    cluster.start("unseen", B)
    cluster.sync()
    poll(node, running(old, [A], uses=[A]))
    cluster.finish("old")
    cluster.finish("unseen")
    new = cluster.start("new", A)
    cluster.server.stop()
    cluster.turn()
    shown = cluster.shown()
    assert (shown["state"], "could not be reached" in shown["error"]) == ("failing", True)
    poll(node, running(new, [A], uses=[A]))
    clock(seconds=settings.NEVER_STARTED_SECONDS + 1)
    poll(node, running(new, [A], uses=[A]))
    assert cluster.live() == {"old": [A], "unseen": [B]}
    cluster.server.start()
    cluster.follow(lambda: cluster.shown()["state"] == "ok")
    poll(node, running(new, [A], uses=[A]))
    assert (cluster.live(), verdicts(cluster)["new"]) == ({"new": [A]}, "verified")
    assert cluster.findings("") == []


def test_an_expired_watch_is_shown_and_what_it_missed_is_listed(cluster):
    cluster.start("old", A)
    cluster.sync()
    cluster.server.delete("Pod", "old")
    cluster.start("new", B)
    cluster.server.expire_watches()

    def is_expired():  # A server that has just started refuses all watches for a moment.
        try:
            KIND.wait_for_change(Mirror.objects.get(), 1)
        except KubernetesError as error:
            return isinstance(error, reading.Expired)
        return False

    until(is_expired)
    cluster.follow(lambda: cluster.live() == {"new": [B]})
    [event] = events(cluster, "mirror.relisted")
    assert "expired" in event["reason"]
    assert (cluster.shown()["state"], cluster.findings("")) == ("ok", [])


def test_a_revoked_token_is_shown_and_another_heals_it(cluster, node):
    token = cluster.server.token("doomed", READ_RULES)
    cluster.api.call("PATCH", "/mirrors/prod", {"token": token})
    old = cluster.start("old", A)
    cluster.sync()
    cluster.server.revoke("doomed")
    new = cluster.start("new", B)
    cluster.turn()
    assert "refused the credential" in cluster.shown()["error"]
    poll(node, running(old, [A]), running(new, [B], uses=[B]))
    cluster.api.call("PATCH", "/mirrors/prod", {"token": cluster.token})
    cluster.turn()
    poll(node, running(old, [A]), running(new, [B], uses=[B]))
    assert verdicts(cluster) == {"old": "verified", "new": "verified"}
    assert (cluster.shown()["state"], cluster.findings("")) == ("ok", [])


def test_each_right_is_needed_and_named_when_it_is_missing(cluster):
    each_right = [
        {**rule, "resources": [resource], "verbs": [verb]}
        for rule in READ_RULES
        for resource in rule["resources"]
        for verb in rule["verbs"]
    ]
    for missing in each_right:
        cluster.server.token("mirror", [each for each in each_right if each is not missing])
        cluster.sync(status=409)
        assert f"{missing['verbs'][0]} {missing['resources'][0]}." in cluster.shown()["error"]
    cluster.server.token("mirror", each_right)
    cluster.turn()
    assert cluster.shown()["state"] == "ok"


def test_the_manuals_commands_make_an_account_that_can_sync(cluster):
    page = (Path(__file__).parents[2] / "docs/reference/kubernetes.md").read_text()
    lines = page.replace("\\\n", "").replace("> token", "").splitlines()
    cluster.server.apply({"kind": "Namespace", "metadata": {"name": "kube-system"}})
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("kubectl ")]
    *_, token = [cluster.server.kubectl(*each) for each in commands]
    cluster.api.call("PATCH", "/mirrors/prod", {"token": f"{token}\n"})
    cluster.follow(cluster.nodes)
    assert cluster.server.get("ClusterRole", "gpuledger-mirror")["rules"] == READ_RULES


def test_a_certificate_from_an_unknown_authority_is_refused(cluster):
    cluster.api.call("PATCH", "/mirrors/prod", {"ca_certificate": ""})
    cluster.sync(status=409)
    assert "certificate that is not trusted" in cluster.shown()["error"]

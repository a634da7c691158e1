"""Single cards leave service on a real API server that serves DeviceTaintRules."""

import re

import pytest

from scheduling.acting import outbox
from tests.acting.fleet import fault
from tests.api_client import gpu_uuid
from tests.kubernetes import objects
from tests.kubernetes.acting import CORDON_NODES, TAINT, Acting
from tests.kubernetes.api_server import api_server
from tests.kubernetes.mirrored import CARDS, DEVICES, A, B, C
from tests.polled import PolledNode

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def server():
    with api_server(gates=["DRADeviceTaints"]) as server:
        yield server


@pytest.fixture
def prod(server, db, monkeypatch):
    server.clear()
    prod = Acting(server, monkeypatch)
    prod.add_node()
    PolledNode()
    prod.grant(CORDON_NODES, TAINT)
    prod.edit(may=["cordon"])
    prod.sync()
    return prod


def tainted(prod):
    rules = prod.server.items("DeviceTaintRule")
    return sorted(each["spec"]["deviceSelector"]["device"] for each in rules)


def settled(prod):
    return *prod.settled(), tainted(prod)


def clear(prod, uuid=A):
    prod.api.post(f"/gpus/{uuid}/clear-fault")
    return settled(prod)


def test_only_the_bad_cards_are_tainted_and_each_returns_by_itself(prod):
    prod.start("train", A)
    prod.sync()
    fault(A)
    assert settled(prod) == (False, "out", ["gpu-0"])
    [rule] = prod.server.items("DeviceTaintRule")
    selector = {"driver": "gpu.nvidia.com", "pool": "n1", "device": "gpu-0"}
    assert rule["spec"]["deviceSelector"] == selector
    assert rule["spec"]["taint"]["effect"] == "NoSchedule"
    prod.api.post(f"/gpus/{C}/cordon", {"reason": "bad fan"})
    assert settled(prod) == (False, "out", ["gpu-0", "gpu-2"])
    assert clear(prod) == (False, "out", ["gpu-2"])
    prod.api.post(f"/gpus/{C}/uncordon")
    assert settled(prod) == (False, None, [])


def test_a_cordon_of_the_whole_node_comes_and_goes_beside_a_taint(prod):
    fault(A)
    prod.api.post("/nodes/n1/cordon", {"reason": "new rails"})
    assert settled(prod) == (True, "out", ["gpu-0"])
    prod.api.post("/nodes/n1/uncordon")
    assert settled(prod) == (False, "out", ["gpu-0"])


def test_a_card_is_tainted_with_all_of_its_slices(prod):
    slices = [objects.mig_device(CARDS[0], gpu_uuid(f"slice/{at}", "MIG"), at) for at in range(2)]
    prod.add_node(devices=[*slices, *list(DEVICES.values())[1:]])
    fault(A)
    assert settled(prod) == (False, "out", [each["name"] for each in slices])


def test_a_taint_outlasts_a_drivers_restart_and_follows_a_card_that_is_renamed(prod):
    fault(A)
    prod.settled()
    prod.server.delete_all("ResourceSlice")
    assert settled(prod) == (False, "out", ["gpu-0"])
    swapped = [DEVICES[A] | {"name": "gpu-1"}, DEVICES[B] | {"name": "gpu-0"}]
    prod.add_node(devices=[*swapped, *list(DEVICES.values())[2:]])
    assert settled(prod) == (False, "out", ["gpu-1"])


@pytest.mark.parametrize(
    ("change", "why"),
    [
        (lambda prod: prod.server.apply(objects.node("n1", gpu=4)), "a device plugin"),
        (lambda prod: prod.add_node(devices=list(DEVICES.values())[1:]), "no ResourceSlice has"),
        (lambda prod: prod.grant(CORDON_NODES), "may not list"),
        (lambda prod: prod.grant(CORDON_NODES, TAINT | {"verbs": ["list"]}), "cannot create"),
    ],
)
def test_the_node_is_cordoned_where_a_taint_would_not_do(prod, change, why):
    change(prod)
    fault(A)
    assert prod.settled() == (True, "out")
    assert why in prod.api.items("/scheduler-actions")[0]["result"]
    assert clear(prod) == (False, None, [])


def test_the_node_is_cordoned_if_more_pods_could_share_the_cards_claim(prod):
    claim = objects.claim("shared")
    pods = [prod.server.apply(objects.running_on("n1", objects.pod(n, claim))) for n in "ab"]
    prod.server.apply(objects.allocated(claim, "n1", [DEVICES[A]], pods))
    prod.sync()
    fault(A)
    assert prod.settled() == (True, "out")
    assert "share the claim default/shared" in prod.removal()["text"]


def test_the_node_is_cordoned_once_a_pod_gets_the_card_despite_its_taint(prod):
    fault(A)
    assert prod.settled() == (False, "out")
    prod.start("late", A)
    later = {"type": "PodScheduled", "status": "True", "lastTransitionTime": "2200-01-01T00:00:00Z"}
    prod.server.patch("Pod", "late", {"status": {"conditions": [later]}}, subresource="status")
    assert prod.settled() == (True, "out")
    assert "default/late" in prod.removal()["text"]


def test_a_persons_cordon_and_rules_stay(prod):
    prod.by_hand("kubectl cordon n1")
    spec = {"deviceSelector": {"device": "gpu-0"}, "taint": {"key": "k", "effect": "NoSchedule"}}
    prod.server.apply({"kind": "DeviceTaintRule", "metadata": {"name": "theirs"}, "spec": spec})
    fault(A)
    assert settled(prod) == (True, "out", ["gpu-0", "gpu-0"])
    assert clear(prod) == (True, None, ["gpu-0"])


def test_a_rule_that_a_person_has_edited_stays_and_its_card_gets_another(prod, clock):
    fault(A)
    prod.settled()
    [rule] = prod.server.items("DeviceTaintRule")
    elsewhere = {"spec": {"deviceSelector": {"device": "gpu-3"}}}
    prod.server.patch("DeviceTaintRule", rule["metadata"]["name"], elsewhere)
    clock(minutes=1)
    outbox.send_due()
    assert (prod.is_cordoned(), tainted(prod)) == (False, ["gpu-0", "gpu-3"])
    assert settled(prod) == (False, "out", ["gpu-0", "gpu-3"])
    assert clear(prod) == (False, None, ["gpu-3"])


def test_the_command_that_a_removal_of_the_mirror_names_puts_the_card_back(prod):
    fault(A)
    prod.settled()
    prod.by_hand(re.search("`(.*?)`", prod.api.delete("/mirrors/prod", 409)["detail"])[1])
    assert settled(prod) == settled(prod) == (False, "put_back", [])
    prod.api.delete("/mirrors/prod")


@pytest.mark.parametrize("when", ["before_write", "after_write"])
def test_a_crash_at_either_side_of_a_write_loses_nothing(prod, clock, when):
    fault(A)
    prod.die_while_sending(when, clock)
    assert settled(prod) == (False, "out", ["gpu-0"])
    prod.api.post(f"/gpus/{A}/clear-fault")
    prod.die_while_sending(when, clock)
    assert settled(prod) == (False, None, [])


def test_a_rule_is_deleted_though_the_node_has_gone(prod):
    fault(A)
    prod.settled()
    prod.server.delete("Node", "n1")
    prod.sync()
    outbox.send_due()
    assert tainted(prod) == []

"""Cordons and evictions on a real API server that serves no DeviceTaintRules, as 1.34 comes."""

import pytest

from scheduling.acting import outbox
from tests.acting.fleet import fault
from tests.kubernetes import objects
from tests.kubernetes.acting import CORDON_NODES, EVICT, TAINT, Acting
from tests.kubernetes.mirrored import A, B, poll, running
from tests.polled import PolledNode


@pytest.fixture
def prod(kubernetes_api, db, monkeypatch):
    prod = Acting(kubernetes_api, monkeypatch)
    prod.add_node()
    prod.node = PolledNode()
    prod.grant(CORDON_NODES, TAINT, EVICT)
    prod.edit(may=["cordon", "stop"])
    prod.sync()
    return prod


def clear(prod):
    prod.api.post(f"/gpus/{A}/clear-fault")
    return prod.settled()


def test_a_faulty_cards_node_is_cordoned_until_the_fault_is_cleared(prod):
    fault(A)
    assert prod.settled() == (True, "out")
    assert "does not serve DeviceTaintRules" in prod.removal()["text"]
    assert A in prod.annotations()["gpuledger/reason"]
    assert clear(prod) == (False, None)
    assert (prod.annotations(), prod.writes) == ({}, ["PATCH", "PATCH"])


@pytest.mark.parametrize(
    ("settings", "state"), [({"may": []}, "not_allowed"), ({"dry_run": True}, "dry_run")]
)
def test_without_the_right_or_in_a_dry_run_nothing_is_written(prod, settings, state):
    prod.edit(**settings)
    fault(A)
    assert (prod.settled(), prod.writes) == ((False, state), [])
    prod.by_hand(prod.removal()["command"])
    assert prod.is_cordoned()


def test_an_earlier_cordon_of_a_persons_stays(prod):
    prod.by_hand("kubectl cordon n1")
    fault(A)
    assert prod.settled() == (True, "theirs")
    assert (clear(prod), prod.writes) == ((True, None), [])


def test_the_node_is_cordoned_again_when_a_person_lifts_their_own_cordon(prod):
    prod.by_hand("kubectl cordon n1")
    fault(A)
    prod.settled()
    prod.by_hand("kubectl uncordon n1")
    assert prod.settled() == (True, "out")


@pytest.mark.parametrize(
    "commands",
    ["kubectl uncordon n1 && kubectl cordon n1", "kubectl annotate node n1 gpuledger/cordon-"],
)
def test_a_cordon_that_a_person_took_over_unseen_stays(prod, commands):
    fault(A)
    outbox.send_due()
    prod.by_hand(commands)
    prod.api.post(f"/gpus/{A}/clear-fault")
    assert prod.settled() == (True, None)
    assert "gpuledger/cordon" not in prod.annotations()


def test_a_second_cordon_is_seen_if_it_was_applied_but_kubectl_sends_none(prod):
    fault(A)
    prod.settled()
    before = prod.server.get("Node", "n1")
    prod.by_hand("kubectl cordon n1")
    assert prod.server.get("Node", "n1") == before
    assert "To keep it out for longer, cordon it here" in prod.removal()["text"]
    prod.server.apply({"kind": "Node", "metadata": {"name": "n1"}, "spec": {"unschedulable": True}})
    assert clear(prod) == (True, None)


def test_a_cordon_that_cannot_be_read_is_unknown(prod):
    def next_step():
        [finding] = prod.api.items("/findings?open=true")
        return finding["next_step"]

    fault(A)
    prod.settled()
    prod.server.token("mirror", [])
    prod.sync(status=409)
    assert (prod.removal()["state"], "cannot tell" in next_step()) == ("unknown", True)
    outbox.send_due()
    prod.grant(CORDON_NODES)
    assert (prod.settled(), "cannot tell" in next_step()) == ((True, "out"), False)


def test_a_persons_cordon_between_our_read_and_our_write_stays(prod):
    prod.before_write = lambda: prod.by_hand("kubectl cordon n1")
    fault(A)
    assert prod.settled() == (True, "theirs")
    assert clear(prod) == (True, None)


def test_a_node_that_a_person_put_back_stays_in_service_until_a_new_fault(prod):
    fault(A)
    prod.settled()
    prod.by_hand("kubectl uncordon n1")
    assert prod.settled() == prod.settled() == (False, "put_back")
    fault(B)
    assert prod.settled() == (True, "out")


@pytest.mark.parametrize("when", ["before_write", "after_write"])
def test_a_crash_at_either_side_of_a_write_loses_nothing(prod, clock, when):
    fault(A)
    prod.die_while_sending(when, clock)
    assert prod.settled() == (True, "out")
    prod.api.post(f"/gpus/{A}/clear-fault")
    prod.die_while_sending(when, clock)
    assert (prod.settled(), prod.annotations()) == ((False, None), {})


def test_a_node_that_registers_anew_is_cordoned_anew(prod):
    fault(A)
    prod.settled()
    prod.server.delete("Node", "n1")
    prod.add_node()
    assert prod.settled() == (True, "out")
    assert clear(prod) == (False, None)


def test_a_missing_rule_is_named_and_the_cordon_follows_once_it_is_granted(prod, clock):
    prod.grant()
    fault(A)
    assert prod.settled() == (False, "failing")
    assert "patch nodes" in prod.removal()["text"]
    prod.grant(CORDON_NODES)
    clock(seconds=outbox.LONGEST_RETRY.total_seconds())
    assert prod.settled() == (True, "out")
    assert clear(prod) == (False, None)


def ask_to_stop(prod):
    """The pod train was allocated A, and has B."""
    pod = prod.start("train", A)
    prod.sync()
    poll(prod.node, running(pod, [B]))
    [finding] = [e for e in prod.api.items("/findings?open=true") if e["kind"] == "mismatch"]
    return prod.api.post(f"/findings/{finding['id']}/stop", {"reason": "wrong card"})


def result_of(prod, action):
    outbox.send_due()
    shown = prod.api.get(f"/scheduler-actions/{action['id']}")
    return shown["state"], shown["result"]


def is_evicted(prod):
    return "deletionTimestamp" in prod.server.get("Pod", "train")["metadata"]


def replace_the_pod(prod):
    prod.server.delete("Pod", "train")
    prod.server.apply(objects.running_on("n1", objects.pod("train")))


def test_a_drifting_pod_is_evicted_once_even_after_a_crash(prod, clock):
    prod.grant(EVICT)
    action = ask_to_stop(prod)
    prod.die_while_sending("after_write", clock)
    assert result_of(prod, action) == ("done", "The pod train has stopped, or is stopping.")
    assert (is_evicted(prod), prod.writes) == (True, ["POST"])


def test_a_later_pod_of_the_same_name_is_never_evicted(prod, clock):
    action = ask_to_stop(prod)
    prod.before_write = lambda: replace_the_pod(prod)
    outbox.send_due()
    clock(seconds=outbox.LONGEST_RETRY.total_seconds())
    assert result_of(prod, action)[0] == "done"
    assert (is_evicted(prod), prod.writes) == (False, ["POST"])


def test_an_eviction_waits_for_a_disruption_budget(prod, clock):
    status = {"observedGeneration": 1, "disruptionsAllowed": 0, "desiredHealthy": 1}
    status |= {"currentHealthy": 0, "expectedPods": 1}
    budget = {"metadata": {"name": "all"}, "spec": {"minAvailable": 1, "selector": {}}}
    prod.server.apply({"kind": "PodDisruptionBudget", **budget, "status": status})
    action = ask_to_stop(prod)
    state, result = result_of(prod, action)
    assert (state, "disruption budget" in result, is_evicted(prod)) == ("waiting", True, False)
    prod.server.delete("PodDisruptionBudget", "all")
    clock(seconds=outbox.LONGEST_RETRY.total_seconds())
    assert result_of(prod, action) == ("done", "Kubernetes is evicting the pod train.")
    assert is_evicted(prod)

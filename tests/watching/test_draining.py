"""The server's side of draining in Slurm. The agent's answers are given by the test."""

from dataclasses import replace

import msgspec
import pytest

from gpuledger_agent.observation import Watch
from gpuledger_agent.schedulers.slurm_drain import read_node, signed
from gpuledger_agent.wire import DRAIN, UNDRAIN, DrainReply
from inventory.polling import transport
from scheduling.acting import outbox, removals
from tests.polled import PolledNode

IN_SERVICE = DrainReply("rack1", "IDLE")
OURS = DrainReply("rack1", "IDLE+DRAIN", signed("fans"), is_ours=True)
THEIRS = DrainReply("rack1", "IDLE+DRAIN", "new\x1b disks", is_theirs=True)


class SlurmNode(PolledNode):
    drains_slurm = True

    def __init__(self, name):
        self.shown, self.changes, self.outage = IN_SERVICE, [], ""
        super().__init__(name)

    def poll(self):
        super().poll(watches=(Watch("slurm", (), node_name="rack1"),))

    def answer(self, method):
        if self.outage:
            raise transport.CallError(self.outage)
        if method in (DRAIN, UNDRAIN):
            self.changes.append(method)
            if not (self.shown.is_theirs or self.shown.error):
                self.shown = OURS if method == DRAIN else IN_SERVICE
        return msgspec.json.encode(self.shown)


@pytest.fixture
def nodes(db, monkeypatch):
    nodes = {name: SlurmNode(name) for name in ("n1", "n2")}
    monkeypatch.setattr(
        transport, "call", lambda agent, method, target, **_: nodes[agent.node_id].answer(method)
    )
    return nodes


@pytest.fixture
def removal(api, clock):
    def after_a_while(name="n1"):
        clock(seconds=31)
        outbox.send_due()
        return api.get(f"/nodes/{name}")["removal"]

    return after_a_while


def test_only_a_node_with_the_flag_is_asked(api, nodes, removal):
    nodes["n2"].drains_slurm = False
    nodes["n2"].poll()
    for name in nodes:
        api.post(f"/nodes/{name}/cordon")
    assert (removal("n1")["state"], removal("n2")["state"]) == ("out", "not_allowed")
    assert removal("n2")["command"].startswith("scontrol update NodeName=rack1 State=DRAIN")
    assert (nodes["n1"].changes, nodes["n2"].changes) == ([DRAIN], [])


def test_a_dry_run_changes_nothing(api, nodes, removal, settings):
    settings.SLURM_DRY_RUN = True
    api.post("/nodes/n1/cordon")
    assert (removal()["state"], nodes["n1"].changes) == ("dry_run", [])


@pytest.mark.parametrize(("cap", "drained"), [(None, 1), (0, 0), (2, 2)])
def test_faults_drain_no_more_nodes_than_the_cap(nodes, removal, settings, cap, drained):
    settings.SLURM_MAX_REMOVALS = cap
    for node in nodes.values():
        node.gpus[0] = replace(node.gpus[0], fault="It has fallen off the bus.")
        node.poll()
    states = [removal(name)["state"] for name in nodes]
    assert states == ["out"] * drained + ["held_back"] * (2 - drained)


def test_a_node_that_someone_resumed_is_not_drained_again(api, nodes, removal):
    api.post("/nodes/n1/cordon")
    removal()
    nodes["n1"].shown = IN_SERVICE
    assert [removal()["state"] for _ in range(2)] == ["put_back"] * 2
    assert nodes["n1"].changes == [DRAIN]


def test_it_is_drained_once_a_persons_earlier_drain_is_lifted(api, nodes, removal):
    nodes["n1"].shown = THEIRS
    api.post("/nodes/n1/cordon")
    shown = removal()
    assert shown["state"] == "theirs"
    assert "disks" in shown["text"]
    assert shown["text"].isprintable()
    nodes["n1"].shown = IN_SERVICE
    assert removal()["state"] == "out"


def test_a_node_that_is_down_returns_once_it_is_up(api, nodes, removal):
    api.post("/nodes/n1/cordon")
    removal()
    nodes["n1"].shown = replace(OURS, state="DOWN+DRAIN", is_theirs=True)
    api.post("/nodes/n1/uncordon")
    assert "DOWN+DRAIN in Slurm" in removal()["text"]
    nodes["n1"].shown = OURS
    assert (removal(), nodes["n1"].shown) == (None, IN_SERVICE)


def test_a_drain_outlasts_a_long_stop_of_slurmd(api, nodes, removal):
    api.post("/nodes/n1/cordon")
    removal()
    PolledNode.poll(nodes["n1"], watches=())
    assert not api.get("/nodes/n1")["watched_by"]
    removals.sweep()
    removal()
    nodes["n1"].poll()
    assert (removal()["state"], nodes["n1"].changes) == ("out", [DRAIN])


def test_a_node_that_was_cordoned_before_slurmd_started_is_drained_at_once(api, nodes, removal):
    PolledNode.poll(nodes["n1"], watches=())
    api.post("/nodes/n1/cordon")
    nodes["n1"].poll()
    assert removal()["state"] == "out"


def test_a_failure_is_shown_holds_up_no_other_node_and_heals(api, nodes, removal):
    nodes["n1"].outage = "The agent could not be reached."
    for name in nodes:
        api.post(f"/nodes/{name}/cordon")
    assert "could not be reached" in removal()["text"]
    assert removal("n2")["state"] == "out"
    nodes["n1"].outage, nodes["n1"].shown = "", DrainReply(error="slurmd is not running.")
    assert "slurmd is not running" in removal()["text"]
    nodes["n1"].shown = IN_SERVICE
    assert removal()["state"] == "out"


def test_a_drain_is_followed_after_the_flag_is_taken_away(api, nodes, removal):
    api.post("/nodes/n1/cordon")
    removal()
    nodes["n1"].drains_slurm = False
    nodes["n1"].poll()
    api.post("/nodes/n1/uncordon")
    assert removal()["command"].startswith("scontrol update NodeName=rack1")
    nodes["n1"].shown = IN_SERVICE
    assert (removal(), nodes["n1"].changes) == (None, [DRAIN])


@pytest.mark.parametrize(
    ("state", "is_theirs"),
    [
        ("MIXED+REBOOT_REQUESTED", False),  # it still takes jobs
        ("MIXED+DRAIN+REBOOT_REQUESTED", True),
        ("MIXED+DRAIN+POWER_DOWN", True),
        ("IDLE+DRAIN+POWERED_DOWN", False),
        ("IDLE+DRAIN+INVALID_REG", True),
        ("DOWN*+DRAIN", True),
    ],
)
def test_states_in_which_the_agent_changes_nothing(state, is_theirs):
    shown = f"NodeName=n1 Arch=x\n   State={state} Weight=1\n   Reason={signed('a')} [root@1]\n"
    assert read_node("n1", shown).is_theirs == is_theirs

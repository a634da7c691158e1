"""Assignments become allocations, and end only when the agent can tell that they have."""

import pytest

from gpuledger_agent.observation import Assignment, Watch
from inventory.models import Node
from tests.dashboard.browser import last_event
from tests.polled import PolledNode, container


@pytest.fixture
def node(db):
    return PolledNode()


def job(uuid, **fields):
    return container("slurm-7", access=[uuid], scheduler="slurm", scheduler_id="7", **fields)


def slurm(*uuids, **fields):
    given = Assignment("slurm", "7", "train", {"": uuids}, account="cv", user="dev")
    return (Watch("slurm", (given,) if uuids else (), **fields),)


def live(api):
    return [each for each in api.items("/allocations") if not each["ended_at"]]


def test_a_node_is_watched_for_as_long_as_its_agent_finds_a_scheduler(api, node):
    node.poll(watches=slurm(node_name="rack1"))
    assert last_event("node.watch_changed").summary == "n1 is watched: slurm hands out its GPUs"
    waiting = api.submit("ours")
    assert waiting["state"] == "queued"
    assert "NodeName=rack1" in api.post("/nodes/n1/cordon")["cordon_advice"]["command"]
    api.post("/nodes/n1/uncordon")
    node.poll()
    assert (api.get("/nodes/n1")["watched_by"], api.job(waiting)["state"]) == (None, "placed")


def test_the_team_is_fixed_when_the_allocation_starts(api, node):
    a = node.uuids[0]
    api.post("/team-rules", {"field": "account", "pattern": "cv", "team": "vision"})
    node.poll(job(a), watches=slurm(a))
    api.post("/team-rules", {"field": "account", "pattern": "cv", "team": "speech"})
    node.poll(job(a, uses=[a]), watches=slurm(a))
    assert [(each["team"], each["verdict"]) for each in live(api)] == [("vision", "verified")]
    node.poll(watches=slurm())
    assert live(api) == []


@pytest.mark.parametrize(
    ("is_running", "fields"),
    [
        (True, {"watches": (Watch("slurm", None, "It cannot be read."),)}),
        (False, {"watches": (Watch("slurm", None, "It cannot be read."),)}),
        (True, {"watches": slurm(error="No answer.", excused=("slurm-7",))}),
        (True, {}),
        (False, {"complete": False}),
        (False, {"complete": False, "watches": slurm(), "unlisted": True}),
    ],
)
def test_what_the_agent_cannot_tell_ends_nothing_and_accuses_nobody(api, node, is_running, fields):
    a = node.uuids[0]
    node.poll(job(a), watches=slurm(a))
    (before,) = live(api)
    fields = {**fields, "unlisted": {a: "Too slow."} if "unlisted" in fields else {}}
    node.poll(*[job(a, uses=[a])] * is_running, **fields)
    assert [each["id"] for each in live(api)] == [before["id"]]
    assert (api.get("/nodes/n1")["watched_by"], api.items("/findings")) == ("slurm", [])


def test_a_job_that_comes_back_with_other_gpus_is_a_new_allocation(api, node):
    a, b, *_ = node.uuids
    node.poll(job(a), watches=slurm(a))
    node.poll(job(b), watches=slurm(b))
    rows = [(each["gpus"], bool(each["ended_at"])) for each in api.items("/allocations")]
    assert (sorted(rows), api.items("/findings")) == (sorted([([a], True), ([b], False)]), [])


def test_a_node_that_is_not_watched_by_order_still_keeps_assigned_gpus_off_offer(api, node):
    a, b, *_ = node.uuids
    node.poll(job(a), watches=slurm(a))
    api.post("/nodes/n1/watch", {"override": "none"})
    states = [api.submit(f"on-{uuid}", uuids=[uuid])["state"] for uuid in (a, b)]
    assert states == ["queued", "placed"]


def test_a_node_cannot_hold_the_gpu_of_another(api, node):
    node.poll(watches=slurm(PolledNode("n2").uuids[0]))
    assert live(api) == []


def test_nomads_allocations_are_left_to_a_mirror(api, node):
    Node.objects.update(mirror="site", mirror_kind="nomad")
    given = Assignment("nomad", "a1", "train", {"main": (node.uuids[0],)})
    node.poll(watches=(Watch("nomad", (given,), error="Partly unread."),))
    assert (live(api), api.get("/nodes/n1")["watch_error"]) == ([], None)


def test_a_finished_init_container_does_not_keep_its_pod_unverified(api, node):
    a = node.uuids[0]
    given = Assignment("kubernetes", "p", "train", {"main": (a,), "warm": (a,)})

    def verdict_with(**access):
        pod = {"scheduler": "kubernetes", "scheduler_id": "p"}
        running = [
            container(f"c-{task}", access=each, task=task, **pod) for task, each in access.items()
        ]
        node.poll(*running, watches=(Watch("kubernetes", (given,)),))
        return live(api)[0]["verdict"]

    assert verdict_with(main=[a], warm=None) == "unverified"  # it runs, and cannot be read
    assert verdict_with(main=[a], **{"": None}) == "unverified"  # one too new to have a name
    assert verdict_with(main=[a]) == "verified"
    assert verdict_with(warm=[a]) == "verified"
    assert verdict_with(main=[a]) == "verified"
    assert (verdict_with(), api.items("/findings")) == ("unverified", [])


def test_a_card_with_two_holders_is_listed_and_exported(api, node):
    a = node.uuids[0]
    given = tuple(Assignment("slurm", id, f"train-{id}", {"": (a,)}) for id in "78")
    node.poll(watches=(Watch("slurm", given),))
    holders = [each["id"] for each in live(api)]
    assert len(holders) == 2
    assert api.get(f"/gpus/{a}")["allocation"] == min(holders)
    assert len(api.items("/gpus")) == len(api.export("gpus.csv")) == 4

"""A new node cannot differ from another only in case."""

from django.utils import timezone

from accounts.roles import COMMAND_LINE
from gpuledger_agent.wire_enrolment import Join
from inventory.enrolment import joining
from inventory.models import Node
from tests.api_client import Api, gpu_uuid, listing, node
from tests.inventory.test_starting_afresh import join
from tests.polled import PolledNode


def test_declaring_and_importing_name_the_node_that_is_there(api):
    api.add_node("gpu-1")
    assert "gpu-1" in api.post("/nodes", {"nodes": [node("GPU-1")]}, 409)["detail"]
    assert "gpu-1" in api.post("/nodes/Gpu-1/import", listing(gpu_uuid("new")), 409)["detail"]
    assert "only in case" in api.post("/nodes", {"nodes": [node("a"), node("A")]}, 409)["detail"]
    assert [each["name"] for each in api.items("/nodes")] == ["gpu-1"]


def test_stored_nodes_that_differ_only_in_case_stay_apart(api):
    for name in ("n1", "N1"):
        Node.objects.create(name=name, source="declared", state="ready", created_at=timezone.now())
    api.post("/nodes", {"nodes": [node("n1", 1), node("N1", 2)]})
    assert [len(api.items(f"/gpus?node={name}")) for name in ("n1", "N1")] == [1, 2]


def test_an_agent_is_told_of_the_live_node_and_takes_over_a_retired_one(api):
    polled = PolledNode()
    refusal = Api("joiner", "agent").post("/agents/join", {"name": "N1"}, 409)
    assert "a node named n1" in refusal["detail"]
    api.delete("/nodes/n1")
    assert joining.issue_credentials(request=Join("N1"), actor=COMMAND_LINE)
    join(polled, "N1")
    assert [(each["name"], each["state"]) for each in api.items("/nodes")] == [("n1", "ready")]

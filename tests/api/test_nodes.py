from audit.models import Event
from inventory import nodes
from tests.api_client import gpu_uuid, gpus_of, listing, node


def test_a_declared_node_has_groups_by_model(api):
    declared = node("n1", 2)
    declared["gpus"].append({"uuid": gpu_uuid("t4"), "model": "Tesla T4"})
    api.post("/nodes", {"nodes": [declared]})
    shown = api.get("/nodes/n1")
    assert (shown["source"], shown["state"]) == ("declared", "ready")
    assert {group["model"]: len(group["uuids"]) for group in shown["groups"]} == {
        "NVIDIA L4": 2,
        "Tesla T4": 1,
    }
    assert api.get(f"/gpus/{gpu_uuid('t4')}")["memory_mib"] is None


def test_declaring_the_same_again_writes_nothing(api):
    api.add_node()
    events = Event.objects.count()
    api.add_node()
    assert Event.objects.count() == events


def test_a_gpu_that_is_left_out_is_kept_but_never_offered(api):
    a, b = api.add_node(gpus=2)
    api.post(f"/gpus/{a}/cordon", {"reason": "loose"})
    api.add_node(gpus=1)
    assert {gpu["uuid"]: gpu["present"] for gpu in api.items("/gpus")} == {a: True, b: False}
    assert api.get(f"/gpus/{a}")["cordon_reason"] == "loose"
    job = api.submit("any")
    assert job["state"] == "queued"
    api.add_node(gpus=2)
    assert gpus_of(api.job(job)) == [b]


def test_a_held_gpu_stays_held_when_it_goes_missing_or_moves(api):
    _, b = api.add_node(gpus=2)
    job = api.submit("train", uuids=[b])
    api.add_node(gpus=1)
    [finding] = api.items("/findings?open=true")
    assert (finding["kind"], finding["gpus"]) == ("hardware", [b])
    assert "held by train" in finding["summary"]
    api.post("/nodes", {"nodes": [{"name": "n2", "gpus": [{"uuid": b, "model": "NVIDIA L4"}]}]})
    assert api.submit("second", uuids=[b])["state"] == "queued"
    [finding] = api.items("/findings?open=true")
    assert (finding["node"], finding["missing"]) == ("n1", [b])
    api.stop(job)
    assert api.items("/findings?open=true") == []


def test_a_uuid_of_another_live_node_is_a_conflict_and_nothing_is_declared(api):
    a, *_ = api.add_node()
    thief = {"name": "n3", "gpus": [{"uuid": a, "model": "NVIDIA L4"}]}
    assert "n1" in api.post("/nodes", {"nodes": [node("n2"), thief]}, 409)["detail"]
    assert [each["name"] for each in api.items("/nodes")] == ["n1"]


def test_new_nodes_that_are_stored_in_parts_all_get_their_gpus(api, monkeypatch):
    monkeypatch.setattr(nodes, "NEW_AT_ONCE", 2)
    declared = api.post("/nodes", {"nodes": [node(f"n{at}", 1) for at in range(5)]})["items"]
    assert [each["groups"][0]["uuids"] for each in declared] == [
        [gpu_uuid(f"n{at}/0")] for at in range(5)
    ]
    assert len(api.submit("all", count=5)["allocations"]) == 5


def test_one_declaration_can_move_a_card_between_nodes(api, monkeypatch):
    monkeypatch.setattr(nodes, "NEW_AT_ONCE", 1)
    a, _ = api.add_node(gpus=2)
    first, second = node("n1", 2), node("n2", 0)
    second["gpus"].append(first["gpus"].pop(0))
    api.post("/nodes", {"nodes": [second, first]})
    gpu = api.get(f"/gpus/{a}")
    assert (gpu["node"], gpu["present"]) == ("n2", True)
    assert api.submit("train", uuids=[a])["allocations"][0]["node"] == "n2"


def test_a_node_retires_once_it_has_no_holders_and_can_be_revived(api):
    api.add_node()
    job = api.submit("train")
    assert "train" in api.delete("/nodes/n1", 409)["detail"]
    assert api.get("/nodes/n1")["state"] == "ready"
    api.stop(job)
    assert api.delete("/nodes/n1")["state"] == "retired"
    assert [gpu["present"] for gpu in api.items("/gpus")] == [False] * 4
    waiting = api.submit("next")
    assert waiting["state"] == "queued"
    api.add_node()
    assert api.job(waiting)["state"] == "placed"


def test_a_declared_node_cannot_be_polled(api):
    api.add_node()
    assert "declared" in api.post("/nodes/n1/poll", status=409)["detail"]


def test_gpus_are_found_by_node_model_or_part_of_a_uuid(api):
    a, *_ = api.add_node("n1")
    t4s = api.add_node("n2", model="Tesla T4")
    assert [gpu["uuid"] for gpu in api.items(f"/gpus?q={a[4:12].upper()}")] == [a]
    assert [gpu["uuid"] for gpu in api.items("/gpus?q=tesla")] == sorted(t4s)
    assert [gpu["uuid"] for gpu in api.items("/gpus?node=n2")] == sorted(t4s)


def test_an_old_mig_identifier_works_in_a_path(api):
    uuid = f"MIG-{gpu_uuid('card')}/1/0"
    api.post("/nodes", {"nodes": [{"name": "n1", "gpus": [{"uuid": uuid, "model": "A100 MIG"}]}]})
    assert api.post(f"/gpus/{uuid}/cordon")["uuid"] == uuid
    assert api.get(f"/gpus/{uuid}")["cordoned"]


def test_a_new_node_is_answered_as_it_is_then_shown(api):
    [declared] = api.post("/nodes", {"nodes": [node("n1", 1)]})["items"]
    assert declared["cpu_mhz"]
    assert declared == api.get("/nodes/n1")
    imported = api.post("/nodes/n2/import", listing(gpu_uuid("n2/0")))
    assert imported.items() >= api.get("/nodes/n2").items()

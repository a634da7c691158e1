"""What happens to a UUID over its life, and the events that say so."""

from dataclasses import replace

import pytest

from audit.models import Event
from gpuledger_agent.wire import Health
from inventory.models import Gpu
from inventory.polling import poller
from inventory.polling.transport import Answer
from inventory.selectors import gpu_events
from tests.api_client import Api, gpus_of
from tests.inventory.polls import answer, body, card, join, open_findings, present

A = card("a", pci_bus_id="01:00.0", serial="1650000000201", vbios="1", driver_version="550")
B = card("b", pci_bus_id="02:00.0")
DOWN = {"error": "The agent could not be reached."}


def history(gpu):
    events = gpu_events(Gpu.objects.get(pk=gpu.uuid)).reverse()
    return [each.kind[4:] for each in events if each.kind.startswith("gpu.")]


def report(*cards, **counters):
    answer("n1", body(*cards, health=(Health(A.uuid, **counters),)))


def is_healthy(api):
    return api.get(f"/gpus/{A.uuid}")["healthy"]


@pytest.fixture(autouse=True)
def nodes(db):
    join("n1")
    join("n2")
    answer("n1", body(A, B))


def test_a_cards_history_follows_it_from_node_to_node():
    flashed = replace(A, vbios="2", driver_version="580")
    for node, cards in [
        ("n1", [B]),
        ("n1", [A, B]),
        ("n1", [flashed, B]),
        ("n1", [replace(flashed, mig_enabled=True), B]),
        ("n1", [B]),
        ("n2", [replace(flashed, mig_enabled=True, index=3)]),
    ]:
        answer(node, body(*cards))
    assert history(A) == [
        *("first_seen", "missing", "back", "driver_changed", "vbios_changed", "mig_changed"),
        *("missing", "moved"),
    ]
    assert history(B) == ["first_seen"]


def test_cards_that_change_places_replace_nothing():
    answer("n1", body(replace(B, pci_bus_id=A.pci_bus_id)))
    assert history(A) == ["first_seen", "missing"]


def test_a_card_moves_from_a_node_that_is_down_and_its_holder_is_told(api):
    api.submit("train", uuids=[A.uuid])
    answer("n1", **DOWN)
    answer("n2", body(A))
    assert present(api) == {A.uuid: "n2", B.uuid: "n1"}
    assert "(held by train) on n1 is missing: it has moved to n2" in str(open_findings(api))
    answer("n1", body(B))
    job = api.submit("next", uuids=[A.uuid])
    assert job["state"] == "queued"
    api.stop(api.items("/jobs")[0])
    assert api.job(job)["allocations"][0]["node"] == "n2"


def test_a_card_that_arrives_before_its_old_node_is_missed_moves_then(api):
    answer("n2", body(A))
    answer("n1", **DOWN)
    answer("n2", body(A))
    assert present(api)[A.uuid] == "n2"


def test_clones_give_a_finding_and_no_card_moves_when_one_of_them_falters(api):
    for _ in range(3):
        answer("n2", body(A, B))
        answer("n1", body(A, B))
        answer("n1", **DOWN)
        answer("n2", body(A, B))
        answer("n1", body(A, B))
    assert history(A) == ["first_seen"]
    [finding] = open_findings(api)
    assert (finding["node"], finding["gpus"]) == ("n2", sorted([A.uuid, B.uuid]))
    api.delete("/nodes/n1")
    answer("n2", body(A, B))
    assert (set(present(api).values()), open_findings(api)) == ({"n2"}, [])


def test_a_node_that_comes_back_with_a_card_that_was_taken_is_the_clone(api):
    first, second = poller.number_polls(["n1"]) + poller.number_polls(["n2"])
    poller.apply_answers([Answer(first, **DOWN), Answer(second, body(A))])
    answer("n1", body(A, B))
    assert present(api) == {A.uuid: "n2", B.uuid: "n1"}
    assert f"{A.uuid} (on n2)" in open_findings(api)[0]["summary"]


def test_what_people_say_of_a_card_outlives_polls_and_can_be_searched(api):
    path = f"/gpus/{A.uuid}"
    api.call("PATCH", path, {"asset_tag": " INV-0042 ", "notes": "Loud fan.\r\nOn loan."})
    answer("n1", body(B))
    answer("n2", body(A))
    shown = api.call("PATCH", path, {"asset_tag": "INV-0042"})
    assert (shown["asset_tag"], shown["notes"]) == ("INV-0042", "Loud fan.\nOn loan.")
    assert history(A).count("edited") == 1
    for text in ("inv-0042", A.serial):
        assert [each["uuid"] for each in api.items(f"/gpus?q={text}")] == [A.uuid]
    api.call("PATCH", path, {"asset_tag": "two\nlines"}, 422)
    api.call("PATCH", path, {"notes": "\0"}, 422)
    Api("guest", "viewer").call("PATCH", path, {"notes": ""}, 403)


@pytest.mark.parametrize(
    "symptom",
    [
        {"ecc_uncorrected": 1},
        {"ecc_uncorrected_lifetime": 8},
        {"remap_pending": True},
        {"remap_failed": True},
        {"retirement_pending": True},
        {"xids": {48: 1}},
    ],
)
def test_a_symptom_holds_until_cleared_and_does_not_trip_again(api, symptom):
    old = {"ecc_uncorrected_lifetime": 7, "remapped_rows": 3, "retired_pages": 2}
    report(A, B, **old)
    assert is_healthy(api)
    report(A, B, **old | symptom)
    assert api.submit("pinned", uuids=[A.uuid])["state"] == "queued"
    Api("guest", "viewer").post(f"/gpus/{A.uuid}/clear-fault", {}, 403)
    api.post(f"/gpus/{A.uuid}/clear-fault", {"reason": "tested"})
    report(A, B, xids=symptom.get("xids", {}))  # nothing can be read for a moment
    report(A, replace(B, index=1), **old | symptom, ecc_corrected=5)
    assert (is_healthy(api), open_findings(api)) == (True, [])
    assert gpus_of(api.job(api.items("/jobs")[0])) == [A.uuid]
    assert history(A) == ["first_seen", "faulted", "fault_cleared"]


def test_a_new_error_after_a_clearing_trips_again(api):
    report(A, B, ecc_uncorrected=2)
    api.post(f"/gpus/{A.uuid}/clear-fault")
    report(A, B, ecc_uncorrected=1)  # it was reset, and has failed once more
    assert not is_healthy(api)


def test_errors_from_while_the_node_was_away_are_cleared_with_the_fault(api):
    report(A, B, ecc_uncorrected=1, ecc_uncorrected_lifetime=1)
    answer("n1", **DOWN)
    api.post(f"/gpus/{A.uuid}/clear-fault")
    report(A, B, ecc_uncorrected=0, ecc_uncorrected_lifetime=4)
    assert is_healthy(api)


def test_a_fault_that_the_node_still_reports_cannot_be_cleared(api):
    report(replace(A, fault="GPU is lost"), B, xids={79: 1})
    assert api.post(f"/gpus/{A.uuid}/clear-fault")["fault"] == "GPU is lost"
    assert "reports this fault itself" in api.post(f"/gpus/{A.uuid}/clear-fault", "", 409)["detail"]
    report(A, B, xids={79: 1})
    assert is_healthy(api)


def test_a_crash_loop_is_counted_in_full_and_recorded_once_an_hour(api, clock):
    for count in range(1, 15):
        report(A, B, xids={31: count}, tally="one")
        clock(minutes=5)
    report(A, B, xids={31: 2}, tally="after a restart")
    assert api.get(f"/gpus/{A.uuid}/health")["xids"] == {"31": 16}
    assert Event.objects.filter(kind="xid.seen").count() == 2


def test_counters_out_of_range_fail_the_poll(api):
    report(A, B, ecc_uncorrected=-1)
    assert "out of range" in api.get("/nodes/n1")["poll_error"]

from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from django.db import connection

from gpuledger.api import exports
from tests.api_client import Api, listing
from tests.nomad_jobs import nomad_job


def test_the_events_tell_who_did_what(api):
    a, b, c, _ = api.add_node()
    team = Api("pipeline", "submitter", "vision")
    job = team.post("/jobs", nomad_job("train", pin=[a]))
    team.report(job, listing(b))
    team.report(job, listing(a))
    api.post(f"/gpus/{c}/cordon", {"reason": "fan noise"})
    team.stop(job)
    rows = api.export("events.csv")[1:]
    assert [(row["kind"], row["actor"], row["gpus"]) for row in rows[4:]] == [
        ("job.submitted", "token:pipeline", ""),
        ("allocation.started", "system", a),
        ("allocation.reported", "token:pipeline", b),
        ("allocation.verdict", "token:pipeline", a),
        ("finding.opened", "token:pipeline", f"{a} {b}"),
        ("allocation.reported", "token:pipeline", a),
        ("allocation.verdict", "token:pipeline", a),
        ("finding.closed", "token:pipeline", f"{a} {b}"),
        ("gpu.cordoned", "token:ops", c),
        ("job.stopped", "token:pipeline", ""),
        ("allocation.ended", "token:pipeline", a),
    ]
    assert a in rows[4]["after"]
    assert rows[-3]["reason"] == "fan noise"


def test_no_export_has_a_jobs_environment(api):
    api.add_node()
    api.post("/jobs", nomad_job("train"))
    for table in ("events", "allocations"):
        text = str(api.export(f"{table}.jsonl"))
        assert "train" in text
        assert "a-job-secret" not in text
        assert "NVIDIA_VISIBLE_DEVICES" not in text


def test_a_formula_stays_text_in_csv_and_whole_in_json(api):
    a, *_ = api.add_node()
    api.post(f"/gpus/{a}/cordon", {"reason": '=SUM(1,"2")\nsecond line'})
    assert api.export("events.csv")[-1]["reason"] == '\'=SUM(1,"2")\nsecond line'
    assert api.export("events.jsonl")[-1]["reason"] == '=SUM(1,"2")\nsecond line'


def test_batches_join_up(api, monkeypatch):
    monkeypatch.setattr(exports, "BATCH", 2)
    uuids = api.add_node(gpus=6)
    assert [row["uuid"] for row in api.export("gpus.csv")] == sorted(uuids)


def test_a_range_is_half_open_and_takes_what_overlaps_it(api, clock):
    api.add_node()
    early = api.submit("early")
    clock(hours=1)
    ended = api.stop(early)["ended_at"]
    clock(hours=1)
    started = api.submit("late")["allocations"][0]["started_at"]

    def names(query):
        return [row["job_name"] for row in api.export(f"allocations.csv?{query}")]

    assert (names(f"from={ended}"), names(f"to={started}")) == (["late"], ["early"])
    assert names(f"from={early['submitted_at']}") == ["early", "late"]
    kinds = [row["kind"] for row in api.export(f"events.csv?from={ended}&to={started}")]
    assert kinds == ["job.stopped", "allocation.ended"]


def test_tz_sets_the_zone_of_times_and_of_bare_bounds(api):
    [event] = api.export("events.jsonl?tz=Asia/Tokyo")
    assert event["at"].endswith("+09:00")
    local = event["at"].removesuffix("+09:00")
    assert len(api.export(f"events.csv?tz=Asia/Tokyo&from={local}")) == 1
    assert len(api.export(f"events.csv?from={event['at']}")) == 1  # with its + unescaped
    assert api.export(f"events.csv?from={local}") == []


def test_every_table_is_filtered_by_team_node_and_gpu(api, clock):
    (a, b, *_), (c, d, *_) = api.add_node("n1"), api.add_node("n2")
    for team, given, seen in (("vision", a, b), ("speech", c, d)):
        api.report(api.submit(team, uuids=[given], team=team), listing(seen))
    clock(hours=1)
    for query in ("team=vision", "node=n1", f"gpu={a.lower()}"):
        for table in ("events", "allocations", "findings", "gpus", "usage"):
            text = str(api.export(f"{table}.csv?{query}"))
            assert ("vision" if table == "usage" else a) in text, (table, query)
            assert not any(other in text for other in (c, "speech")), (table, query)


def test_the_list_of_events_has_the_same_rows(api):
    a, *_ = api.add_node()
    api.post(f"/gpus/{a}/cordon", {"reason": "fan noise"})
    first = api.get(f"/events?gpu={a}&limit=1")
    rest = api.items(first["next"].partition("/api/v1")[2])
    assert first["items"] + rest == api.export(f"events.jsonl?gpu={a}")
    assert [row["reason"] for row in api.items("/events?kind=gpu.cordoned")] == ["fan noise"]


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("usage.csv?since=2027-01-01", "no parameter since"),
        ("usage.csv?team=a&team=b", "only once"),
        ("usage.csv?team=vison", "no team named vison"),
        ("allocations.csv?node=n9", "no node named n9"),
        ("events.csv?gpu=GPU-9b5df054", "whole UUID"),
        ("usage.csv?by=week", "by takes"),
        ("gpus.csv?by=day", "no parameter by"),
        ("events.csv?tz=Mars", "time zone"),
        ("events.csv?from=2027-02-01&to=2027-01-01", "before"),
    ],
)
def test_a_mistyped_filter_is_refused(api, path, cause):
    assert cause in api.get(f"/export/{path}", status=422)["detail"]


def test_an_export_is_of_one_instant_and_holds_no_writer_up(transactional_db, monkeypatch):
    def write(uuid):
        api.post(f"/gpus/{uuid}/cordon", {"reason": "meanwhile"})
        connection.close()

    monkeypatch.setattr(exports, "BATCH", 1)
    api = Api("ops", "operator")
    *_, last = sorted(api.add_node())
    response = api.client.get("/api/v1/export/gpus.csv")
    next(response.streaming_content)  # the header, before any GPU is read
    with ThreadPoolExecutor() as elsewhere:
        elsewhere.submit(write, last).result(30)
    text = response.getvalue().decode()
    assert (last in text, "meanwhile" in text) == (True, False)
    assert "meanwhile" in str(api.export("gpus.csv"))


def test_a_client_that_leaves_ends_the_snapshot(transactional_db, monkeypatch):
    monkeypatch.setattr(exports, "BATCH", 1)
    api = Api("ops", "operator")
    a, *_ = api.add_node()
    response, *unread = (api.client.get("/api/v1/export/events.csv") for _ in range(4))
    assert "under way" in api.get("/export/gpus.csv", status=429)["detail"]
    assert len(list(islice(response.streaming_content, 2))) == 2
    monkeypatch.setattr(connection, "close_if_unusable_or_obsolete", lambda: None)
    for each in (response, *unread):
        each.close()
    assert len(api.export("gpus.csv")) == 4
    assert api.post(f"/gpus/{a}/cordon", {"reason": "on the same connection"})["cordoned"]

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

"""Each check of the fault run can fail, and fails for its own breach alone."""

import pytest

from tests.faults import checks
from tests.faults.record import ClockStep, Episode, Errand, Record, Request, seconds

START = "2026-12-31T00:00:00Z"
END = "2027-01-01T00:00:00Z"


def event(kind, allocation):
    return {"number": 1, "kind": f"allocation.{kind}", "allocation": allocation, "gpus": "A"}


def finding(kind, node, closed_at=END):
    times = {"opened_at": START, "closed_at": closed_at}
    return {"id": 1, "kind": kind, "node": node, "summary": "", **times}


def step_event(seconds):
    return {"kind": "clock.stepped", "gpus": "", "after": f'{{"seconds": {seconds}}}'}


def sound_record():
    return Record(
        slowest_answer=20,
        slowest_errand=2,
        suspects={"dark"},
        requests=[
            Request("POST /jobs", 0, 1, 200, ""),
            Request("POST /jobs", 0, 15, 503, "The database does not answer."),
            Request("POST /jobs", 101, 102, None, "refused"),
            Request("POST /jobs", 99, 141, 200, ""),  # the web process was frozen
        ],
        web_outages=[(100, 140)],
        submitted={"j1": "one"},
        granted={"a1": ["A"]},
        stopped={"j1"},
        needed_until={"a1": seconds(END) - 1},
        episodes=[Episode(("kill web",), 100, 140, 142)],
        clock_steps=[ClockStep(-3600, 2, 3.5)],
        beside_slow_clients=[Errand("A stop", 0.1)],
        beside_heavy_jobs=[Errand("A stop", 0.1)],
        polls_during_one_hang=5,
        dark_node="dark",
        alerts=["dark cannot be polled"],
        jobs=[
            {"id": f"j{at}", "name": f"{at}", "state": "", "submitted_at": START, "ended_at": END}
            for at in (1, 2)
        ],
        allocations=[
            {"id": id, "job_name": "", "gpus": ["A"], "started_at": START, "ended_at": END}
            for id in ("a1", "a2")
        ],
        events=[
            *(event(kind, id) for id in ("a1", "a2") for kind in ("started", "ended")),
            step_event(-3600.001),
        ],
        findings=[finding("hardware", "dark")],
        nodes=[{"name": "dark", "state": "ready"}],
    )


def asked(*fields):
    return lambda record: record.requests.append(Request("POST /jobs", *fields))


def given(**fields):
    return lambda record: vars(record).update(fields)


BREACHES = {
    checks.acknowledged_work_is_there: [
        lambda record: record.jobs.pop(0),
        lambda record: record.jobs[1].update(name="1"),
        given(granted={"a1": ["B"]}),
    ],
    checks.no_gpu_had_two_holders: [
        lambda record: record.events.insert(1, record.events.pop(2)),  # though the end is sound
        lambda record: record.events.pop(0),
    ],
    checks.no_gpu_was_released_while_in_use: [given(needed_until={"a1": seconds(END) + 1})],
    checks.nothing_is_stuck: [
        lambda record: record.jobs[1].update(ended_at=None),
        lambda record: record.allocations[1].update(ended_at=None),
        given(findings=[finding("hardware", "dark", closed_at=None)]),
        given(alerts_waiting=1),
    ],
    checks.alerts_went_out: [given(alerts=["something else"])],
    checks.the_chain_verifies: [given(chain_fault="Event 3 was altered.")],
    checks.polling_resumed: [
        given(episodes=[Episode(("kill redis",), 0, 1, None)]),
        given(nodes=[{"name": "dark", "state": "stale"}]),
    ],
    checks.refusals_were_clear: [
        asked(0, 1, 500, ""),
        asked(0, 1, 503, ""),
        asked(0, 21, 200, ""),
        asked(0, 1, None, "reset"),
        asked(141, 142, None, "reset"),
    ],
    checks.no_sound_node_was_blamed: [
        given(findings=[finding("hardware", "sound")]),
        given(findings=[finding("leftover", "dark")]),
    ],
    checks.hanging_agents_delayed_no_others: [given(polls_during_one_hang=1)],
    checks.clock_steps_were_followed: [
        given(clock_steps=[ClockStep(-3600, None, 3.5)]),
        given(clock_steps=[ClockStep(-3600, 2, None)]),
        given(clock_steps=[ClockStep(-3600, 2, 1)]),
        lambda record: record.events.pop(),
        lambda record: record.events.append(step_event(5)),
    ],
    checks.nothing_ended_before_it_began: [
        lambda record: record.jobs[1].update(submitted_at=END, ended_at=START),
        lambda record: record.allocations[1].update(started_at=END, ended_at=START),
        lambda record: record.findings[0].update(opened_at=END, closed_at=START),
    ],
    checks.slow_clients_stalled_no_others: [
        given(beside_slow_clients=[Errand("A health check", None)]),
        given(beside_slow_clients=[]),
    ],
    checks.the_heavy_submitter_stalled_no_others: [given(beside_heavy_jobs=[Errand("A stop", 10)])],
    checks.users_could_carry_on: [given(crashes=["Job one ended by itself."])],
}


def test_a_sound_run_passes():
    assert checks.breaches(sound_record()) == {}


@pytest.mark.parametrize("check", checks.CHECKS)
def test_a_check_finds_its_own_breaches(check):
    for spoil in BREACHES[check]:
        spoil(record := sound_record())
        assert list(checks.breaches(record)) == [check.__name__]


def test_a_stop_that_was_acknowledged_and_lost_is_found():
    record = sound_record()
    record.jobs[0]["ended_at"] = None
    assert "acknowledged_work_is_there" in checks.breaches(record)

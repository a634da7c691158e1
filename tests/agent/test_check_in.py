"""When an agent checks in, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from gpuledger_agent import agent
from gpuledger_agent.errors import AgentError

DAY = 24 * 3600


@pytest.fixture
def times_of_check_ins(monkeypatch):
    def simulate(*, polled_until, error=None):
        now, calls = [0.0], []
        monkeypatch.setattr(agent, "time", SimpleNamespace(monotonic=lambda: now[0]))

        def call():
            calls.append(now[0])
            if error:
                raise error
            return 10

        def wait(seconds):
            now[0] += seconds
            if now[0] <= polled_until:
                check_ins.note_poll()
            return now[0] > DAY + 60

        check_ins = agent.CheckIns(call)
        check_ins._closed = SimpleNamespace(wait=wait, is_set=lambda: False)
        check_ins._run()
        return calls

    return simulate


def test_a_polled_agent_checks_in_four_times_a_day(times_of_check_ins):
    assert len(times_of_check_ins(polled_until=2 * DAY)) == 4


def test_it_checks_in_after_three_missed_polls_and_then_backs_off(times_of_check_ins):
    first, second, *_, last_but_one, last = times_of_check_ins(polled_until=600)
    assert first == 630
    assert second - first <= 10
    assert 60 <= last - last_but_one <= 120


def test_it_never_gives_up_and_complains_once(times_of_check_ins, caplog):
    assert times_of_check_ins(polled_until=0, error=AgentError("No route."))[-1] > DAY - 120
    assert caplog.text.count("No route.") == 1

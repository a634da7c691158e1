"""A queued job has no reason between the moment that its GPUs come free and its placement."""

from types import SimpleNamespace

import pytest

from gpuledger_agent.client.run.allocation import BusyError
from gpuledger_agent.client.run.waiting import Wait

DUE = dict.fromkeys(("reason", "outlook", "queue", "booking")) | {"id": "job-1", "allocations": []}


def test_run_waits_on_for_a_job_that_is_about_to_be_placed():
    allocation, said = {"ended_at": None}, []
    renewal = {"ended": "", "every": 1, "job": DUE | {"allocations": [allocation]}}
    wait = Wait(SimpleNamespace(call=lambda *_: renewal), None, said.append)
    assert (wait.for_allocation(DUE, may_wait=True), said) == (allocation, [])
    with pytest.raises(BusyError, match="not been placed"):
        wait.for_allocation(DUE, may_wait=False)
